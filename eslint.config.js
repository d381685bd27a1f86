import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

const MARKUP_PROPERTIES = ["innerHTML", "outerHTML", "insertAdjacentHTML"];

export default defineConfig(globalIgnores(["*", "!sshnn_components/"]), {
  files: ["sshnn_components/review/static/*.js"],
  extends: [js.configs.recommended],
  languageOptions: { globals: globals.browser },
  rules: {
    eqeqeq: "error",
    "prefer-const": "error",
    "no-restricted-properties": [
      "error",
      ...MARKUP_PROPERTIES.map((property) => ({ property, message: "Names and notes must stay text: use createElement." })),
    ],
  },
});
