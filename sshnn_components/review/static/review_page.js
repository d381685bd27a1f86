// The page as both data sources have it: the worklist and a read-only viewer. It dispatches "open" for each case.

import { Commands } from "./commands.js";
import { DetailsPanel } from "./details_panel.js";
import { createElement, createSwatch, getElement, getInput, setChildren, showNotice } from "./dom.js";
import { LoadedCase } from "./loaded_case.js";
import { Navigation } from "./navigation.js";
import { PointerTools } from "./pointer_tools.js";
import { Thumbnails } from "./thumbnails.js";
import { Viewer } from "./viewer.js";
import { Worklist } from "./worklist.js";

/** @import {Command} from "./commands.js" */
/** @import {Layout} from "./navigation.js" */
/** @import {Tool} from "./pointer_tools.js" */
/** @import {DataSource, WorklistEntry} from "./types.js" */

const ZOOM_STEP = 1.25;

export class ReviewPage extends EventTarget {
  viewer = new Viewer();
  tools = new PointerTools(this.viewer);
  worklist = new Worklist((caseId) => this.openCase(caseId));
  commands = new Commands(() => this.tools.isDragging);
  /**
   * null while a case is loading, so that no command reaches the previous one.
   *
   * @type {LoadedCase | null}
   */
  loadedCase = null;
  /**
   * The IDs of cases that must stay in memory, for their unsaved changes.
   *
   * @type {() => string[]}
   */
  getRetainedIds = () => [];
  #thumbnails = new Thumbnails(this.viewer);
  #details = new DetailsPanel();
  /** @type {Map<string, Promise<LoadedCase>>} */
  #cache = new Map();
  /** @type {Layout} */
  #preferredLayout = "single";
  #listeners = new AbortController();
  #source;

