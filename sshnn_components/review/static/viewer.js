// The image panes and the transport controls, with zoom, pan and window/level.

import { clampValue, createElement, getElement, getInput } from "./dom.js";
import { isSameFrame, isSamePlane } from "./navigation.js";
import { createCamera, drawPlane, getContext, getTransform } from "./rendering.js";

/** @import {Navigation} from "./navigation.js" */
/** @import {Camera, DisplayStyle} from "./rendering.js" */
/** @import {ScanFrames} from "./scan_frames.js" */
/** @import {PlaneLocation} from "./types.js" */
/** @typedef {{canvas: HTMLCanvasElement, caption: HTMLElement, figure: HTMLElement, location: PlaneLocation}} Pane */

const FIELD_OF_VIEW_RANGE_MM = [10, 2000];

export class Viewer {
  /** @type {Navigation | null} */
  navigation = null;
  /** @type {Pane[]} */
  panes = [];
  showsOutlines = true;
  /**
   * Draws the pointer tool's feedback over a pane.
   *
   * @type {(pane: Pane) => void}
   */
  drawOverlay = () => {};
  /** Relative to each scan's own window: the level's offset in window widths, and the width's factor. */
  #contrast = { offset: 0, factor: 1 };
  /**
   * By the acquisition's first scan and the axis.
   *
   * @type {Map<string, Camera>}
   */
  #cameras = new Map();
  #showsWholeImage = false;
  #isDrawScheduled = false;

  constructor() {
    new ResizeObserver(() => this.scheduleDraw()).observe(getElement("panes"));
    const [frameSlider, sliceSlider] = [getInput("frame-slider"), getInput("slice-slider")];
    frameSlider.oninput = () => this.navigation?.moveTo(this.navigation.timeline[frameSlider.valueAsNumber]);
    sliceSlider.oninput = () => {
      this.navigation?.moveTo({
        ...this.navigation.frame,
        sliceIndex: this.navigation.sliceOrder[sliceSlider.valueAsNumber],
      });
    };
  }

  /** @param {Navigation | null} navigation */
  setNavigation(navigation) {
    this.navigation?.stopPlayback();
    this.navigation = navigation;
    this.#showsWholeImage = false;
    this.resetDisplay();
  }

  resetDisplay() {
    this.#cameras.clear();
    this.#contrast = { offset: 0, factor: 1 };
    this.scheduleDraw();
  }

  toggleWholeImage() {
    this.#showsWholeImage = !this.#showsWholeImage;
    this.#cameras.clear();
    this.scheduleDraw();
  }

