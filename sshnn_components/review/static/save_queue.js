// Saves one case's changes in order, retries while the server is unreachable, and merges with other writers.

import { showNotice, waitFor } from "./dom.js";
import { HttpError } from "./http_source.js";
import { encodeRuns } from "./mask_operations.js";

/** @import {HttpSource} from "./http_source.js" */
/** @import {LoadedCase} from "./loaded_case.js" */
/** @import {MaskEdit} from "./mask_edit.js" */
/** @import {BeatIndices, CaseDetail, Verdict} from "./types.js" */

/**
 * @typedef {object} PendingChange
 * @property {MaskEdit[]} edits
 * @property {Record<string, BeatIndices | null>} manualBeats
 * @property {Verdict} [verdict]
 * @property {string} [note]
 */

const RETRY_INTERVAL_MS = 1000;
const CONFLICT_STATUS = 409;
/** Statuses with which the server refuses a request for good. */
const REFUSAL_STATUSES = [400, 410, 413, 422];

export class SaveQueue {
  /**
   * The changes that the server has not confirmed.
   *
   * @type {PendingChange}
   */
  pending = { edits: [], manualBeats: {} };
  /**
   * A brush stroke in progress, which a merge must preserve.
   *
   * @type {MaskEdit | null}
   */
  activeEdit = null;
  /** Why the last attempt failed, or "". */
  errorMessage = "";
  #isRunning = false;
  #isStale = false;
  #source;
  #case;

  /**
   * @param {HttpSource} source
   *
   * @param {LoadedCase} loadedCase
   */
  constructor(source, loadedCase) {
    this.#source = source;
    this.#case = loadedCase;
  }

  get hasUnsavedChanges() {
    const { edits, manualBeats, verdict, note } = this.pending;
    return edits.length + Object.keys(manualBeats).length > 0 || verdict !== undefined || note !== undefined;
  }

  get verdict() {
    return this.pending.verdict === undefined ? this.#case.detail.verdict : this.pending.verdict;
  }

  get note() {
    return this.pending.note ?? this.#case.detail.note;
  }

  /** @param {string} scanId */
  getManualBeats(scanId) {
    const { manualBeats } = this.pending;
    return scanId in manualBeats ? manualBeats[scanId] : (this.#case.detail.scans?.[scanId]?.manualBeats ?? null);
  }

  /** @param {Partial<PendingChange>} change */
  addChange({ edits = [], manualBeats = {}, ...fields }) {
    this.pending = {
      ...this.pending,
      ...fields,
      edits: [...this.pending.edits, ...edits],
      manualBeats: { ...this.pending.manualBeats, ...manualBeats },
    };
    this.#case.notifyChange();
    this.#processQueue();
  }

  /** Fetch what other writers have changed. */
  requestRefresh() {
    this.#isStale = true;
    this.#processQueue();
  }

  async #processQueue() {
    if (this.#isRunning) return;
    this.#isRunning = true;
    while (this.#isStale || this.hasUnsavedChanges) {
      const isRefresh = this.#isStale;
      this.#isStale = false;
      try {
        await (isRefresh ? this.#mergeStoredCase() : this.#sendPending());
        this.errorMessage = "";
      } catch (error) {
        await this.#handleError(/** @type {Error} */ (error), isRefresh);
      }
      this.#case.notifyChange();
    }
    this.#isRunning = false;
  }

  /**
   * @param {Error} error
   *
   * @param {boolean} isRefresh
   */
  async #handleError(error, isRefresh) {
    const status = error instanceof HttpError ? error.status : 0;
    if (status === CONFLICT_STATUS && !isRefresh) {
      this.#isStale = true;
    } else if (REFUSAL_STATUSES.includes(status)) {
      showNotice(
        `${this.#case.detail.name}: ${this.hasUnsavedChanges ? "the change was not saved: " : ""}${error.message}`,
        true,
      );
      for (const edit of this.pending.edits.toReversed()) edit.applyInverse();
      this.pending = { edits: [], manualBeats: {} };
    } else {
      this.errorMessage = error.message;
      this.#isStale ||= isRefresh;
      this.#case.notifyChange();
      await waitFor(RETRY_INTERVAL_MS);
    }
  }

  async #sendPending() {
    const sent = this.pending;
    const { edits, ...fields } = sent;
    const slices = new Map();
    for (const edit of edits) {
      const { scan, frameIndex, frame } = edit;
      for (const sliceIndex of edit.getSliceIndices()) {
        const runs = encodeRuns(frame.mask.subarray(sliceIndex * scan.sliceSize, (sliceIndex + 1) * scan.sliceSize));
        slices.set(`${scan.id}/${frameIndex}/${sliceIndex}`, { scanId: scan.id, frameIndex, sliceIndex, runs });
      }
    }
    const { id, revision = "" } = this.#case.detail;
    const detail = await this.#source.changeCase(id, { ...fields, revision, slices: [...slices.values()] });
    await this.#case.loadScans(detail);
    this.#case.detail = detail;
    const { manualBeats, verdict, note } = this.pending;
    this.pending = {
      edits: this.pending.edits.slice(edits.length),
      manualBeats: Object.fromEntries(
        Object.entries(manualBeats).filter(([key, beats]) => beats !== sent.manualBeats[key]),
      ),
      verdict: verdict === sent.verdict ? undefined : verdict,
      note: note === sent.note ? undefined : note,
    };
  }

