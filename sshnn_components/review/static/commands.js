// Binds commands to keys and buttons, and lists them in the help dialog.

import { createElement, getElement } from "./dom.js";

/**
 * @typedef {object} Command
 * @property {string} [id] The ID of its button.
 * @property {string[]} keys As `formatKey` returns them.
 * @property {string} description Empty to omit it from the help dialog.
 * @property {(key: string) => unknown} run
 * @property {() => boolean} [isPressed]
 * @property {() => boolean} [isAvailable] Its button is hidden otherwise.
 * @property {() => boolean} [isEnabled]
 * @property {boolean} [repeats] Whether a held key repeats it.
 */

/** @type {Record<string, string>} */
const KEY_NAMES = { ArrowUp: "↑", ArrowDown: "↓", ArrowLeft: "←", ArrowRight: "→", " ": "Space", "=": "+" };

/**
 * Such as "N", "Shift+E", "Ctrl+Z" or "Shift+2". Digits go by position, for layouts that shift them.
 *
 * @param {KeyboardEvent} event
 */
function formatKey(event) {
  if (["[", "]"].includes(event.key) && !event.metaKey) return event.key; // many layouts need AltGr and a digit
  const digit = /^Digit([1-9])$/.exec(event.code)?.[1];
  const name = KEY_NAMES[event.key] ?? digit ?? event.key.toUpperCase();
  const hasShift = event.shiftKey && /^[A-Z1-9]$/.test(name);
  const parts = [(event.ctrlKey || event.metaKey) && "Ctrl", event.altKey && "Alt", hasShift && "Shift", name];
  return parts.filter(Boolean).join("+");
}

/** @param {EventTarget | null} target */
function isTextField(target) {
  return target instanceof HTMLInputElement && target.type !== "range";
}

export class Commands {
  /** @type {Command[]} */
  #commands = [];

  /** @param {() => boolean} isSuspended Whether keys are ignored at the moment. */
  constructor(isSuspended) {
    document.addEventListener("keydown", (event) => isSuspended() || this.#handleKey(event));
    // After a pointer is used the keys stay shortcuts. A control that was reached with Tab keeps its focus.
    document.addEventListener("click", ({ detail, target }) => {
      const focused = document.activeElement;
      const isControl = focused instanceof HTMLElement && focused.matches("button, summary, [type=range]");
      if (detail && isControl && focused.contains(/** @type {Node} */ (target))) focused.blur();
    });
    document.addEventListener("change", ({ target }) => target instanceof HTMLSelectElement && target.blur());
  }

  /** @param {Command[]} commands */
  addCommands(commands) {
    this.#commands.push(...commands);
    for (const command of commands) {
      const { id, keys, description } = command;
      if (id) {
        getElement(id).title = keys.length ? `${description} (${keys[0]})` : description;
        getElement(id).onclick = () => this.#runCommand(command, keys[0]);
      }
      if (!keys.length || !description) continue;
      const keyText = keys.length > 3 ? `${keys[0]}…${keys.at(-1)?.at(-1)}` : keys.join(", ");
      getElement("shortcuts").append(
        createElement("div", {}, createElement("dt", {}, keyText), createElement("dd", {}, description)),
      );
    }
  }

  updateButtons() {
    for (const { id, isPressed, isAvailable, isEnabled } of this.#commands) {
      if (!id) continue;
      const button = /** @type {HTMLButtonElement} */ (getElement(id));
      if (isPressed) button.ariaPressed = String(isPressed());
      if (isAvailable) button.hidden = !isAvailable();
      if (isEnabled) button.disabled = !isEnabled();
    }
  }

  /**
   * @param {Command} command
   *
   * @param {string} key
   */
  #runCommand(command, key) {
    if (command.isAvailable?.() === false || command.isEnabled?.() === false) return;
    command.run(key);
    this.updateButtons();
  }

  /** @param {KeyboardEvent} event */
  #handleKey(event) {
    const target = /** @type {HTMLElement} */ (event.target);
    if (isTextField(target)) {
      if (["Enter", "Escape"].includes(event.key) && !event.isComposing) target.blur();
      return;
    }
    const key = formatKey(event);
    const command = this.#commands.find(({ keys }) => keys.includes(key));
    if (!command || target.closest("dialog, select") || (key === "Space" && target.matches("button, summary"))) return;
    event.preventDefault();
    if (!event.repeat || command.repeats) this.#runCommand(command, key);
  }
}
