// Which planes of a case are displayed, and which of them is active. It dispatches "change" when either changes.

import { clampValue, waitFor } from "./dom.js";
import { countPixels } from "./mask_operations.js";

/** @import {LoadedCase} from "./loaded_case.js" */
/** @import {FrameReference, KeyFrame, PlaneLocation} from "./types.js" */
/** @typedef {"single" | "phases" | "base" | "planes"} Layout */

const BASE_SLICE_COUNT = 3;
/** Of the largest slice's LV area. A slice with less holds only a fragment. */
const MIN_AREA_FRACTION = 0.2;
const PLANE_NAMES = ["Axial", "Coronal", "Sagittal"];

/**
 * @param {FrameReference} first
 *
 * @param {FrameReference} second
 */
export function isSameFrame(first, second) {
  return first.scanId === second.scanId && first.frameIndex === second.frameIndex;
}

/**
 * @param {PlaneLocation} first
 *
 * @param {PlaneLocation} second
 */
export function isSamePlane(first, second) {
  return isSameFrame(first, second) && first.axis === second.axis && first.sliceIndex === second.sliceIndex;
}

export class Navigation extends EventTarget {
  /** @type {Layout} */
  layout = "single";
  /** The (Z, H, W) voxel through which the planes pass. */
  point = [0, 0, 0];
  /** The active plane's normal. */
  axis = 0;
  /** The normal of a volume's large pane. */
  mainAxis = 0;
  /** @type {symbol | null} */
  #playback = null;
  /**
   * For each phase, the position in `sliceOrder` of the base layout's first slice.
   *
   * @type {number[]}
   */
  #baseStarts = [];
  #lastDetail;

  /**
   * @param {LoadedCase} loadedCase It must have an acquisition.
   *
   * @param {Layout} preferredLayout
   */
  constructor(loadedCase, preferredLayout) {
    super();
    this.loadedCase = loadedCase;
    this.#lastDetail = loadedCase.detail;
    /** @type {FrameReference} */
    this.frame = this.#snapFrame(loadedCase.detail.acquisitions[0].beats[0].frames[0]);
    this.point = this.scan.geometry.heartBox.map(([start, stop]) => Math.floor((start + stop) / 2));
    const filled = this.isVolume ? [] : this.#findVentricleSlices(this.frame);
    if (filled.length) this.point[0] = this.sliceOrder[filled[Math.floor(filled.length * 0.4)]];
    this.setLayout(this.isVolume ? "planes" : preferredLayout);
  }

  get scan() {
    return this.loadedCase.getScan(this.frame.scanId);
  }

  get isVolume() {
    return this.scan.geometry.isVolume;
  }

  get isPlaying() {
    return this.#playback !== null;
  }

  get acquisition() {
    const { acquisitions } = this.loadedCase.detail;
    return acquisitions.find(({ scanIds }) => scanIds.includes(this.frame.scanId)) ?? acquisitions[0];
  }

