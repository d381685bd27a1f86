// Pure functions on one plane's class indices, in row-major order. Points are in pixel units: pixel 0 spans 0 to 1.

/**
 * @typedef {{x: number, y: number}} Point
 * @typedef {{height: number, width: number, spacing: number[]}} Grid
 */

/**
 * @param {Uint8Array} classes
 *
 * @param {number} classIndex
 */
export function countPixels(classes, classIndex) {
  let count = 0;
  for (let pixel = 0; pixel < classes.length; pixel++) if (classes[pixel] === classIndex) count++;
  return count;
}

/**
 * Alternating class indices and run lengths.
 *
 * @param {Uint8Array} classes
 */
export function encodeRuns(classes) {
  const runs = [];
  for (let start = 0, stop = 1; stop <= classes.length; stop++) {
    if (classes[stop] === classes[start]) continue;
    runs.push(classes[start], stop - start);
    start = stop;
  }
  return runs;
}

/**
 * Set the pixels within `radiusMm` of the line segment to `classIndex`, and always the pixel under `end`.
 *
 * @param {Uint8Array} classes
 *
 * @param {Grid} grid
 *
 * @param {Point} start
 *
 * @param {Point} end
 *
 * @param {number} radiusMm
 *
 * @param {number} classIndex
 */
export function paintSegment(classes, { height, width, spacing }, start, end, radiusMm, classIndex) {
  const [rowMm, columnMm] = spacing;
  const [deltaX, deltaY] = [(end.x - start.x) * columnMm, (end.y - start.y) * rowMm];
  const top = Math.max(0, Math.floor(Math.min(start.y, end.y) - radiusMm / rowMm));
  const bottom = Math.min(height - 1, Math.max(start.y, end.y) + radiusMm / rowMm);
  const left = Math.max(0, Math.floor(Math.min(start.x, end.x) - radiusMm / columnMm));
  const right = Math.min(width - 1, Math.max(start.x, end.x) + radiusMm / columnMm);
  for (let row = top; row <= bottom; row++) {
    for (let column = left; column <= right; column++) {
      const [x, y] = [(column + 0.5 - start.x) * columnMm, (row + 0.5 - start.y) * rowMm];
      const fraction = Math.max(0, Math.min(1, (x * deltaX + y * deltaY) / (deltaX ** 2 + deltaY ** 2 || 1)));
      const isUnderEnd = row === Math.floor(end.y) && column === Math.floor(end.x);
      if (isUnderEnd || Math.hypot(x - fraction * deltaX, y - fraction * deltaY) <= radiusMm) {
        classes[row * width + column] = classIndex;
      }
    }
  }
}

/**
 * The pixels whose centres are inside the polygon, by the nonzero winding rule.
 *
 * @param {Grid} grid
 *
 * @param {Point[]} points
 */
function rasterizePolygon({ height, width }, points) {
  const pixels = [];
  for (let row = 0; row < height; row++) {
    const y = row + 0.5;
    const crossings = points.flatMap((start, index) => {
      const end = points[(index + 1) % points.length];
      if (start.y <= y === end.y <= y) return [];
      return { x: start.x + ((y - start.y) / (end.y - start.y)) * (end.x - start.x), sign: Math.sign(end.y - start.y) };
    });
    crossings.sort((first, second) => first.x - second.x);
    for (let index = 0, winding = 0; index < crossings.length - 1; index++) {
      winding += crossings[index].sign;
      const stop = winding ? Math.min(width, Math.round(crossings[index + 1].x)) : 0;
      for (let column = Math.max(0, Math.round(crossings[index].x)); column < stop; column++)
        pixels.push(row * width + column);
    }
  }
  return pixels;
}

/**
 * The 4-connected neighbours of `pixel`.
 *
 * @param {Grid} grid
 *
 * @param {number} pixel
 */
function getNeighbors({ height, width }, pixel) {
  const column = pixel % width;
  const candidates = [pixel - width, pixel + width, column > 0 ? pixel - 1 : -1, column < width - 1 ? pixel + 1 : -1];
  return candidates.filter((neighbor) => neighbor >= 0 && neighbor < height * width);
}

/**
 * Make the polygon the new outline of the components of `classIndex` that it overlaps.
 *
 * The myocardium's outline is the epicardium, so it keeps the LV inside it. Pixels that the LV vacates take the nearest
 * other class, so that no gap opens between the cavity and its wall.
 *
 * @param {Uint8Array} classes
 *
 * @param {Grid} grid
 *
 * @param {Point[]} points
 *
 * @param {number} classIndex
 *
 * @param {{lv: number, myocardium: number}} roles The class indices, or 0 for a structure that the model lacks.
 */
export function replaceOutline(classes, grid, points, classIndex, roles) {
  const inside = new Set(rasterizePolygon(grid, points));
  const component = new Set([...inside].filter((pixel) => classes[pixel] === classIndex));
  for (const pixel of component) {
    for (const neighbor of getNeighbors(grid, pixel)) if (classes[neighbor] === classIndex) component.add(neighbor);
  }
  const vacated = new Set([...component].filter((pixel) => !inside.has(pixel)));
  for (const pixel of vacated) classes[pixel] = 0;
  if (classIndex === roles.lv) {
    const border = [...vacated].flatMap((pixel) => getNeighbors(grid, pixel));
    const queue = border.filter((pixel) => !component.has(pixel) && !inside.has(pixel));
    for (const pixel of queue) {
      for (const neighbor of getNeighbors(grid, pixel)) {
        if (!vacated.delete(neighbor)) continue;
        classes[neighbor] = classes[pixel] === roles.myocardium ? roles.myocardium : 0;
        queue.push(neighbor);
      }
    }
  }
  const keptClass = classIndex === roles.myocardium && roles.lv ? roles.lv : -1;
  for (const pixel of inside) if (classes[pixel] !== keptClass) classes[pixel] = classIndex;
}
