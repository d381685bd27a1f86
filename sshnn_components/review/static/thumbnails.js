// The column of thumbnails: a stack's slices at ED and ES, or each echo beat with its EF.

import { createElement, getElement } from "./dom.js";
import { encodeRuns } from "./mask_operations.js";
import { isSamePlane } from "./navigation.js";
import { createCamera, drawPlane } from "./rendering.js";
import { readPlane } from "./scan_frames.js";

/** @import {Navigation} from "./navigation.js" */
/** @import {ScanFrames} from "./scan_frames.js" */
/** @import {PlaneLocation} from "./types.js" */
/** @import {Viewer} from "./viewer.js" */

/**
 * @param {Navigation} navigation
 *
 * @returns {{caption: string, locations: PlaneLocation[]}[]}
 */
function listRows(navigation) {
  const { sliceOrder, keyFrames, acquisition, scan } = navigation;
  if (navigation.isVolume) return [];
  if (sliceOrder.length > 1) {
    /** @type {Record<number, string>} */
    const endLabels = acquisition.isBaseFirst === null ? {} : { 0: " base", [sliceOrder.length - 1]: " apex" };
    return sliceOrder.map((sliceIndex, position) => ({
      caption: `${scan.geometry.sliceNumbers[sliceIndex]}${endLabels[position] ?? ""}`,
      locations: keyFrames.map((frame) => navigation.locatePlane(frame, sliceIndex)),
    }));
  }
  return navigation.loadedCase.detail.acquisitions.flatMap(({ view, beats }) =>
    beats.map(({ frames, efPercent }, beatIndex) => ({
      caption: [view, beats.length > 1 && `beat ${beatIndex + 1}`, efPercent !== null && `EF ${efPercent.toFixed(0)}%`]
        .filter(Boolean)
        .join(" · "),
      locations: frames.map((frame) => navigation.locatePlane(frame, 0)),
    })),
  );
}

export class Thumbnails {
  /** @type {{canvas: HTMLCanvasElement, button: HTMLElement, location: PlaneLocation}[]} */
  #tiles = [];
  /** @type {WeakMap<HTMLCanvasElement, string>} */
  #drawnContent = new WeakMap();
  #rowsKey = "";
  #viewer;

  /** @param {Viewer} viewer */
  constructor(viewer) {
    this.#viewer = viewer;
  }

  /** Rebuild the tiles if the key frames have changed, and redraw them. */
  updateTiles() {
    const { navigation } = this.#viewer;
    const rows = navigation ? listRows(navigation) : [];
    const container = getElement("thumbnails");
    container.hidden = rows.flatMap((row) => row.locations).length < 2;
    if (!navigation || container.hidden) return;
    container.className = navigation.sliceOrder.length > 1 ? "slices" : "beats";
    if (this.#rowsKey !== JSON.stringify(rows)) {
      this.#rowsKey = JSON.stringify(rows);
      this.#tiles = [];
      const labels = navigation.keyFrames.map(({ label }) => createElement("span", {}, label));
      const elements = rows.map(({ caption, locations }) =>
        createElement(
          "figure",
          {},
          createElement("figcaption", {}, caption),
          ...locations.map((location) => this.#createTile(location)),
        ),
      );
      container.replaceChildren(createElement("div", { className: "phase-labels" }, ...labels), ...elements);
    }
    const { flags, scans } = navigation.loadedCase.detail;
    for (const { canvas, button, location } of this.#tiles) {
      const { scanId, frameIndex, sliceIndex } = location;
      const scan = navigation.loadedCase.getScan(scanId);
      const isEdited = scans?.[scanId]?.editedSlices.some(
        ([frame, slice]) => frame === frameIndex && slice === sliceIndex,
      );
      const isFlagged = flags.some(
        (flag) => flag.isWarning && flag.location?.scanId === scanId && flag.location.sliceIndex === sliceIndex,
      );
      button.className = [isEdited && "edited", isFlagged && "flagged"].filter(Boolean).join(" ");
      button.title = [navigation.describeLocation(location), isEdited && "edited", isFlagged && "flagged"]
        .filter(Boolean)
        .join(", ");
      this.#drawTile(canvas, scan, location);
    }
    this.updateSelection();
  }

  updateSelection() {
    const { navigation } = this.#viewer;
    for (const { button, location } of this.#tiles) {
      const isActive = Boolean(navigation && isSamePlane(location, navigation.location));
      if (isActive && button.ariaPressed !== "true") button.scrollIntoView({ block: "nearest" });
      button.ariaPressed = String(isActive);
    }
  }

  /**
   * Draw a tile unless it is up to date, since an edit changes only one of them.
   * @param {HTMLCanvasElement} canvas
   * @param {ScanFrames} scan
   * @param {PlaneLocation} location
   */
  async #drawTile(canvas, scan, { frameIndex, sliceIndex }) {
    const frame = await scan.loadFrame(frameIndex);
    const [plane, style] = [scan.getPlane(0, sliceIndex), this.#viewer.getStyle(scan, 0.7)];
    const content = JSON.stringify([scan.imageRevision, style, encodeRuns(readPlane(frame.mask, plane))]);
    if (!canvas.clientWidth || this.#drawnContent.get(canvas) === content) return;
    this.#drawnContent.set(canvas, content);
    drawPlane(canvas, frame, plane, createCamera(scan.geometry, plane), style);
  }

  /** @param {PlaneLocation} location */
  #createTile(location) {
    const canvas = createElement("canvas");
    const button = createElement(
      "button",
      { tabIndex: -1, onclick: () => this.#viewer.navigation?.moveTo(location) },
      canvas,
    );
    this.#tiles.push({ canvas, button, location });
    return button;
  }
}
