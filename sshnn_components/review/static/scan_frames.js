// A scan's frames in memory, and the 2D planes through them.

/** @import {DataSource, ScanGeometry} from "./types.js" */

/**
 * @typedef {{image: Uint8Array, mask: Uint8Array, isEdited: boolean}} Frame (Z, H, W) bytes.
 * @typedef {object} Plane The voxel at (row, column) has the index `offset + row * rowStride + column * columnStride`.
 * @property {number} height
 * @property {number} width
 * @property {number} offset
 * @property {number} rowStride
 * @property {number} columnStride
 * @property {number[]} axes The frame's axes along rows and columns.
 * @property {number[]} spacing Between rows and between columns, in mm.
 * @property {boolean} isUpsideDown
 */

const CACHE_BYTES = 200e6;

export class ScanFrames {
  /**
   * The loaded frames, by frame index.
   *
   * @type {Map<number, Frame>}
   */
  frames = new Map();
  /** @type {Map<number, Promise<Frame>>} */
  #requests = new Map();
  #source;

  /**
   * @param {DataSource} source
   *
   * @param {string} id
   *
   * @param {ScanGeometry} geometry
   *
   * @param {string} [imageRevision]
   */
  constructor(source, id, geometry, imageRevision) {
    this.#source = source;
    this.id = id;
    this.geometry = geometry;
    this.imageRevision = imageRevision;
    this.sliceSize = geometry.shape[1] * geometry.shape[2];
    /** The number of frames that are cached. Edited frames are never evicted. */
    this.capacity = Math.max(8, Math.floor(CACHE_BYTES / (2 * geometry.shape[0] * this.sliceSize)));
  }

  /** @param {number} frameIndex */
  loadFrame(frameIndex) {
    const request = this.#requests.get(frameIndex) ?? this.#fetchFrame(frameIndex);
    this.#requests.set(frameIndex, request);
    return request;
  }

  /** @param {number} frameIndex */
  loadModelMask(frameIndex) {
    return this.#source.getLayer(this.id, frameIndex, "model");
  }

  /** Fetch the stored mask of each loaded frame, without changing the frame. */
  async fetchStoredMasks() {
    await Promise.allSettled(this.#requests.values());
    const requests = [...this.frames].map(async ([frameIndex, frame]) => {
      return { frame, mask: await this.#source.getLayer(this.id, frameIndex, "mask") };
    });
    return Promise.all(requests);
  }

  /**
   * The available frame that is nearest to `frameIndex`, since offline clips are subsampled.
   *
   * @param {number} frameIndex
   */
  findNearestFrame(frameIndex) {
    return this.geometry.frameIndices.reduce((nearest, index) =>
      Math.abs(index - frameIndex) < Math.abs(nearest - frameIndex) ? index : nearest,
    );
  }

  /**
   * @param {number} axis
   *
   * @param {number} sliceIndex
   *
   * @returns {Plane}
   */
  getPlane(axis, sliceIndex) {
    const { shape, spacing, isUpsideDown } = this.geometry;
    const strides = [this.sliceSize, shape[2], 1];
    const axes = [0, 1, 2].filter((other) => other !== axis);
    return {
      height: shape[axes[0]],
      width: shape[axes[1]],
      offset: sliceIndex * strides[axis],
      rowStride: strides[axes[0]],
      columnStride: strides[axes[1]],
      axes,
      spacing: axes.map((other) => spacing[other]),
      isUpsideDown: axis > 0 || isUpsideDown, // a volume's slices run towards the head
    };
  }

  /** @param {number} frameIndex */
  async #fetchFrame(frameIndex) {
    const [image, mask] = await Promise.all([
      this.#source.getLayer(this.id, frameIndex, "image"),
      this.#source.getLayer(this.id, frameIndex, "mask"),
    ]).catch((error) => {
      this.#requests.delete(frameIndex);
      throw error;
    });
    const evictable = [...this.frames].filter(([, frame]) => !frame.isEdited);
    for (const [index] of evictable.slice(0, -this.capacity)) {
      this.frames.delete(index);
      this.#requests.delete(index);
    }
    const frame = { image, mask, isEdited: false };
    this.frames.set(frameIndex, frame);
    return frame;
  }
}

/**
 * The voxel index of each pixel of `plane`, in row-major order.
 *
 * @param {Plane} plane
 */
export function getVoxelIndices({ height, width, offset, rowStride, columnStride }) {
  const indices = new Uint32Array(height * width);
  for (let row = 0, pixel = 0; row < height; row++) {
    for (let column = 0; column < width; column++) indices[pixel++] = offset + row * rowStride + column * columnStride;
  }
  return indices;
}

/**
 * A row-major copy of one plane of `voxels`.
 *
 * @param {Uint8Array} voxels
 *
 * @param {Plane} plane
 */
export function readPlane(voxels, plane) {
  if (plane.axes[0] === 1) return voxels.slice(plane.offset, plane.offset + plane.height * plane.width);
  return Uint8Array.from(getVoxelIndices(plane), (index) => voxels[index]);
}
