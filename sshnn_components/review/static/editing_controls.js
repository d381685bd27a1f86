// Adds verdicts, notes and mask editing to the page.

import { CaseEditor } from "./case_editor.js";
import { createElement, createSwatch, getElement, getInput, setChildren } from "./dom.js";
import { readPlane } from "./scan_frames.js";

/** @import {Command} from "./commands.js" */
/** @import {HttpSource} from "./http_source.js" */
/** @import {LoadedCase} from "./loaded_case.js" */
/** @import {ReviewPage} from "./review_page.js" */
/** @import {PlaneLocation, Verdict} from "./types.js" */

const DIGIT_KEYS = [..."123456789"];
const SAVE_STATE_LABELS = { unsaved: "Not saved", saving: "Saving…", saved: "Saved", disconnected: "No server" };

export class EditingControls {
  /** Whether the last status request succeeded. */
  isConnected = true;
  /** @type {WeakMap<LoadedCase, CaseEditor>} */
  #editors = new WeakMap();
  /**
   * The cases with unsaved changes.
   *
   * @type {Map<LoadedCase, CaseEditor>}
   */
  #unsaved = new Map();
  #structureNames = "";
  #page;
  #source;

  /**
   * @param {ReviewPage} page
   *
   * @param {HttpSource} source
   */
  constructor(page, source) {
    this.#page = page;
    this.#source = source;
    page.commands.addCommands([...this.#listVerdictCommands(), ...this.#listEditingCommands()]);
    page.getRetainedIds = () => [...this.#unsaved.keys()].map((loadedCase) => loadedCase.detail.id);
    page.addEventListener("open", () => this.#attachEditor());
    getElement("note").oninput = () => this.#editor?.queue.addChange({ note: getInput("note").value });
    getElement("brush-size").oninput = () => this.#stepBrushSize(0);
    addEventListener("beforeunload", (event) => this.hasUnsavedChanges && event.preventDefault());
  }

  get hasUnsavedChanges() {
    return this.#unsaved.size > 0;
  }

  get #editor() {
    return this.#page.tools.editor;
  }

  /** Refresh the open case if the worklist has another revision of it. */
  checkRevision() {
    const { loadedCase, worklist } = this.#page;
    if (!loadedCase || worklist.entries.get(loadedCase.detail.id)?.revision === loadedCase.detail.revision) return;
    this.#editor?.queue.requestRefresh();
  }

  updateSaveState() {
    const errorMessage = [...this.#unsaved.values()].find((editor) => editor.queue.errorMessage)?.queue.errorMessage;
    const state = errorMessage
      ? "unsaved"
      : this.hasUnsavedChanges
        ? "saving"
        : this.isConnected
          ? "saved"
          : "disconnected";
    const element = getElement("save-state");
    element.className = state;
    element.textContent = SAVE_STATE_LABELS[state];
    const banner = getElement("connection");
    banner.hidden = state === "saved" || state === "saving";
    banner.textContent = errorMessage
      ? `Not saved. ${errorMessage} Keep this tab open: it retries every second.`
      : "The review server does not respond. Run the review command again, and this tab reconnects.";
  }

  #attachEditor() {
    const { loadedCase, tools } = this.#page;
    tools.editor = loadedCase && (this.#editors.get(loadedCase) ?? this.#createEditor(loadedCase));
    getInput("note").readOnly = !loadedCase;
    if (!loadedCase) return;
    this.#createStructureButtons(loadedCase);
    this.#page.navigation?.addEventListener("change", () => this.#updateStructureButtons());
    this.#updateNote();
    this.checkRevision();
  }

  /** @param {LoadedCase} loadedCase */
  #createEditor(loadedCase) {
    const editor = new CaseEditor(this.#source, loadedCase);
    this.#editors.set(loadedCase, editor);
    loadedCase.addEventListener("change", () => {
      const { hasUnsavedChanges, verdict, note } = editor.queue;
      if (hasUnsavedChanges) this.#unsaved.set(loadedCase, editor);
      else this.#unsaved.delete(loadedCase);
      this.#page.worklist.updateEntry(loadedCase.detail.id, { verdict, note });
      this.#updateNote();
      this.updateSaveState();
      this.#page.commands.updateButtons();
    });
    return editor;
  }

  #updateNote() {
    const [input, note] = [getInput("note"), this.#editor?.queue.note];
    if (note !== undefined && input.value !== note) input.value = note;
  }

  /** @param {LoadedCase} loadedCase */
  #createStructureButtons(loadedCase) {
    const { structures } = loadedCase.detail;
    const structureNames = JSON.stringify(structures);
    if (structureNames === this.#structureNames) return;
    this.#structureNames = structureNames;
    const buttons = structures.map(({ name, color }, index) => {
      const title = `Draw ${name} (Shift+${index + 1}). ${index + 1} removes it from this slice, or restores it.`;
      const onclick = () => this.#selectStructure(index + 1);
      return createElement(
        "button",
        { title, onclick },
        createSwatch(color),
        name,
        createElement("kbd", {}, String(index + 1)),
      );
    });
    setChildren(getElement("structures"), ...buttons);
    this.#page.tools.classIndex = loadedCase.getClassIndex("lv") || 1;
  }

  /** Mark the selected structure, and those that the active plane lacks. */
  #updateStructureButtons() {
    const { navigation, tools } = this.#page;
    if (!navigation) return;
    const { scan, location } = navigation;
    const mask = scan.frames.get(location.frameIndex)?.mask;
    const classes = mask && readPlane(mask, scan.getPlane(location.axis, location.sliceIndex));
    for (const [index, button] of [...getElement("structures").children].entries()) {
      button.ariaPressed = String(index + 1 === tools.classIndex);
      button.classList.toggle("absent", classes?.includes(index + 1) === false);
    }
  }

  /** @param {number} classIndex */
  #selectStructure(classIndex) {
    if (classIndex <= getElement("structures").children.length) this.#page.tools.classIndex = classIndex;
    this.#updateStructureButtons();
    this.#page.viewer.scheduleDraw();
  }

  /** @param {number} step */
  #stepBrushSize(step) {
    const slider = getInput("brush-size");
    slider.valueAsNumber += step;
    getElement("brush-size-text").textContent = `${slider.value} mm`;
    this.#page.viewer.scheduleDraw();
  }

  /** @param {(editor: CaseEditor, location: PlaneLocation) => unknown} operation */
  #editActivePlane(operation) {
    const { navigation } = this.#page;
    navigation?.stopPlayback();
    if (navigation && this.#editor) operation(this.#editor, navigation.location);
  }

  /** @returns {Command[]} */
  #listVerdictCommands() {
    /**
     * @param {string} id
     *
     * @param {Verdict} verdict
     *
     * @param {string} key
     *
     * @param {string} description
     *
     * @returns {Command}
     */
    const createCommand = (id, verdict, key, description) => {
      const isPressed = () => this.#editor?.queue.verdict === verdict;
      const run = () => {
        this.#editor?.queue.addChange({ verdict: isPressed() ? null : verdict });
        // A reason is usually typed next, and must not run as shortcuts.
        if (verdict === "rejected" && isPressed()) getElement("note").focus();
      };
      return { id, keys: [key], description, run, isPressed };
    };
    return [
      createCommand("accept", "accepted", "A", "Accept, or take that back"),
      createCommand("reject", "rejected", "R", "Reject and type a note, or take that back"),
    ];
  }

