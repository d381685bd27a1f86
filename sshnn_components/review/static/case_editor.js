// The editing operations on one case, with undo and redo. Each is queued for saving at once.

import { showNotice } from "./dom.js";
import { MaskEdit } from "./mask_edit.js";
import { countPixels } from "./mask_operations.js";
import { SaveQueue } from "./save_queue.js";
import { readPlane } from "./scan_frames.js";

/** @import {HttpSource} from "./http_source.js" */
/** @import {LoadedCase} from "./loaded_case.js" */
/** @import {BeatIndices, FrameReference, PlaneLocation} from "./types.js" */

/**
 * @typedef {Record<string, BeatIndices | null>} BeatsByScan
 * @typedef {object} HistoryEntry
 * @property {MaskEdit[]} edits
 * @property {BeatsByScan} manualBeats
 * @property {BeatsByScan} previousBeats
 * @property {PlaneLocation | null} location
 */

export class CaseEditor {
  /** @type {HistoryEntry[]} */
  undoStack = [];
  /** @type {HistoryEntry[]} */
  redoStack = [];
  /**
   * Planes as they were before a structure was removed, by location and class index.
   *
   * @type {Map<string, Uint8Array>}
   */
  #removed = new Map();
  /**
   * ED and ES frame indices of a beat of which only one is set so far, by scan ID.
   *
   * @type {Map<string, number[]>}
   */
  #incompleteBeats = new Map();
  #case;

  /**
   * @param {HttpSource} source
   *
   * @param {LoadedCase} loadedCase
   */
  constructor(source, loadedCase) {
    this.#case = loadedCase;
    this.queue = new SaveQueue(source, loadedCase);
  }

  /**
   * Record an edit that is already in its frame's mask.
   *
   * @param {MaskEdit} edit
   *
   * @param {PlaneLocation} location
   */
  commitEdit(edit, location) {
    if (!edit.changes.size) return;
    const beats = this.#getBeats(location.scanId);
    if (beats.length && !beats.flat().includes(location.frameIndex)) {
      showNotice("This frame is neither ED nor ES, so the edit changes only the curve.");
    }
    this.#commitChange([edit], {}, location);
  }

  /**
   * Remove a structure from a plane, or restore it if it is absent.
   *
   * @param {PlaneLocation} location
   *
   * @param {number} classIndex 0 for all structures.
   */
  async toggleStructure(location, classIndex) {
    const { scan, frame, plane } = await this.#loadPlane(location);
    /** @param {number} value */
    const isTarget = (value) => (classIndex ? value === classIndex : value > 0);
    const name = this.#case.detail.structures[classIndex - 1]?.name ?? "all structures";
    const key = [location.scanId, location.frameIndex, location.axis, location.sliceIndex, classIndex].join("/");
    const current = readPlane(frame.mask, plane);
    if (current.some(isTarget)) {
      this.#removed.set(key, current);
      showNotice(`Removed ${name} from this slice. The same key restores it.`);
      return this.#replacePlane(location, (classes) => classes.map((value) => (isTarget(value) ? 0 : value)));
    }
    const original = this.#removed.get(key) ?? readPlane(await scan.loadModelMask(location.frameIndex), plane);
    const template = [original, await this.#readAdjacentPlane(location)].find((classes) => classes?.some(isTarget));
    if (!template) return showNotice(`There is no contour of ${name} in this slice or beside it. Draw one.`);
    showNotice(
      template === original ? `Restored ${name}.` : `Copied ${name} from the adjacent slice. Check the outline.`,
    );
    return this.#replacePlane(location, (classes) =>
      classes.map((value, pixel) => (isTarget(template[pixel]) ? template[pixel] : value)),
    );
  }

  /** @param {PlaneLocation} location */
  async copyAdjacentPlane(location) {
    const classes = await this.#readAdjacentPlane(location);
    if (!classes) return showNotice("This scan has only one slice.");
    showNotice("Copied the adjacent slice's mask. Check the outlines.");
    return this.#replacePlane(location, () => classes);
  }

  /** @param {PlaneLocation} location */
  async revertPlane(location) {
    const { scan, plane } = await this.#loadPlane(location);
    const modelMask = await scan.loadModelMask(location.frameIndex);
    await this.#replacePlane(location, () => readPlane(modelMask, plane));
  }

