// The volume curve and the bull's-eye plots.

import { clampValue, createElement } from "./dom.js";

/** @import {Curve, Segment} from "./types.js" */

/**
 * @param {string} tag
 *
 * @param {Record<string, string | number>} attributes
 *
 * @param {(Node | string)[]} children
 */
function createShape(tag, attributes, ...children) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, String(value));
  shape.append(...children);
  return shape;
}

/**
 * @param {number} x
 *
 * @param {number} y
 *
 * @param {string | number} text
 */
function createLabel(x, y, text, anchor = "middle") {
  return createShape("text", { x, y, "text-anchor": anchor }, String(text));
}

/**
 * At most `count` + 1 round values from 0 to `maximum`.
 *
 * @param {number} maximum
 *
 * @param {number} count
 */
function computeTicks(maximum, count) {
  const power = 10 ** Math.floor(Math.log10(maximum / count));
  const step = power * ([1, 2, 5].find((factor) => maximum / (factor * power) <= count) ?? 10);
  return Array.from({ length: Math.floor(maximum / step) + 1 }, (_, index) => Number((index * step).toPrecision(6)));
}

/**
 * @param {Curve} curve
 *
 * @param {(frameIndex: number) => void} selectFrame Called on a click or drag.
 *
 * @returns {{element: SVGElement, moveCursor: (frameIndex: number | null) => void}}
 */
export function createCurveChart(curve, selectFrame) {
  const [width, left, right, top, bottom] = [280, 32, 270, 20, 122];
  const lastIndex = curve.lines[0].values.length - 1;
  const maximum =
    1.08 * curve.lines.flatMap((line) => line.values).reduce((first, second) => Math.max(first, second), 1);
  const toX = (/** @type {number} */ frameIndex) => left + ((right - left) * frameIndex) / lastIndex;
  const toY = (/** @type {number} */ value) => bottom - ((bottom - top) * value) / maximum;
  const element = createShape("svg", {
    viewBox: `0 0 ${width} 152`,
    class: "curve",
    role: "img",
    "aria-label": "Volume over time",
  });
  for (const [ed, es] of curve.beats) {
    for (const [start, end] of ed < es
      ? [[ed, es]]
      : [
          [0, es],
          [ed, lastIndex],
        ]) {
      element.append(
        createShape("rect", {
          x: toX(start),
          width: toX(end) - toX(start),
          y: top,
          height: bottom - top,
          class: "systole",
        }),
      );
    }
    if (curve.beats.length < 3)
      element.append(
        createLabel(Math.min(toX(ed) + 10, right), bottom - 4, "ED"),
        createLabel(toX(es) - 10, bottom - 4, "ES"),
      );
  }
  for (const value of computeTicks(maximum, 5)) {
    element.append(
      createShape("path", { d: `M${left},${toY(value)}H${right}`, class: "grid" }),
      createLabel(left - 4, toY(value) + 4, value, "end"),
    );
  }
  const { frameMs } = curve;
  const ticks = frameMs
    ? computeTicks(lastIndex * frameMs, 5).map((milliseconds) => [milliseconds / frameMs, milliseconds])
    : computeTicks(lastIndex + 1, 6)
        .filter(Number.isInteger)
        .map((number) => [Math.max(number - 1, 0), number || 1]);
  for (const [frameIndex, text] of ticks) element.append(createLabel(toX(frameIndex), bottom + 13, text));
  for (const { values, color } of curve.lines) {
    const points = values.map((value, frameIndex) => `${toX(frameIndex)},${toY(value)}`).join(" ");
    element.append(createShape("polyline", { points, fill: "none", stroke: color, "stroke-width": 2 }));
  }
  const [cursor, readout] = [createShape("path", { class: "cursor" }), createLabel(right, 12, "", "end")];
  const yTitle = createLabel(0, 12, curve.unit === "ml" ? "Volume (ml)" : "Volume (% of largest)", "start");
  element.append(yTitle, createLabel((left + right) / 2, 149, frameMs ? "Time (ms)" : "Frame"), cursor, readout);
  element.onpointerdown = element.onpointermove = (event) => {
    const bounds = element.getBoundingClientRect();
    const x = ((event.clientX - bounds.left) * width) / bounds.width;
    if (event.buttons) selectFrame(clampValue(Math.round(((x - left) / (right - left)) * lastIndex), 0, lastIndex));
  };
  /** @param {number | null} frameIndex */
  const moveCursor = (frameIndex) => {
    cursor.setAttribute("d", frameIndex === null ? "" : `M${toX(frameIndex)},${top}V${bottom}`);
    const lines =
      frameIndex === null
        ? []
        : curve.lines.map(({ name, values }) => `${name} ${values[frameIndex].toFixed(0)} ${curve.unit}`);
    readout.textContent = lines.join(", ");
  };
  return { element, moveCursor };
}

/**
 * In the AHA's orientation: from the apex, with the anterior wall at the top and the septum on the left.
 *
 * @param {Segment[]} segments
 *
 * @param {"ed_thickness_mm" | "thickening_percent"} column
 *
 * @param {string} caption
 *
 * @param {number[]} range The values at the ends of the colour scale.
 *
 * @param {number} decimalCount
 */
function createBullsEye(segments, column, caption, [low, high], decimalCount) {
  /**
   * @param {number} radius
   *
   * @param {number} degrees
   */
  const toPoint = (radius, degrees) => [
    radius * Math.cos((degrees * Math.PI) / 180),
    -radius * Math.sin((degrees * Math.PI) / 180),
  ];
  const chart = createShape("svg", { viewBox: "-116 -116 226 232", role: "img", "aria-label": caption });
  for (const [index, segment] of segments.entries()) {
    const ring = Math.floor(index / 6);
    const [span, outer, inner] = [ring < 2 ? 60 : 90, 100 - 28 * ring, 72 - 28 * ring];
    const [start, end] = [-0.5, 0.5].map((side) => 90 + ((index % 6) + side) * span);
    const value = segment[column];
    const outerArc = `M${toPoint(outer, start)}A${outer},${outer} 0 0 0 ${toPoint(outer, end)}`;
    const innerArc = `L${toPoint(inner, end)}A${inner},${inner} 0 0 1 ${toPoint(inner, start)}Z`;
    const fill = value === null ? "none" : `hsl(265 60% ${16 + 44 * clampValue((value - low) / (high - low), 0, 1)}%)`;
    const [x, y] = toPoint((inner + outer) / 2, (start + end) / 2);
    chart.append(
      createShape(
        "path",
        { d: outerArc + innerArc, fill, class: "grid" },
        createShape("title", {}, `${segment.segment}: ${segment.name}`),
      ),
      createLabel(x, y + 4, value?.toFixed(decimalCount) ?? ""),
    );
  }
  const septalLabel = createLabel(0, 0, "septal");
  septalLabel.setAttribute("transform", "translate(-104) rotate(-90)");
  chart.append(createLabel(0, -104, "anterior"), createLabel(0, 113, "inferior"), septalLabel);
  return createElement("figure", { className: "bulls-eye" }, createElement("figcaption", {}, caption), chart);
}

/** @param {Segment[]} segments */
export function createBullsEyes(segments) {
  return [
    segments.length > 0 && createBullsEye(segments, "ed_thickness_mm", "Wall thickness at ED (mm)", [4, 18], 1),
    segments.some((segment) => segment.thickening_percent !== null) &&
      createBullsEye(segments, "thickening_percent", "Wall thickening (%)", [0, 120], 0),
  ];
}