  /** Adopt the stored case, and reapply the pending changes that do not conflict with it. */
  async #mergeStoredCase() {
    const stored = await this.#source.getCase(this.#case.detail.id);
    if (stored.revision === this.#case.detail.revision) return;
    await this.#case.loadScans(stored);
    const storedMasks = await Promise.all(this.#case.scans.map((scan) => scan.fetchStoredMasks()));
    this.pending.edits = this.pending.edits.filter((edit) => this.#case.scans.includes(edit.scan));
    const edits = [...this.pending.edits, ...(this.activeEdit ? [this.activeEdit] : [])];
    let hasMaskChanged = false;
    for (const { frame, mask } of storedMasks.flat()) {
      for (const edit of edits) if (edit.frame === frame) edit.mergeInto(mask);
      hasMaskChanged ||= mask.some((classIndex, index) => classIndex !== frame.mask[index]);
      frame.mask.set(mask);
    }
    if (hasMaskChanged) showNotice(`The mask of ${stored.name} was updated by another tab or run.`);
    this.#mergeFields(this.#case.detail, stored, hasMaskChanged);
    this.#case.detail = stored;
  }

  /**
   * @param {CaseDetail} base
   *
   * @param {CaseDetail} stored
   *
   * @param {boolean} hasMaskChanged
   */
  #mergeFields(base, stored, hasMaskChanged) {
    const { pending } = this;
    /** @param {string} field */
    const reportConflict = (field) =>
      showNotice(
        `${stored.name} was changed by another tab or run, so your ${field} was not saved. Check it and repeat.`,
        true,
      );
    const haveBeatsChanged = (/** @type {string} */ scanId) =>
      String(base.scans?.[scanId]?.manualBeats) !== String(stored.scans?.[scanId]?.manualBeats);
    const hasCaseChanged = hasMaskChanged || Object.keys(stored.scans ?? {}).some(haveBeatsChanged);
    if (pending.verdict !== undefined && (hasCaseChanged || stored.verdict !== base.verdict)) {
      if (pending.verdict !== stored.verdict) reportConflict("verdict");
      pending.verdict = undefined;
    }
    if (pending.note !== undefined && stored.note !== base.note && !pending.note.includes(stored.note)) {
      pending.note = `${stored.note}; ${pending.note}`;
    }
    for (const [scanId, beats] of Object.entries(pending.manualBeats)) {
      if (!haveBeatsChanged(scanId)) continue;
      if (String(stored.scans?.[scanId]?.manualBeats) !== String(beats)) reportConflict("choice of ED and ES");
      delete pending.manualBeats[scanId];
    }
  }
}