  /** @returns {Command[]} */
  #listEditingCommands() {
    const page = this.#page;
    const isCine = () => (page.viewer.navigation?.scan.geometry.frameIndices.length ?? 0) > 1;
    /** @param {(editor: CaseEditor, location: PlaneLocation, key: string) => unknown} operation */
    const bindEdit = (operation) => (/** @type {string} */ key) =>
      this.#editActivePlane((editor, location) => operation(editor, location, key));
    /** @param {PlaneLocation | null} location */
    const showLocation = (location) => location && page.navigation?.moveTo(location);
    return [
      {
        keys: DIGIT_KEYS,
        description: "Remove that structure from the slice, or restore it",
        run: bindEdit(
          (editor, location, key) =>
            page.loadedCase?.detail.structures[Number(key) - 1] && editor.toggleStructure(location, Number(key)),
        ),
      },
      {
        id: "clear-slice",
        keys: ["X"],
        description: "Remove all structures from the slice, or restore them",
        run: bindEdit((editor, location) => editor.toggleStructure(location, 0)),
        isAvailable: () => !isCine() || page.viewer.navigation?.scan.geometry.shape[0] !== 1, // a frame can't be empty
      },
      {
        keys: ["K"],
        description: "Copy the mask of the adjacent slice",
        run: bindEdit((editor, location) => editor.copyAdjacentPlane(location)),
      },
      {
        keys: DIGIT_KEYS.map((digit) => `Shift+${digit}`),
        description: "Select the structure to draw",
        run: (key) => this.#selectStructure(Number(key.at(-1))),
      },
      page.createToolCommand("brush-tool", "brush", "D", "Draw with the brush"),
      page.createToolCommand("eraser-tool", "eraser", "Q", "Erase"),
      page.createToolCommand("outline-tool", "outline", "C", "Drag around the structure to replace its outline"),
      {
        keys: ["[", "]"],
        description: "Brush diameter",
        run: (key) => this.#stepBrushSize(key === "]" ? 1 : -1),
        repeats: true,
      },
      {
        id: "set-ed",
        keys: ["Shift+E"],
        description: "Make this frame ED",
        run: bindEdit((editor, location) => editor.setPhase(location, "ED")),
        isAvailable: isCine,
      },
      {
        id: "set-es",
        keys: ["Shift+S"],
        description: "Make this frame ES",
        run: bindEdit((editor, location) => editor.setPhase(location, "ES")),
        isAvailable: isCine,
      },
      {
        id: "undo",
        keys: ["Ctrl+Z", "Z"],
        description: "Undo",
        run: bindEdit((editor) => showLocation(editor.undoChange())),
        isEnabled: () => Boolean(this.#editor?.undoStack.length),
      },
      {
        id: "redo",
        keys: ["Ctrl+Shift+Z", "Ctrl+Y", "Y"],
        description: "Redo",
        run: bindEdit((editor) => showLocation(editor.redoChange())),
        isEnabled: () => Boolean(this.#editor?.redoStack.length),
      },
      {
        id: "revert-slice",
        keys: ["M"],
        description: "Revert the slice to the model",
        run: bindEdit((editor, location) => editor.revertPlane(location)),
      },
      {
        id: "revert-case",
        keys: ["Shift+M"],
        description: "Revert the case to the model",
        run: bindEdit((editor) => editor.revertCase()),
      },
    ];
  }
}
