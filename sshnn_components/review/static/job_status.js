// Displays the server's background jobs: segmentation and fine-tuning.

import { createElement, getElement, getInput, setChildren } from "./dom.js";
import { isAwaitingVerdict } from "./fine_tuning_controls.js";

/** @import {FineTuningStatus, ServerStatus, WorklistEntry} from "./types.js" */

/** @type {Partial<Record<FineTuningStatus["state"], string>>} */
const RUNNING_LABELS = { training: "Training", segmenting: "Segmenting again", scoring: "Scoring" };

let displayedJson = "";

/**
 * @param {ServerStatus} status
 *
 * @param {WorklistEntry[]} entries
 */
export function showJobStatus({ segmentation, fineTuning }, entries) {
  const acceptedCount = entries.filter(({ verdict }) => verdict === "accepted").length;
  const hasCorrections = entries.some(isAwaitingVerdict);
  const json = JSON.stringify([segmentation, fineTuning, acceptedCount, hasCorrections]);
  if (json === displayedJson) return;
  displayedJson = json;
  showSegmentation(segmentation);
  showFineTuning(fineTuning, acceptedCount, hasCorrections);
}

/** @param {ServerStatus["segmentation"]} segmentation */
function showSegmentation({ doneCount, totalCount, errors }) {
  getElement("segmentation").hidden = doneCount >= totalCount;
  getElement("segmentation-count").textContent = doneCount
    ? `Segmenting: ${doneCount} of ${totalCount} scans`
    : "Segmenting…";
  Object.assign(getElement("segmentation-progress"), { value: doneCount, max: totalCount || 1 });
  getElement("segmentation-errors").hidden = !errors.length;
  getElement("error-count").textContent = `${errors.length} ${errors.length > 1 ? "errors" : "error"}`;
  setChildren(getElement("error-list"), ...errors.map((error) => createElement("li", {}, error)));
}

/**
 * @param {FineTuningStatus} fineTuning
 *
 * @param {number} acceptedCount
 *
 * @param {boolean} hasCorrections Whether a corrected case has no verdict.
 */
function showFineTuning({ state, progress, message, comparison, canUndo, canCancel }, acceptedCount, hasCorrections) {
  const hasLabels = acceptedCount > 0 || hasCorrections;
  const runningLabel = RUNNING_LABELS[state];
  const button = getInput("fine-tune");
  button.disabled = Boolean(runningLabel) || !hasLabels;
  button.textContent = runningLabel
    ? `${runningLabel}…`
    : acceptedCount
      ? `Fine-tune on ${acceptedCount} accepted`
      : "Fine-tune";
  button.title = hasLabels
    ? "Train on the accepted cases, and segment the unreviewed ones again"
    : "Correct and accept a few cases first";
  const panel = getElement("fine-tuning");
  panel.hidden = state === "idle" && !message && !canUndo;
  panel.dataset.state = state;
  getElement("fine-tuning-title").textContent =
    `Fine-tuning${state === "idle" ? "" : `: ${runningLabel?.toLowerCase() ?? state}`}`;
  getElement("fine-tuning-message").textContent = message;
  const progressBar = getElement("fine-tuning-progress");
  progressBar.hidden = !runningLabel;
  getElement("cancel-fine-tuning").hidden = !canCancel;
  if (progress === null) progressBar.removeAttribute("value");
  else progressBar.setAttribute("value", String(progress));
  getElement("undo-fine-tuning").hidden = !canUndo;
  /**
   * @param {"th" | "td"} tag
   *
   * @param {string[]} cells
   */
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  const rows = comparison.map(({ label, before, after }) => createRow("td", [label, before, after]));
  setChildren(getElement("comparison"), rows.length > 0 && createRow("th", ["", "Before", "After"]), ...rows);
}
