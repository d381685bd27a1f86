// Draws one plane of a frame, with its outlines, on a canvas.

import { clampValue, createElement } from "./dom.js";
import { readPlane } from "./scan_frames.js";

/** @import {Frame, Plane} from "./scan_frames.js" */
/** @import {ScanGeometry} from "./types.js" */

/**
 * @typedef {{x: number, y: number, width: number, height: number}} Camera The visible region's centre and size in mm.
 * @typedef {{window: number[], colors: string[], lineWidth: number}} DisplayStyle No colours means no outlines.
 */

const imageBuffer = createElement("canvas");

/** @param {HTMLCanvasElement} canvas */
export function getContext(canvas) {
  return /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
}

/**
 * The camera that shows the heart, or the whole plane.
 *
 * @param {ScanGeometry} geometry
 *
 * @param {Plane} plane
 *
 * @returns {Camera}
 */
export function createCamera(geometry, plane, isWholeImage = false) {
  const [[top, bottom], [left, right]] = plane.axes.map((axis) =>
    (isWholeImage ? [0, geometry.shape[axis]] : geometry.heartBox[axis]).map((index) => index * geometry.spacing[axis]),
  );
  return { x: (left + right) / 2, y: (top + bottom) / 2, width: right - left, height: bottom - top };
}

/**
 * The transform from a plane's pixels to a canvas's CSS pixels.
 *
 * @param {HTMLCanvasElement} canvas
 *
 * @param {Plane} plane
 *
 * @param {Camera} camera
 */
export function getTransform({ clientWidth, clientHeight }, plane, camera) {
  const scale = Math.min(clientWidth / camera.width, clientHeight / camera.height);
  return new DOMMatrix()
    .translate(clientWidth / 2, clientHeight / 2)
    .scale(scale, plane.isUpsideDown ? -scale : scale)
    .translate(-camera.x, -camera.y)
    .scale(plane.spacing[1], plane.spacing[0]);
}

/**
 * Leaves the context scaled to CSS pixels.
 *
 * @param {HTMLCanvasElement} canvas
 *
 * @param {Frame} frame
 *
 * @param {Plane} plane
 *
 * @param {Camera} camera
 *
 * @param {DisplayStyle} style
 */
export function drawPlane(canvas, frame, plane, camera, style) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = getContext(canvas);
  const transform = getTransform(canvas, plane, camera);
  context.scale(devicePixelRatio, devicePixelRatio);
  context.save();
  context.transform(transform.a, 0, 0, transform.d, transform.e, transform.f);
  context.imageSmoothingQuality = "high";
  context.drawImage(applyWindow(readPlane(frame.image, plane), plane, style.window), 0, 0);
  context.restore();
  if (!style.colors.length) return;
  context.lineWidth = style.lineWidth;
  context.lineCap = "square";
  for (const [classIndex, path] of traceOutlines(readPlane(frame.mask, plane), plane, transform, style.lineWidth / 2)) {
    context.strokeStyle = style.colors[classIndex - 1];
    context.stroke(path);
  }
}

/**
 * @param {Uint8Array} intensities
 *
 * @param {Plane} plane
 *
 * @param {number[]} window
 */
function applyWindow(intensities, { width, height }, [low, high]) {
  const lookupTable = Uint32Array.from({ length: 256 }, (_, value) => {
    return 0xff000000 + 0x010101 * Math.round(255 * clampValue((value - low) / (high - low), 0, 1));
  });
  const imageData = new ImageData(width, height);
  const pixels = new Uint32Array(imageData.data.buffer);
  for (let pixel = 0; pixel < pixels.length; pixel++) pixels[pixel] = lookupTable[intensities[pixel]];
  Object.assign(imageBuffer, { width, height });
  getContext(imageBuffer).putImageData(imageData, 0, 0);
  return imageBuffer;
}

/**
 * The pixel edges of each class, moved inwards by `inset` so that both are visible where two structures meet.
 *
 * @param {Uint8Array} classes
 *
 * @param {Plane} plane
 *
 * @param {DOMMatrix} transform
 *
 * @param {number} inset
 */
function traceOutlines(classes, { width, height }, { a: scaleX, d: scaleY, e: originX, f: originY }, inset) {
  /** @type {Map<number, Path2D>} */
  const paths = new Map();
  const insetY = inset * Math.sign(scaleY);
  for (let row = 0, pixel = 0; row < height; row++) {
    for (let column = 0; column < width; column++, pixel++) {
      const classIndex = classes[pixel];
      if (!classIndex) continue;
      const path = paths.get(classIndex) ?? new Path2D();
      paths.set(classIndex, path);
      const left = originX + column * scaleX + inset;
      const right = left + scaleX - 2 * inset;
      const top = originY + row * scaleY + insetY;
      const bottom = top + scaleY - 2 * insetY;
      if (column === 0 || classes[pixel - 1] !== classIndex) addLine(path, left, top, left, bottom);
      if (column === width - 1 || classes[pixel + 1] !== classIndex) addLine(path, right, top, right, bottom);
      if (classes[pixel - width] !== classIndex) addLine(path, left, top, right, top);
      if (classes[pixel + width] !== classIndex) addLine(path, left, bottom, right, bottom);
    }
  }
  return paths;
}

/**
 * @param {Path2D} path
 *
 * @param {number} startX
 *
 * @param {number} startY
 *
 * @param {number} endX
 *
 * @param {number} endY
 */
function addLine(path, startX, startY, endX, endY) {
  path.moveTo(startX, startY);
  path.lineTo(endX, endY);
}
