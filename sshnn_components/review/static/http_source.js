// The client of the review server. URLs are relative to the page, whose path contains the token.

/** @import {CaseChange, CaseDetail, Layer, ScanGeometry, ServerStatus, WorklistEntry} from "./types.js" */

const TIMEOUT_MS = 60_000;

export class HttpError extends Error {
  /**
   * @param {number} status 0 if there was no response.
   *
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} path
 *
 * @param {string} [method]
 *
 * @param {object} [body]
 */
async function sendRequest(path, method = "GET", body = undefined) {
  const response = await fetch(`api/${path}`, {
    method,
    body: body && JSON.stringify(body),
    headers: body && { "Content-Type": "application/json" },
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new HttpError(0, HttpSource.unreachableMessage);
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new HttpError(response.status, typeof detail === "string" ? detail : `HTTP ${response.status} for ${path}.`);
}

export class HttpSource {
  static unreachableMessage = "The review server does not respond.";

  /** @returns {Promise<ServerStatus>} */
  async getStatus() {
    return (await sendRequest("status")).json();
  }

  /** @returns {Promise<WorklistEntry[]>} */
  async getWorklist() {
    return (await sendRequest("cases")).json();
  }

  /**
   * @param {string} caseId
   *
   * @returns {Promise<CaseDetail>}
   */
  async getCase(caseId) {
    return (await sendRequest(`cases/${caseId}`)).json();
  }

  /**
   * @param {string} caseId
   *
   * @param {CaseChange} change
   *
   * @returns {Promise<CaseDetail>}
   */
  async changeCase(caseId, change) {
    return (await sendRequest(`cases/${caseId}`, "PATCH", change)).json();
  }

  /**
   * @param {string} scanId
   *
   * @returns {Promise<ScanGeometry>}
   */
  async getGeometry(scanId) {
    return (await sendRequest(`scans/${scanId}`)).json();
  }

  /**
   * @param {string} scanId
   *
   * @param {number} frameIndex
   *
   * @param {Layer} layer
   */
  async getLayer(scanId, frameIndex, layer) {
    return new Uint8Array(await (await sendRequest(`scans/${scanId}/frames/${frameIndex}/${layer}`)).arrayBuffer());
  }

  /** @param {"start" | "cancel" | "undo"} action */
  async controlFineTuning(action) {
    await sendRequest(`fine-tuning/${action}`, "POST", {});
  }
}