  /**
   * The key frames of the beat that is nearest to the active frame.
   *
   * @returns {KeyFrame[]}
   */
  get keyFrames() {
    const { beats } = this.acquisition;
    const distances = beats.map(({ frames }) =>
      Math.min(...frames.map((frame) => Math.abs(frame.frameIndex - this.frame.frameIndex))),
    );
    return beats[distances.indexOf(Math.min(...distances))].frames.map((frame) => this.#snapFrame(frame));
  }

  /**
   * The frames that play: the cine's, or without one the key frames.
   *
   * @returns {FrameReference[]}
   */
  get timeline() {
    const { curve, scanIds } = this.acquisition;
    const scanId = curve?.scanId ?? scanIds.find((id) => this.loadedCase.getScan(id).geometry.frameIndices.length > 1);
    if (!scanId) return this.keyFrames;
    return this.loadedCase.getScan(scanId).geometry.frameIndices.map((frameIndex) => ({ scanId, frameIndex }));
  }

  /** The active axis's slice indices in display order: base to apex, or head to foot. */
  get sliceOrder() {
    const indices = [...Array(this.scan.geometry.shape[this.axis]).keys()];
    return this.acquisition.isBaseFirst === false || (this.isVolume && this.axis === 0) ? indices.reverse() : indices;
  }

  /** @returns {PlaneLocation} */
  get location() {
    return this.locatePlane(this.frame, this.point[this.axis], this.axis);
  }

  /**
   * The plane of each pane.
   *
   * @returns {PlaneLocation[]}
   */
  get paneLocations() {
    const { sliceOrder, keyFrames, point } = this;
    switch (this.layout) {
      case "phases":
        return keyFrames.map((frame) => this.locatePlane(frame, point[0]));
      case "base":
        return keyFrames.flatMap((frame, phaseIndex) => {
          const start = this.#baseStarts[phaseIndex] ?? 0;
          return sliceOrder
            .slice(start, start + BASE_SLICE_COUNT)
            .map((sliceIndex) => this.locatePlane(frame, sliceIndex));
        });
      case "planes":
        return [0, 1, 2]
          .map((index) => (this.mainAxis + index) % 3)
          .map((axis) => this.locatePlane(this.frame, point[axis], axis));
      default:
        return [this.location];
    }
  }

  /**
   * @param {FrameReference} frame
   *
   * @param {number} sliceIndex It is clamped to the scan.
   *
   * @returns {PlaneLocation}
   */
  locatePlane(frame, sliceIndex, axis = 0) {
    const { scanId, frameIndex } = this.#snapFrame(frame);
    const sliceCount = this.loadedCase.getScan(scanId).geometry.shape[axis];
    return { scanId, frameIndex, axis, sliceIndex: clampValue(sliceIndex, 0, sliceCount - 1) };
  }

  /**
   * Such as "4CH · ED · frame 3" or "ES · frame 9 · slice 2".
   *
   * @param {FrameReference & {sliceIndex: number | null, axis?: number}} location
   */
  describeLocation(location) {
    const { frameIndices, sliceNumbers, isVolume } = this.loadedCase.getScan(location.scanId).geometry;
    const acquisition = this.loadedCase.detail.acquisitions.find(({ scanIds }) => scanIds.includes(location.scanId));
    const { sliceIndex, axis = 0 } = location;
    const hasSlice = sliceIndex !== null && sliceNumbers.length > 1;
    const parts = [
      acquisition?.view,
      acquisition?.beats.flatMap((beat) => beat.frames).find((frame) => isSameFrame(frame, location))?.label,
      frameIndices.length > 1 && `frame ${location.frameIndex + 1}`,
      hasSlice && `${isVolume ? PLANE_NAMES[axis] : "slice"} ${axis ? sliceIndex + 1 : sliceNumbers[sliceIndex]}`,
    ];
    return parts.filter(Boolean).join(" · ");
  }

  /** @param {Layout} layout */
  supportsLayout(layout) {
    if (layout === "phases") return !this.isVolume && this.keyFrames.length > 1;
    if (layout === "base") return this.acquisition.isBaseFirst !== null && this.sliceOrder.length >= BASE_SLICE_COUNT;
    return layout === "single" || this.isVolume;
  }

  /** @param {Layout} layout */
  setLayout(layout) {
    if (!this.supportsLayout(layout)) return;
    this.#playback = null;
    this.layout = layout;
    this.mainAxis = this.axis;
    if (layout === "base") {
      this.#baseStarts = this.keyFrames.map((frame) =>
        this.#clampBaseStart((this.#findVentricleSlices(frame)[0] ?? 0) - 1),
      );
    }
    const panes = this.paneLocations;
    const isVisible = panes.some((pane) => isSamePlane(pane, this.location));
    this.moveTo(layout === "base" ? panes[1] : isVisible ? this.location : panes[0]);
  }

  /**
   * Activate a plane. If the layout does not contain it, it is displayed alone.
   *
   * @param {FrameReference & Partial<PlaneLocation>} target
   */
  moveTo(target) {
    if (!isSameFrame(target, this.frame)) this.#playback = null;
    this.#setLocation(target);
  }

  /** Go to the slice that contributes most to the largest EF uncertainty, or from there to the other ventricle's. */
  showUncertainSlice() {
    const locations = this.loadedCase.detail.efUncertainties
      .toSorted((first, second) => second.points - first.points)
      .map(({ location }) => ({ ...location, axis: 0 }));
    const target = locations.find((location) => !isSamePlane(location, this.location));
    if (target) this.moveTo(target);
  }

  /** Keep the location valid after the case's detail has changed. */
  revalidateLocation() {
    const isPresent = this.acquisition.scanIds.includes(this.frame.scanId);
    const [previousLabel, label] = [this.#lastDetail, this.loadedCase.detail].map(
      ({ acquisitions }) =>
        acquisitions
          .flatMap(({ beats }) => beats.flatMap(({ frames }) => frames))
          .find((frame) => isSameFrame(frame, this.frame))?.label,
    );
    this.#lastDetail = this.loadedCase.detail;
    // Another model may move ED or ES. A correction of the frame that was displayed would then not be measured.
    const movedFrame = label ? undefined : this.keyFrames.find((frame) => frame.label === previousLabel);
    this.#setLocation(isPresent ? (movedFrame ?? this.frame) : this.acquisition.beats[0].frames[0]);
  }

