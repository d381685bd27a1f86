// The offline data source. A page on disk cannot fetch, so each file in review/ is a script that calls `deliver`.

import { createElement } from "./dom.js";

/** @import {CaseDetail, Layer, ScanGeometry} from "./types.js" */

/**
 * @typedef {object} SpriteSheet The tiles of all frames and slices of a scan, cropped to the heart.
 * @property {number[]} shape (T, Z, H, W).
 * @property {number[]} extent A tile's height and width in mm.
 * @property {number} columns Tiles in a row of the JPEG.
 * @property {string} grey A JPEG in base64.
 * @property {string} classes Deflated class indices in base64.
 * @property {number[]} frames The frame index of each stored frame.
 * @property {number[]} [slices] For a stack, each slice's number in the file.
 * @property {number[]} [tiles] For a volume, which is stored head first, the tile of each of the scan's slices.
 * @typedef {{sheet: SpriteSheet, image: HTMLImageElement, classes: Uint8Array}} DecodedSheet
 */

const CACHED_SHEET_COUNT = 24;

export class FileSource {
  /** @type {Map<string, Promise<DecodedSheet>>} */
  #sheets = new Map();
  /** @type {Map<string, unknown>} */
  #delivered;

  /** @param {Map<string, unknown>} delivered The content that scripts have passed to `deliver`, by key. */
  constructor(delivered) {
    this.#delivered = delivered;
  }

  /** @param {string} caseId */
  async getCase(caseId) {
    return /** @type {CaseDetail} */ (await this.#loadFile(`cases/${caseId}`));
  }

  /**
   * @param {string} scanId
   *
   * @returns {Promise<ScanGeometry>}
   */
  async getGeometry(scanId) {
    const { shape, extent, frames, slices, tiles } = (await this.#getSheet(scanId)).sheet;
    const [, sliceCount, height, width] = shape;
    return {
      shape: shape.slice(1),
      spacing: [extent[0] / height, extent[0] / height, extent[1] / width],
      frameIndices: frames,
      sliceNumbers: slices ?? Array.from({ length: sliceCount }, (_, index) => index + 1),
      heartBox: shape.slice(1).map((size) => [0, size]),
      window: [0, 255],
      isVolume: Boolean(tiles),
      isUpsideDown: false,
      sliceMap: tiles?.map((tile) => sliceCount - 1 - tile),
    };
  }

  /**
   * @param {string} scanId
   *
   * @param {number} frameIndex
   *
   * @param {Layer} layer
   */
  async getLayer(scanId, frameIndex, layer) {
    const { sheet, image, classes } = await this.#getSheet(scanId);
    const [, sliceCount, height, width] = sheet.shape;
    const area = height * width;
    const bytes = new Uint8Array(sliceCount * area);
    const canvas = createElement("canvas", { width, height });
    const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d", { willReadFrequently: true }));
    for (let sliceIndex = 0; sliceIndex < sliceCount; sliceIndex++) {
      const tile =
        sheet.frames.indexOf(frameIndex) * sliceCount + (sheet.tiles ? sliceCount - 1 - sliceIndex : sliceIndex);
      if (layer === "image") {
        context.drawImage(image, -(tile % sheet.columns) * width, -Math.floor(tile / sheet.columns) * height);
        const { data } = context.getImageData(0, 0, width, height);
        for (let index = 0; index < area; index++) bytes[sliceIndex * area + index] = data[4 * index];
      } else {
        bytes.set(classes.subarray(tile * area, (tile + 1) * area), sliceIndex * area);
      }
    }
    return bytes;
  }

  /** @param {string} scanId */
  #getSheet(scanId) {
    const sheet = this.#sheets.get(scanId) ?? this.#decodeSheet(scanId);
    this.#sheets.delete(scanId); // reinsertion keeps the map in order of last use
    this.#sheets.set(scanId, sheet);
    for (const key of [...this.#sheets.keys()].slice(0, -CACHED_SHEET_COUNT)) this.#sheets.delete(key);
    return sheet;
  }

  /**
   * @param {string} scanId
   *
   * @returns {Promise<DecodedSheet>}
   */
  async #decodeSheet(scanId) {
    const [sheet] = /** @type {SpriteSheet[]} */ (await this.#loadFile(`films/${scanId}`));
    const image = createElement("img", { src: `data:image/jpeg;base64,${sheet.grey}` });
    const deflated = new Blob([Uint8Array.from(atob(sheet.classes), (character) => character.charCodeAt(0))]);
    const inflated = new Response(deflated.stream().pipeThrough(new DecompressionStream("deflate")));
    const [classes] = await Promise.all([inflated.arrayBuffer(), image.decode()]);
    return { sheet, image, classes: new Uint8Array(classes) };
  }

  /**
   * @param {string} key
   *
   * @returns {Promise<unknown>}
   */
  async #loadFile(key) {
    if (this.#delivered.has(key)) return this.#delivered.get(key); // embedded in the page
    const script = createElement("script", { src: `review/${key}.js` });
    return new Promise((resolve, reject) => {
      script.onload = () => {
        resolve(this.#delivered.get(key));
        this.#delivered.delete(key);
      };
      script.onerror = () => reject(new Error(`review/${key}.js is missing. Keep this page in its output directory.`));
      document.head.append(script);
    }).finally(() => script.remove());
  }
}
