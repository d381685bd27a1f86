// One change to one frame's mask, as the voxels that it changed.

import { getVoxelIndices } from "./scan_frames.js";

/** @import {Frame, Plane, ScanFrames} from "./scan_frames.js" */

export class MaskEdit {
  /**
   * The class index before and after, by voxel index.
   *
   * @type {Map<number, [number, number]>}
   */
  changes = new Map();

  /**
   * @param {ScanFrames} scan
   *
   * @param {number} frameIndex
   *
   * @param {Frame} frame
   */
  constructor(scan, frameIndex, frame) {
    this.scan = scan;
    this.frameIndex = frameIndex;
    this.frame = frame;
  }

  /**
   * Write row-major `classes` into the frame's mask.
   *
   * @param {Plane} plane
   *
   * @param {Uint8Array} classes
   */
  writePlane(plane, classes) {
    const indices = getVoxelIndices(plane);
    for (let pixel = 0; pixel < indices.length; pixel++) this.#setVoxel(indices[pixel], classes[pixel]);
  }

  /**
   * Apply this edit to `mask`, except at voxels that were changed by another writer.
   *
   * @param {Uint8Array} mask
   */
  mergeInto(mask) {
    for (const [index, [before, after]] of this.changes) if (mask[index] === before) mask[index] = after;
  }

  /** Undo this edit, except at voxels that have changed since. Returns the edit that does so. */
  applyInverse() {
    const inverse = new MaskEdit(this.scan, this.frameIndex, this.frame);
    for (const [index, [before, after]] of this.changes)
      if (this.frame.mask[index] === after) inverse.#setVoxel(index, before);
    return inverse;
  }

  getSliceIndices() {
    return new Set([...this.changes.keys()].map((index) => Math.floor(index / this.scan.sliceSize)));
  }

  /**
   * @param {number} index
   *
   * @param {number} classIndex
   */
  #setVoxel(index, classIndex) {
    const { mask } = this.frame;
    if (mask[index] === classIndex) return;
    this.changes.set(index, [this.changes.get(index)?.[0] ?? mask[index], classIndex]);
    mask[index] = classIndex;
    this.frame.isEdited = true;
  }
}