  /**
   * @param {number} offsetChange
   *
   * @param {number} factorChange
   */
  adjustContrast(offsetChange, factorChange) {
    const { offset, factor } = this.#contrast;
    this.#contrast = {
      offset: clampValue(offset + offsetChange, -1, 2),
      factor: clampValue(factor * factorChange, 0.05, 5),
    };
    this.scheduleDraw();
  }

  /**
   * Magnify by `factor`, keeping `anchor` fixed.
   *
   * @param {Pane} pane
   *
   * @param {number} factor
   *
   * @param {DOMPoint} [anchor] In pixel units.
   */
  zoomPane(pane, factor, anchor) {
    const { camera, plane } = this.resolvePane(pane);
    const [minimum, maximum] = FIELD_OF_VIEW_RANGE_MM;
    const ratio = clampValue(camera.width / factor, minimum, maximum) / camera.width;
    if (anchor) {
      camera.x += (anchor.x * plane.spacing[1] - camera.x) * (1 - ratio);
      camera.y += (anchor.y * plane.spacing[0] - camera.y) * (1 - ratio);
    }
    camera.width *= ratio;
    camera.height *= ratio;
    this.scheduleDraw();
  }

  get activePane() {
    return this.panes.find((pane) => this.navigation && isSamePlane(pane.location, this.navigation.location));
  }

  /**
   * What a pane displays. Its frame is undefined until it is loaded.
   *
   * @param {Pane} pane
   */
  resolvePane({ canvas, location }) {
    const navigation = /** @type {Navigation} */ (this.navigation);
    const scan = navigation.loadedCase.getScan(location.scanId);
    const plane = scan.getPlane(location.axis, location.sliceIndex);
    const key = `${navigation.acquisition.scanIds[0]}/${location.axis}`;
    const camera = this.#cameras.get(key) ?? createCamera(scan.geometry, plane, this.#showsWholeImage);
    this.#cameras.set(key, camera);
    return {
      scan,
      plane,
      camera,
      frame: scan.frames.get(location.frameIndex),
      transform: getTransform(canvas, plane, camera),
    };
  }

  /**
   * @param {ScanFrames} scan
   *
   * @param {number} lineWidth
   *
   * @returns {DisplayStyle}
   */
  getStyle(scan, lineWidth) {
    const [low, high] = scan.geometry.window;
    const level = (low + high) / 2 + this.#contrast.offset * (high - low);
    const halfWidth = (this.#contrast.factor * (high - low)) / 2;
    const structures = this.showsOutlines ? (this.navigation?.loadedCase.detail.structures ?? []) : [];
    return { window: [level - halfWidth, level + halfWidth], colors: structures.map(({ color }) => color), lineWidth };
  }

  /** Update the DOM now, and the canvases at the next animation frame. */
  scheduleDraw() {
    this.#updatePanes();
    if (this.#isDrawScheduled) return;
    this.#isDrawScheduled = true;
    requestAnimationFrame(() => {
      this.#isDrawScheduled = false;
      for (const pane of this.panes) this.#drawPane(pane);
    });
  }

  #updatePanes() {
    const { navigation } = this;
    const locations = navigation?.paneLocations ?? [];
    const container = getElement("panes");
    container.className = navigation?.layout ?? "";
    if (locations.length !== this.panes.length) {
      this.panes = locations.map((location) => {
        const [canvas, caption] = [createElement("canvas"), createElement("figcaption")];
        return { canvas, caption, location, figure: createElement("figure", {}, canvas, caption) };
      });
      container.replaceChildren(...this.panes.map((pane) => pane.figure));
    }
    getElement("transport").hidden = !navigation;
    if (!navigation) return;
    for (const [index, pane] of this.panes.entries()) {
      pane.location = locations[index];
      pane.caption.textContent = navigation.describeLocation(pane.location);
      pane.figure.classList.toggle("active", locations.length > 1 && isSamePlane(pane.location, navigation.location));
    }
    const { timeline, sliceOrder, location } = navigation;
    updateSlider(
      "frame",
      timeline.length,
      timeline.findIndex((frame) => isSameFrame(frame, location)),
    );
    updateSlider("slice", sliceOrder.length, sliceOrder.indexOf(location.sliceIndex));
    getElement("play").textContent = navigation.isPlaying ? "Pause" : "Play";
  }

  /** @param {Pane} pane */
  #drawPane(pane) {
    const { scan, plane, camera, frame, transform } = this.resolvePane(pane);
    pane.figure.classList.toggle("loading", !frame);
    if (!frame) {
      scan.loadFrame(pane.location.frameIndex).then(() => this.scheduleDraw());
      return;
    }
    drawPlane(pane.canvas, frame, plane, camera, this.getStyle(scan, 1.4));
    if (this.navigation?.layout === "planes") {
      const [row, column] = plane.axes.map((axis) => (this.navigation?.point[axis] ?? 0) + 0.5);
      const { x, y } = transform.transformPoint({ x: column, y: row });
      const context = getContext(pane.canvas);
      context.fillStyle = "#fff5";
      context.fillRect(0, y, pane.canvas.clientWidth, 1);
      context.fillRect(x, 0, 1, pane.canvas.clientHeight);
    }
    this.drawOverlay(pane);
  }
}

/**
 * @param {string} name
 *
 * @param {number} count
 *
 * @param {number} position
 */
function updateSlider(name, count, position) {
  getElement(`${name}-controls`).hidden = count < 2;
  Object.assign(getInput(`${name}-slider`), { max: count - 1, value: position });
}
