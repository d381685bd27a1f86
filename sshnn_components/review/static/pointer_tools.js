// Mouse, pen and touch input on the panes.

import { clampValue, getElement, getInput } from "./dom.js";
import { MaskEdit } from "./mask_edit.js";
import { paintSegment, replaceOutline } from "./mask_operations.js";
import { isSamePlane } from "./navigation.js";
import { getContext } from "./rendering.js";
import { readPlane } from "./scan_frames.js";

/** @import {CaseEditor} from "./case_editor.js" */
/** @import {Navigation} from "./navigation.js" */
/** @import {Pane, Viewer} from "./viewer.js" */

/**
 * @typedef {"pan" | "contrast" | "brush" | "eraser" | "outline"} Tool
 * @typedef {{move: (event: PointerEvent) => void, finish?: () => void}} Drag
 */

const WHEEL_STEP_PIXELS = 40;
const CLICK_TOLERANCE_PIXELS = 4;
const MIN_OUTLINE_POINT_COUNT = 3;

export class PointerTools {
  /** @type {Tool} */
  tool = "pan";
  /** The structure that the brush and the outline draw. */
  classIndex = 1;
  /** @type {CaseEditor | null} */
  editor = null;
  /** @type {Drag | null} */
  #drag = null;
  /** @type {{pane: Pane, point: DOMPoint} | null} */
  #hover = null;
  /** @type {DOMPoint[]} */
  #outlinePoints = [];
  #wheelDistance = 0;
  #viewer;

  /** @param {Viewer} viewer */
  constructor(viewer) {
    this.#viewer = viewer;
    viewer.drawOverlay = (pane) => this.#drawOverlay(pane);
    const container = getElement("panes");
    container.onpointerdown = (event) => this.#startDrag(event);
    container.onpointermove = (event) => this.#movePointer(event);
    container.onlostpointercapture = () => this.#finishDrag();
    container.oncontextmenu = (event) => event.preventDefault();
    container.addEventListener("wheel", (event) => this.#turnWheel(event), { passive: false });
    container.onpointerleave = () => {
      this.#hover = null;
      viewer.scheduleDraw();
    };
  }

  get isDragging() {
    return this.#drag !== null;
  }

  get #brushRadiusMm() {
    return getInput("brush-size").valueAsNumber / 2;
  }

