// The buttons that start, cancel and undo fine-tuning.

import { createElement, getElement, getInput, setChildren, showNotice, waitFor } from "./dom.js";

/** @import {EditingControls} from "./editing_controls.js" */
/** @import {HttpSource} from "./http_source.js" */
/** @import {WorklistEntry} from "./types.js" */

const SAVE_TIMEOUT_MS = 10_000;

/**
 * Whether fine-tuning would leave out a correction only because it has no verdict yet.
 *
 * @param {WorklistEntry} entry
 */
export function isAwaitingVerdict(entry) {
  return entry.isCorrected && !entry.verdict;
}

/**
 * @param {HttpSource} source
 *
 * @param {EditingControls} editing
 *
 * @param {() => Promise<void>} refreshStatus
 */
export function bindFineTuningControls(source, editing, refreshStatus) {
  /** @param {"start" | "cancel" | "undo"} action */
  const runAction = async (action) => {
    if (action !== "cancel") await waitUntilSaved(editing);
    if (action === "start" && !(await resolveCorrections(source))) return;
    getElement("fine-tuning").toggleAttribute("open", true);
    getElement("side-panel").scrollTo(0, 0);
    await source.controlFineTuning(action);
    await refreshStatus();
  };
  getElement("fine-tune").onclick = () => runAction("start");
  getElement("cancel-fine-tuning").onclick = () => runAction("cancel");
  getElement("undo-fine-tuning").onclick = () => runAction("undo");
}

/** @param {EditingControls} editing */
async function waitUntilSaved(editing) {
  const deadline = performance.now() + SAVE_TIMEOUT_MS;
  while (editing.hasUnsavedChanges) {
    if (performance.now() > deadline) throw new Error("Some changes are not saved yet. Try again when they are.");
    await waitFor(50);
  }
}

/**
 * Ask whether to accept the corrected cases that have no verdict. Return whether to fine-tune.
 *
 * @param {HttpSource} source
 */
async function resolveCorrections(source) {
  const entries = await source.getWorklist();
  const corrected = entries.filter(isAwaitingVerdict);
  if (!corrected.length) return true;
  const dialog = /** @type {HTMLDialogElement} */ (getElement("unaccepted"));
  setChildren(getElement("unaccepted-cases"), ...corrected.map(({ name }) => createElement("li", {}, name)));
  getInput("omit-corrected").disabled = !entries.some(({ verdict }) => verdict === "accepted");
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  getElement("fine-tune").blur();
  if (dialog.returnValue !== "accept") return dialog.returnValue === "omit";
  for (const { id, revision = "" } of corrected) {
    await source.changeCase(id, { revision, slices: [], manualBeats: {}, verdict: "accepted" });
  }
  showNotice(`Accepted ${corrected.length} corrected ${corrected.length > 1 ? "cases" : "case"}.`);
  return true;
}
