// A case with its scans. It dispatches "change" when its detail or a mask changes.

import { ScanFrames } from "./scan_frames.js";

/** @import {CaseDetail, DataSource} from "./types.js" */

export class LoadedCase extends EventTarget {
  /** @type {Map<string, ScanFrames>} */
  #scans = new Map();
  #source;

  /**
   * @param {DataSource} source
   *
   * @param {CaseDetail} detail
   */
  constructor(source, detail) {
    super();
    this.#source = source;
    this.detail = detail;
    /** For showing how edits changed the measurements. */
    this.initialMeasurements = detail.measurements;
  }

  /**
   * Load a case with only the frames that are displayed first.
   *
   * @param {DataSource} source
   *
   * @param {string} caseId
   */
  static async load(source, caseId) {
    const loadedCase = new LoadedCase(source, await source.getCase(caseId));
    await loadedCase.loadScans(loadedCase.detail);
    return loadedCase;
  }

  get scans() {
    return [...this.#scans.values()];
  }

  /** @param {string} scanId */
  getScan(scanId) {
    return /** @type {ScanFrames} */ (this.#scans.get(scanId));
  }

  /**
   * The class index of the structure with `role`, or 0.
   *
   * @param {string} role
   */
  getClassIndex(role) {
    return this.detail.structures.findIndex((structure) => structure.role === role) + 1;
  }

  /**
   * Load the scans of `detail` that are new or replaced, and its first beat's frames.
   *
   * @param {CaseDetail} detail
   */
  async loadScans(detail) {
    const requests = detail.acquisitions
      .flatMap((acquisition) => acquisition.scanIds)
      .map(async (scanId) => {
        const imageRevision = detail.scans?.[scanId]?.imageRevision;
        if (this.#scans.has(scanId) && this.getScan(scanId).imageRevision === imageRevision) return;
        this.#scans.set(
          scanId,
          new ScanFrames(this.#source, scanId, await this.#source.getGeometry(scanId), imageRevision),
        );
      });
    await Promise.all(requests);
    const keyFrames = detail.acquisitions[0]?.beats[0].frames ?? [];
    await Promise.all(
      keyFrames.map(({ scanId, frameIndex }) => {
        const scan = this.getScan(scanId);
        return scan.loadFrame(scan.findNearestFrame(frameIndex));
      }),
    );
  }

  notifyChange() {
    this.dispatchEvent(new Event("change"));
  }
}