  /** @param {DataSource} source */
  constructor(source) {
    super();
    this.#source = source;
    this.commands.addCommands([...this.#listNavigationCommands(), ...this.#listDisplayCommands()]);
    addEventListener("hashchange", () => this.#openLinkedCase());
    addEventListener("unhandledrejection", (event) => showNotice(event.reason?.message ?? String(event.reason), true));
  }

  get navigation() {
    return this.loadedCase && this.viewer.navigation;
  }

  /** @param {WorklistEntry[]} entries */
  setEntries(entries) {
    this.worklist.setEntries(entries);
    if (!this.worklist.currentId) this.#openLinkedCase();
  }

  /** @param {string | undefined} caseId */
  async openCase(caseId) {
    const entry = this.worklist.entries.get(caseId ?? "");
    if (!entry) return;
    this.worklist.selectCase(entry.id);
    if (location.protocol !== "about:") history.replaceState(null, "", `#${entry.id}`); // a notebook's frame has no URL
    document.title = `Review: ${entry.name}`;
    getElement("name").textContent = getElement("name").title = entry.name;
    this.#listeners.abort();
    const { signal } = (this.#listeners = new AbortController());
    this.loadedCase = null;
    document.body.ariaBusy = "true";
    getElement("panes").dataset.placeholder = "Loading…";
    this.dispatchEvent(new Event("open"));
    const loadedCase = await this.#loadCase(entry.id).catch((error) => {
      if (signal.aborted) return;
      this.viewer.setNavigation(null);
      getElement("panes").dataset.placeholder = `This case can't be opened. ${error.message}`;
    });
    if (signal.aborted || !loadedCase) return;
    this.#showCase(loadedCase, signal);
    await this.#prefetchData(loadedCase, signal).catch(() => {}); // a failed request is repeated when it is needed
  }

  /**
   * @param {string} id
   *
   * @param {Tool} tool
   *
   * @param {string} key
   *
   * @param {string} description
   *
   * @returns {Command}
   */
  createToolCommand(id, tool, key, description) {
    const run = () => {
      this.tools.tool = getElement("panes").dataset.tool = tool;
      this.viewer.scheduleDraw();
    };
    return { id, keys: [key], description, run, isPressed: () => this.tools.tool === tool };
  }

  #openLinkedCase() {
    const { entries, order } = this.worklist;
    const linkedId = location.hash.slice(1);
    this.openCase(entries.has(linkedId) ? linkedId : (order.find((id) => !entries.get(id)?.verdict) ?? order[0]));
  }

  /** @param {string} caseId */
  #loadCase(caseId) {
    const request = this.#cache.get(caseId) ?? LoadedCase.load(this.#source, caseId);
    this.#cache.set(caseId, request);
    request.catch(() => this.#cache.delete(caseId));
    return request;
  }

  /**
   * @param {LoadedCase} loadedCase
   *
   * @param {AbortSignal} signal
   */
  #showCase(loadedCase, signal) {
    const { structures, acquisitions, note, verdict } = loadedCase.detail;
    const navigation = acquisitions.length ? new Navigation(loadedCase, this.#preferredLayout) : null;
    this.loadedCase = loadedCase;
    this.viewer.setNavigation(navigation);
    document.body.ariaBusy = "false";
    getElement("panes").dataset.placeholder = "This case has no image to display.";
    getInput("note").value = note;
    getElement("verdict-text").textContent = [verdict ?? "not reviewed", note].filter(Boolean).join(": ");
    setChildren(
      getElement("legend"),
      ...structures.map(({ name, color }) => createElement("span", {}, createSwatch(color), name)),
    );
    const updateCase = () => {
      const hasImage = loadedCase.detail.acquisitions.length > 0;
      if (hasImage !== Boolean(navigation)) {
        this.openCase(loadedCase.detail.id); // it was segmented, or has failed, since it was opened
        return;
      }
      this.#details.showCase(loadedCase, navigation);
      navigation?.revalidateLocation();
      this.#thumbnails.updateTiles();
    };
    const updateLocation = () => {
      this.viewer.scheduleDraw();
      this.#thumbnails.updateSelection();
      this.#details.updateCurve();
      this.commands.updateButtons();
    };
    loadedCase.addEventListener("change", updateCase, { signal });
    navigation?.addEventListener("change", updateLocation, { signal });
    this.dispatchEvent(new Event("open"));
    updateCase();
    this.commands.updateButtons();
  }

  /**
   * Load the next case's measured frames, and then this case's other frames.
   *
   * @param {LoadedCase} loadedCase
   *
   * @param {AbortSignal} signal
   */
  async #prefetchData(loadedCase, signal) {
    const [previousId, nextId] = [-1, 1].map((step) => this.worklist.getAdjacentId(step));
    const retainedIds = [previousId, loadedCase.detail.id, nextId, ...this.getRetainedIds()];
    for (const caseId of this.#cache.keys()) if (!retainedIds.includes(caseId)) this.#cache.delete(caseId);
    if (nextId) await this.#loadCase(nextId);
    for (const scan of loadedCase.scans) {
      for (const frameIndex of scan.geometry.frameIndices) {
        if (signal.aborted || scan.frames.size >= scan.capacity) break;
        await scan.loadFrame(frameIndex);
      }
    }
  }

  /**
   * @param {string} id
   *
   * @param {Layout} layout
   *
   * @param {string[]} keys
   *
   * @param {string} description
   *
   * @returns {Command}
   */
  #createLayoutCommand(id, layout, keys, description) {
    const isPressed = () => this.viewer.navigation?.layout === layout;
    const run = () => {
      this.#preferredLayout = isPressed() ? "single" : layout;
      this.navigation?.setLayout(this.#preferredLayout);
    };
    return {
      id,
      keys,
      description,
      run,
      isPressed,
      isAvailable: () => this.viewer.navigation?.supportsLayout(layout) ?? false,
    };
  }

  /** @returns {Command[]} */
  #listNavigationCommands() {
    /**
     * The base layout has slices in rows, so there the arrow keys exchange their roles.
     *
     * @param {string} key
     */
    const stepLocation = (key) => {
      const step = "↓→".includes(key) ? 1 : -1;
      if ("↑↓".includes(key) === (this.navigation?.layout === "base")) this.navigation?.stepFrame(step);
      else this.navigation?.stepSlice(step);
    };
    /** @param {string} key */
    const showPhase = (key) => {
      const frame = this.navigation?.keyFrames.find(({ label }) => label === (key === "E" ? "ED" : "ES"));
      if (frame) this.navigation?.moveTo(frame);
    };
    return [
      {
        id: "next-case",
        keys: ["N"],
        description: "Next case",
        run: () => this.openCase(this.worklist.getAdjacentId(1)),
      },
      {
        id: "previous-case",
        keys: ["P"],
        description: "Previous case",
        run: () => this.openCase(this.worklist.getAdjacentId(-1)),
      },
      { keys: ["↑", "↓"], description: "Slice", run: stepLocation, repeats: true },
      { keys: ["←", "→"], description: "Frame, or a whole heart's plane", run: stepLocation, repeats: true },
      { keys: ["E", "S"], description: "Go to ED, go to ES", run: showPhase },
      {
        keys: ["U"],
        description: "Go to the slice that makes an EF most uncertain, and again for the other ventricle",
        run: () => this.navigation?.showUncertainSlice(),
      },
      { id: "play", keys: ["Space"], description: "Play or pause", run: () => this.navigation?.togglePlayback() },
      this.#createLayoutCommand("base-layout", "base", ["B"], "The basal slices at ED and ES"),
      this.#createLayoutCommand("phases-layout", "phases", ["T"], "ED and ES side by side"),
      this.#createLayoutCommand("planes-layout", "planes", ["L"], "A whole heart's three planes"),
    ];
  }

  /** @returns {Command[]} */
  #listDisplayCommands() {
    const { viewer } = this;
    /** @param {number} factor */
    const zoomImage = (factor) => viewer.activePane && viewer.zoomPane(viewer.activePane, factor);
    const toggleOutlines = () => {
      viewer.showsOutlines = !viewer.showsOutlines;
      this.loadedCase?.notifyChange();
    };
    const resetDisplay = () => {
      viewer.resetDisplay();
      this.loadedCase?.notifyChange();
    };
    return [
      this.createToolCommand("pan-tool", "pan", "V", "Pan by dragging, or with the middle button"),
      this.createToolCommand("contrast-tool", "contrast", "W", "Window/level by dragging, or with the right button"),
      {
        id: "zoom-in",
        keys: ["+"],
        description: "Zoom in, also with Ctrl and the wheel",
        run: () => zoomImage(ZOOM_STEP),
        repeats: true,
      },
      { id: "zoom-out", keys: ["-"], description: "Zoom out", run: () => zoomImage(1 / ZOOM_STEP), repeats: true },
      { keys: ["F"], description: "The whole image, or the heart", run: () => viewer.toggleWholeImage() },
      { id: "reset-display", keys: ["0"], description: "Reset zoom and window/level", run: resetDisplay },
      {
        id: "outlines",
        keys: ["O"],
        description: "Outlines on and off",
        run: toggleOutlines,
        isPressed: () => viewer.showsOutlines,
      },
      {
        id: "show-help",
        keys: ["?"],
        description: "Keys",
        run: () => /** @type {HTMLDialogElement} */ (getElement("help")).showModal(),
      },
    ];
  }
}