  /** Restore the model's masks and the automatic ED and ES, as one step that can be undone. */
  async revertCase() {
    const requests = this.#case.scans.flatMap((scan) => {
      const saved = this.#case.detail.scans?.[scan.id]?.editedSlices.map(([frameIndex]) => frameIndex) ?? [];
      const unsaved = [...scan.frames].filter(([, frame]) => frame.isEdited).map(([frameIndex]) => frameIndex);
      return [...new Set([...saved, ...unsaved])].map(async (frameIndex) => {
        const edit = new MaskEdit(scan, frameIndex, await scan.loadFrame(frameIndex));
        edit.frame.isEdited = true; // prevents eviction
        return { edit, modelMask: await scan.loadModelMask(frameIndex) };
      });
    });
    const edits = (await Promise.all(requests)).map(({ edit, modelMask }) => {
      for (let sliceIndex = 0; sliceIndex < edit.scan.geometry.shape[0]; sliceIndex++) {
        const plane = edit.scan.getPlane(0, sliceIndex);
        edit.writePlane(plane, readPlane(modelMask, plane));
      }
      return edit;
    });
    const scansWithManualBeats = this.#case.scans.filter((scan) => this.queue.getManualBeats(scan.id));
    this.#commitChange(edits, Object.fromEntries(scansWithManualBeats.map((scan) => [scan.id, null])), null);
    showNotice("Reverted the case to the model's masks. Undo restores your edits.");
  }

  /**
   * Make a frame the ED or ES of the nearest beat.
   *
   * @param {FrameReference} frame
   *
   * @param {"ED" | "ES"} phase
   */
  setPhase({ scanId, frameIndex }, phase) {
    if (this.#case.getScan(scanId).geometry.frameIndices.length < 2) return showNotice("This scan has only one frame.");
    const phaseIndex = phase === "ED" ? 0 : 1;
    const beats = this.queue.getManualBeats(scanId) ?? this.#getBeats(scanId);
    const distances = beats.map((beat) => Math.abs(beat[phaseIndex] - frameIndex));
    const beatIndex = Math.max(0, distances.indexOf(Math.min(...distances)));
    const [ed, es] = (beats[beatIndex] ?? this.#incompleteBeats.get(scanId) ?? [-1, -1]).with(phaseIndex, frameIndex);
    if (ed === es) return showNotice("ED and ES must be different frames.");
    if (ed < 0 || es < 0) {
      this.#incompleteBeats.set(scanId, [ed, es]);
      return showNotice(`Now set ${ed < 0 ? "ED" : "ES"}.`);
    }
    this.#commitChange([], { [scanId]: beats.toSpliced(beatIndex, 1, [ed, es]) }, null);
    showNotice(`${phase} is now frame ${frameIndex + 1}.`);
  }

  /** Returns the location of the undone edit, if it has one. */
  undoChange() {
    return this.#moveHistoryEntry(this.undoStack, this.redoStack);
  }

  redoChange() {
    return this.#moveHistoryEntry(this.redoStack, this.undoStack);
  }

  /**
   * @param {HistoryEntry[]} sourceStack
   *
   * @param {HistoryEntry[]} targetStack
   */
  #moveHistoryEntry(sourceStack, targetStack) {
    const entry = sourceStack.pop();
    if (!entry) return null;
    const edits = entry.edits.filter((edit) => this.#case.scans.includes(edit.scan)).map((edit) => edit.applyInverse());
    const isUnchanged = (/** @type {string} */ scanId) =>
      String(this.queue.getManualBeats(scanId)) === String(entry.manualBeats[scanId]);
    const beats = Object.entries(entry.previousBeats).filter(([scanId]) => isUnchanged(scanId)); // by other writers
    this.#saveChange(targetStack, edits, Object.fromEntries(beats), entry.location);
    return entry.location;
  }

  /**
   * @param {MaskEdit[]} edits
   *
   * @param {BeatsByScan} manualBeats
   *
   * @param {PlaneLocation | null} location
   */
  #commitChange(edits, manualBeats, location) {
    this.redoStack = [];
    this.#saveChange(this.undoStack, edits, manualBeats, location);
  }

  /**
   * @param {HistoryEntry[]} stack
   *
   * @param {MaskEdit[]} edits
   *
   * @param {BeatsByScan} manualBeats
   *
   * @param {PlaneLocation | null} location
   */
  #saveChange(stack, edits, manualBeats, location) {
    const previousBeats = Object.fromEntries(Object.keys(manualBeats).map((id) => [id, this.queue.getManualBeats(id)]));
    stack.push({ edits, manualBeats, previousBeats, location });
    this.queue.addChange({ edits, manualBeats });
  }

  /**
   * The measured beats whose ED and ES are both in one scan.
   *
   * @param {string} scanId
   *
   * @returns {BeatIndices}
   */
  #getBeats(scanId) {
    return this.#case.detail.acquisitions
      .flatMap((acquisition) => acquisition.beats)
      .filter(({ frames }) => frames.length === 2 && frames.every((frame) => frame.scanId === scanId))
      .map(({ frames }) => [frames[0].frameIndex, frames[1].frameIndex]);
  }

  /** @param {PlaneLocation} location */
  async #loadPlane({ scanId, frameIndex, axis, sliceIndex }) {
    const scan = this.#case.getScan(scanId);
    return { scan, frame: await scan.loadFrame(frameIndex), plane: scan.getPlane(axis, sliceIndex) };
  }

  /**
   * The classes of the adjacent plane that has more foreground.
   *
   * @param {PlaneLocation} location
   */
  async #readAdjacentPlane(location) {
    const { scan, frame } = await this.#loadPlane(location);
    return [location.sliceIndex - 1, location.sliceIndex + 1]
      .filter((index) => index >= 0 && index < scan.geometry.shape[location.axis])
      .map((index) => readPlane(frame.mask, scan.getPlane(location.axis, index)))
      .sort((first, second) => countPixels(first, 0) - countPixels(second, 0))
      .at(0);
  }

  /**
   * @param {PlaneLocation} location
   *
   * @param {(classes: Uint8Array) => Uint8Array} transform
   */
  async #replacePlane(location, transform) {
    const { scan, frame, plane } = await this.#loadPlane(location);
    const edit = new MaskEdit(scan, location.frameIndex, frame);
    edit.writePlane(plane, transform(readPlane(frame.mask, plane)));
    this.commitEdit(edit, location);
  }
}