  /** @param {MouseEvent} event */
  #findPane(event) {
    return this.#viewer.panes.find((pane) => pane.canvas === event.target);
  }

  /**
   * The pointer's position in the plane's pixel units.
   *
   * @param {Pane} pane
   *
   * @param {MouseEvent} event
   */
  #getPoint(pane, event) {
    const { left, top } = pane.canvas.getBoundingClientRect();
    const { transform } = this.#viewer.resolvePane(pane);
    return transform.inverse().transformPoint({ x: event.clientX - left, y: event.clientY - top });
  }

  /** @param {PointerEvent} event */
  #startDrag(event) {
    const pane = this.#findPane(event);
    const { navigation } = this.#viewer;
    if (!pane || !navigation || this.#drag) return;
    const tool = [this.tool, "pan", "contrast"][event.button];
    if (tool !== "pan" && tool !== "contrast") navigation.stopPlayback();
    navigation.moveTo(pane.location);
    if (tool === "pan") this.#drag = this.#startPan(pane, event, navigation);
    else if (tool === "contrast") this.#drag = this.#startContrast(event);
    else if (tool) this.#drag = this.#startDrawing(pane, event, navigation);
    if (this.#drag) pane.canvas.setPointerCapture(event.pointerId);
    this.#movePointer(event);
  }

  /** @param {PointerEvent} event */
  #movePointer(event) {
    const pane = this.#findPane(event);
    const { navigation } = this.#viewer;
    if (!pane || !navigation) return;
    this.#hover = { pane, point: this.#getPoint(pane, event) };
    if (this.#drag) this.#drag.move(event);
    else if (!isSamePlane(pane.location, navigation.location)) navigation.moveTo(pane.location);
    if (this.#drag || this.tool === "brush" || this.tool === "eraser") this.#viewer.scheduleDraw();
  }

  #finishDrag() {
    const drag = this.#drag;
    this.#drag = null;
    drag?.finish?.();
    this.#viewer.scheduleDraw();
  }

  /**
   * A click without movement moves a volume's crosshair.
   *
   * @param {Pane} pane
   *
   * @param {PointerEvent} start
   *
   * @param {Navigation} navigation
   *
   * @returns {Drag}
   */
  #startPan(pane, start, navigation) {
    const { camera, plane, scan } = this.#viewer.resolvePane(pane);
    const anchor = this.#getPoint(pane, start);
    let hasMoved = false;
    return {
      move: (event) => {
        hasMoved ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > CLICK_TOLERANCE_PIXELS;
        if (!hasMoved) return;
        const point = this.#getPoint(pane, event);
        camera.x += (anchor.x - point.x) * plane.spacing[1];
        camera.y += (anchor.y - point.y) * plane.spacing[0];
      },
      finish: () => {
        if (hasMoved || !navigation.isVolume) return;
        for (const [index, axis] of plane.axes.entries()) {
          navigation.point[axis] = clampValue(
            Math.floor([anchor.y, anchor.x][index]),
            0,
            scan.geometry.shape[axis] - 1,
          );
        }
      },
    };
  }

  /**
   * Dragging right widens the window, and dragging down raises the level.
   *
   * @param {PointerEvent} start
   *
   * @returns {Drag}
   */
  #startContrast(start) {
    let previous = start;
    return {
      move: (event) => {
        this.#viewer.adjustContrast(
          (event.clientY - previous.clientY) / 500,
          Math.exp((event.clientX - previous.clientX) / 300),
        );
        previous = event;
      },
      finish: () => this.#viewer.navigation?.loadedCase.notifyChange(),
    };
  }

  /**
   * @param {Pane} pane
   *
   * @param {PointerEvent} start
   *
   * @param {Navigation} navigation
   *
   * @returns {Drag | null}
   */
  #startDrawing(pane, start, { loadedCase }) {
    const { scan, plane, frame } = this.#viewer.resolvePane(pane);
    const { editor, tool, classIndex } = this;
    if (!editor || !frame) return null;
    const { location } = pane;
    const edit = new MaskEdit(scan, location.frameIndex, frame);
    const points = [this.#getPoint(pane, start)];
    /** @param {(classes: Uint8Array) => void} operation */
    const editPlane = (operation) => {
      const classes = readPlane(frame.mask, plane);
      operation(classes);
      edit.writePlane(plane, classes);
    };
    editor.queue.activeEdit = edit;
    this.#viewer.showsOutlines = true;
    this.#outlinePoints = tool === "outline" ? points : [];
    return {
      move: (event) => {
        const [previous, point] = [points[points.length - 1], this.#getPoint(pane, event)];
        if (point.x !== previous.x || point.y !== previous.y) points.push(point);
        if (tool === "outline") return;
        editPlane((classes) =>
          paintSegment(classes, plane, previous, point, this.#brushRadiusMm, tool === "brush" ? classIndex : 0),
        );
      },
      finish: () => {
        if (tool === "outline" && points.length >= MIN_OUTLINE_POINT_COUNT) {
          const roles = { lv: loadedCase.getClassIndex("lv"), myocardium: loadedCase.getClassIndex("myocardium") };
          editPlane((classes) => replaceOutline(classes, plane, points, classIndex, roles));
        }
        this.#outlinePoints = [];
        editor.queue.activeEdit = null;
        editor.commitEdit(edit, location);
      },
    };
  }

  /**
   * The wheel steps through slices, or a clip's frames. With Ctrl, which a pinch also sets, it zooms.
   *
   * @param {WheelEvent} event
   */
  #turnWheel(event) {
    const pane = this.#findPane(event);
    const { navigation } = this.#viewer;
    event.preventDefault();
    if (!pane || !navigation || this.#drag) return;
    const distance = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? event.deltaY : event.deltaY * WHEEL_STEP_PIXELS;
    if (event.ctrlKey || event.metaKey) {
      return this.#viewer.zoomPane(pane, Math.exp(-clampValue(distance, -20, 20) / 100), this.#getPoint(pane, event));
    }
    this.#wheelDistance += distance;
    if (Math.abs(this.#wheelDistance) < WHEEL_STEP_PIXELS) return;
    if (navigation.sliceOrder.length > 1) navigation.stepSlice(Math.sign(this.#wheelDistance));
    else navigation.stepFrame(Math.sign(this.#wheelDistance));
    this.#wheelDistance = 0;
  }

  /** @param {Pane} pane */
  #drawOverlay(pane) {
    if (this.#hover?.pane !== pane) return;
    const { transform, plane } = this.#viewer.resolvePane(pane);
    const context = getContext(pane.canvas);
    const color = this.#viewer.navigation?.loadedCase.detail.structures[this.classIndex - 1]?.color;
    context.strokeStyle = (this.tool !== "eraser" && color) || "#fff";
    context.beginPath();
    for (const { x, y } of this.#outlinePoints.map((point) => transform.transformPoint(point))) context.lineTo(x, y);
    if (this.tool === "brush" || this.tool === "eraser") {
      const { x, y } = transform.transformPoint(this.#hover.point);
      context.arc(x, y, (this.#brushRadiusMm * transform.a) / plane.spacing[1], 0, 2 * Math.PI);
    }
    context.closePath();
    context.stroke();
  }
}
