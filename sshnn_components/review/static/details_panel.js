// The panel beside the image: measurements, flags, charts, and the series that were used.

import { createBullsEyes, createCurveChart } from "./charts.js";
import { createElement, getElement, setChildren } from "./dom.js";

/** @import {LoadedCase} from "./loaded_case.js" */
/** @import {Navigation} from "./navigation.js" */
/** @import {CaseDetail, Curve, EfUncertainty, Flag, SliceLocation} from "./types.js" */

/**
 * A notice with a location is a button that displays its clip, frame and slice.
 *
 * @param {(string | HTMLElement)[]} content
 *
 * @param {SliceLocation | null} location
 *
 * @param {Navigation | null} navigation
 */
function createNotice(content, location, navigation) {
  const scan = location && navigation?.loadedCase.getScan(location.scanId);
  const element = createElement(scan ? "button" : "p", {}, ...content);
  if (!scan || !navigation) return element;
  const { sliceMap } = scan.geometry;
  const sliceIndex = location.sliceIndex === null ? null : (sliceMap?.[location.sliceIndex] ?? location.sliceIndex);
  element.append(
    createElement(
      "small",
      { className: "location" },
      `Show ${navigation.describeLocation({ ...location, sliceIndex })}`,
    ),
  );
  element.onclick = () => navigation.moveTo({ ...location, axis: 0, sliceIndex: sliceIndex ?? undefined });
  return element;
}

/**
 * @param {Flag} flag
 *
 * @param {Navigation | null} navigation
 */
function createFlag({ code, message, parameterText, isWarning, location }, navigation) {
  const content = parameterText ? [message, createElement("small", {}, parameterText)] : [message];
  const element = createNotice(content, location, navigation);
  element.className = isWarning ? "flag warning" : "flag";
  element.dataset.code = code;
  return element;
}

/**
 * @param {EfUncertainty} uncertainty
 *
 * @param {Navigation | null} navigation
 */
function createEfUncertainty({ ventricle, points, location }, navigation) {
  const element = createNotice([`${ventricle} EF ± ${points.toFixed(1)} points`], location, navigation);
  element.className = "ef-uncertainty";
  return element;
}

/**
 * @param {LoadedCase} loadedCase
 *
 * @param {boolean} isPrimary
 */
function createMeasurementList({ detail, initialMeasurements }, isPrimary) {
  const rows = detail.measurements
    .filter((measurement) => measurement.isPrimary === isPrimary)
    .map(({ label, text }) => {
      const initialText = initialMeasurements.find((measurement) => measurement.label === label)?.text ?? text;
      const previous = isPrimary && initialText !== text && createElement("small", {}, `was ${initialText}`);
      return createElement("div", {}, createElement("dt", {}, label), previous, createElement("dd", {}, text));
    });
  return rows.length > 0 && createElement("dl", { className: isPrimary ? "primary" : "" }, ...rows);
}

/**
 * @param {string} title
 *
 * @param {string[]} lines
 */
function createSeriesList(title, lines) {
  const items = lines.map((line) => createElement("li", {}, line));
  return (
    items.length > 0 && createElement("section", {}, createElement("h2", {}, title), createElement("ul", {}, ...items))
  );
}

export class DetailsPanel {
  /** @type {CaseDetail | undefined} */
  #detail;
  /** @type {Navigation | null} */
  #navigation = null;
  /** @type {Curve | null} */
  #curve = null;
  /** @type {ReturnType<typeof createCurveChart> | null} */
  #chart = null;

  /**
   * @param {LoadedCase} loadedCase
   *
   * @param {Navigation | null} navigation
   */
  showCase(loadedCase, navigation) {
    const { detail } = loadedCase;
    if (detail === this.#detail && navigation === this.#navigation) return;
    [this.#detail, this.#navigation, this.#curve] = [detail, navigation, null];
    setChildren(
      getElement("summary"),
      createMeasurementList(loadedCase, true),
      ...detail.efUncertainties.map((uncertainty) => createEfUncertainty(uncertainty, navigation)),
      ...detail.flags.map((flag) => createFlag(flag, navigation)),
    );
    setChildren(getElement("curve"));
    setChildren(
      getElement("details"),
      ...createBullsEyes(detail.segments),
      createMeasurementList(loadedCase, false),
      createSeriesList("Used", detail.usedSeries),
      createSeriesList("Skipped", detail.skippedSeries),
    );
    this.updateCurve();
  }

  /** Display the active acquisition's curve, with the cursor at the active frame. */
  updateCurve() {
    const navigation = this.#navigation;
    if (!navigation) return;
    const { curve } = navigation.acquisition;
    if (curve !== this.#curve) {
      this.#curve = curve;
      this.#chart = curve?.lines.length
        ? createCurveChart(curve, (frameIndex) => navigation.moveTo({ scanId: curve.scanId, frameIndex }))
        : null;
      setChildren(getElement("curve"), this.#chart?.element);
    }
    if (curve) this.#chart?.moveCursor(navigation.frame.scanId === curve.scanId ? navigation.frame.frameIndex : null);
  }
}