  /** @param {number} step */
  stepSlice(step) {
    const { sliceOrder } = this;
    const position = clampValue(sliceOrder.indexOf(this.location.sliceIndex) + step, 0, sliceOrder.length - 1);
    const target = { ...this.location, sliceIndex: sliceOrder[position] };
    if (this.layout === "base" && !this.paneLocations.some((pane) => isSamePlane(pane, target))) {
      this.#baseStarts = this.#baseStarts.map((start) => this.#clampBaseStart(start + step));
    }
    this.moveTo(target);
  }

  /**
   * Step through time, through the displayed phases, or through a volume's planes.
   *
   * @param {number} step
   */
  stepFrame(step) {
    if (this.isVolume && this.timeline.length === 1) {
      this.mainAxis = (this.mainAxis + step + 3) % 3;
      return this.moveTo({ ...this.frame, axis: this.mainAxis });
    }
    if (this.layout !== "base") return this.moveTo(this.#getAdjacentFrame(step));
    const panes = this.paneLocations;
    const paneIndex = panes.findIndex((pane) => isSamePlane(pane, this.location));
    this.moveTo(panes[(paneIndex + BASE_SLICE_COUNT * step + panes.length) % panes.length]);
  }

  stopPlayback() {
    this.#playback = null;
  }

  async togglePlayback() {
    const playback = this.isPlaying || this.timeline.length < 2 ? null : Symbol("playback");
    this.#playback = playback;
    if (!this.isVolume && playback) this.layout = "single";
    this.#setLocation(this.frame);
    const { timeline } = this;
    const stride = (timeline[timeline.length - 1].frameIndex + 1) / timeline.length;
    const intervalMs =
      timeline.length > 2 ? clampValue((this.acquisition.curve?.frameMs ?? 40) * stride, 16, 500) : 500;
    while (playback && this.#playback === playback) {
      const next = this.#getAdjacentFrame(1);
      const request = this.loadedCase.getScan(next.scanId).loadFrame(next.frameIndex);
      await Promise.allSettled([request, waitFor(intervalMs)]);
      if (this.#playback === playback) this.#setLocation(next);
    }
  }

  /** @param {FrameReference & Partial<PlaneLocation>} target */
  #setLocation({ scanId, frameIndex, axis = this.axis, sliceIndex = this.point[axis] }) {
    this.frame = this.#snapFrame({ scanId, frameIndex });
    this.axis = axis;
    this.point[axis] = this.locatePlane(this.frame, sliceIndex, axis).sliceIndex;
    if (!this.paneLocations.some((pane) => isSamePlane(pane, this.location))) this.layout = "single";
    this.dispatchEvent(new Event("change"));
  }

  /** @param {number} step */
  #getAdjacentFrame(step) {
    const frames = this.layout === "phases" ? this.keyFrames : this.timeline;
    return frames[(frames.findIndex((frame) => isSameFrame(frame, this.frame)) + step + frames.length) % frames.length];
  }

  /**
   * @template {FrameReference} Reference
   *
   * @param {Reference} frame
   *
   * @returns {Reference}
   */
  #snapFrame(frame) {
    return { ...frame, frameIndex: this.loadedCase.getScan(frame.scanId).findNearestFrame(frame.frameIndex) };
  }

  /** @param {number} start */
  #clampBaseStart(start) {
    return clampValue(start, 0, this.sliceOrder.length - BASE_SLICE_COUNT);
  }

  /**
   * The positions in `sliceOrder` of the slices that contain the LV.
   *
   * @param {FrameReference} frame
   */
  #findVentricleSlices({ scanId, frameIndex }) {
    const { frames, sliceSize } = this.loadedCase.getScan(scanId);
    const lvClass = this.loadedCase.getClassIndex("lv") || 1;
    const mask = frames.get(frameIndex)?.mask ?? new Uint8Array();
    const areas = this.sliceOrder.map((sliceIndex) => {
      const classes = mask.subarray(sliceIndex * sliceSize, (sliceIndex + 1) * sliceSize);
      return countPixels(classes, lvClass);
    });
    const minArea = MIN_AREA_FRACTION * Math.max(...areas);
    return [...areas.keys()].filter((position) => areas[position] > minArea);
  }
}
