// The list of cases, with its filter, sort order and progress.

import { createElement, getElement, getInput } from "./dom.js";

/** @import {WorklistEntry} from "./types.js" */

/** @type {Record<string, (entry: WorklistEntry) => boolean>} */
const FILTERS = {
  all: () => true,
  unreviewed: (entry) => !entry.verdict,
  flagged: (entry) => entry.warningCount > 0,
  corrected: (entry) => entry.isCorrected,
  accepted: (entry) => entry.verdict === "accepted",
  rejected: (entry) => entry.verdict === "rejected",
};

/**
 * Ascending sort keys. Ties are ordered by name.
 *
 * @type {Record<string, (entry: WorklistEntry) => number>}
 */
const SORT_KEYS = {
  uncertainty: (entry) => -(entry.uncertainty ?? -1),
  warnings: (entry) => -entry.warningCount,
  ef: (entry) => entry.efPercent ?? Number.MAX_VALUE,
  name: () => 0,
};

const NAME_COLLATOR = new Intl.Collator(undefined, { numeric: true });

export class Worklist {
  /** @type {Map<string, WorklistEntry>} */
  entries = new Map();
  /**
   * The listed cases' IDs, in order.
   *
   * @type {string[]}
   */
  order = [];
  currentId = "";
  /**
   * Each opened case's entry as it was then. It keeps its position until the filter or sort order changes, so that
   * an edit or a verdict does not change which case is next or previous.
   *
   * @type {Map<string, WorklistEntry>}
   */
  #visited = new Map();
  /** @type {Map<string, {element: HTMLElement, content: string}>} */
  #rows = new Map();
  #openCase;

  /** @param {(caseId: string) => void} openCase */
  constructor(openCase) {
    this.#openCase = openCase;
    for (const id of ["filter", "sort", "search"]) {
      getElement(id).addEventListener(id === "search" ? "input" : "change", () => {
        this.#visited.clear();
        this.#renderList();
      });
    }
  }

  /** @param {WorklistEntry[]} entries */
  setEntries(entries) {
    this.entries = new Map(entries.map((entry) => [entry.id, entry]));
    this.#renderList();
  }

  /**
   * @param {string} caseId
   *
   * @param {Partial<WorklistEntry>} fields
   */
  updateEntry(caseId, fields) {
    const entry = this.entries.get(caseId);
    if (!entry) return;
    const updated = { ...entry, ...fields };
    this.entries.set(caseId, updated);
    this.#renderRow(updated);
    this.#renderProgress();
  }

  /** @param {string} caseId */
  selectCase(caseId) {
    const previousId = this.currentId;
    this.currentId = caseId;
    const entry = this.entries.get(caseId);
    if (entry && !this.#visited.has(caseId)) this.#visited.set(caseId, entry);
    for (const id of [previousId, caseId]) this.updateEntry(id, {});
    this.#rows.get(caseId)?.element.scrollIntoView({ block: "nearest" });
  }

  /**
   * The case `step` positions away. After the last comes the first unreviewed one, which may have been added since.
   *
   * @param {number} step
   */
  getAdjacentId(step) {
    const adjacentId = this.order[this.order.indexOf(this.currentId) + step];
    if (adjacentId || step < 0) return adjacentId;
    return this.order.find((id) => id !== this.currentId && !this.entries.get(id)?.verdict);
  }

  /** @param {keyof typeof FILTERS} filter */
  countCases(filter) {
    return [...this.entries.values()].filter(FILTERS[filter]).length;
  }

  #renderList() {
    const [matchesFilter, getSortKey] = [FILTERS[getInput("filter").value], SORT_KEYS[getInput("sort").value]];
    const query = getInput("search").value.toLowerCase();
    const listed = [...this.entries.values()]
      .map((entry) => this.#visited.get(entry.id) ?? entry)
      .filter((entry) => matchesFilter(entry) && `${entry.name}\n${entry.note}`.toLowerCase().includes(query))
      .sort(
        (first, second) => getSortKey(first) - getSortKey(second) || NAME_COLLATOR.compare(first.name, second.name),
      );
    const elements = listed.map((entry) => this.#renderRow(this.entries.get(entry.id) ?? entry));
    const order = listed.map((entry) => entry.id);
    if (String(order) !== String(this.order)) getElement("cases").replaceChildren(...elements);
    this.order = order;
    this.#renderProgress();
  }

  /** @param {WorklistEntry} entry */
  #renderRow(entry) {
    const row = this.#rows.get(entry.id) ?? {
      element: createElement("li", { onclick: () => this.#openCase(entry.id) }),
      content: "",
    };
    this.#rows.set(entry.id, row);
    row.element.ariaCurrent = String(entry.id === this.currentId);
    if (row.content === JSON.stringify(entry)) return row.element;
    row.content = JSON.stringify(entry);
    const { name, note, verdict, efPercent, warningCount, isCorrected } = entry;
    const properties = [efPercent !== null && `EF ${efPercent.toFixed(0)}%`, isCorrected && "corrected", note];
    const warnings =
      warningCount > 0 && createElement("b", {}, `${warningCount} ${warningCount > 1 ? "flags" : "flag"} `);
    row.element.className = verdict ?? "";
    row.element.title = [name, verdict, note].filter(Boolean).join("\n");
    row.element.replaceChildren(
      createElement("span", {}, createElement("bdi", {}, name)),
      createElement("small", {}, warnings, properties.filter(Boolean).join(" · ")),
    );
    return row.element;
  }

  #renderProgress() {
    const reviewedCount = this.entries.size - this.countCases("unreviewed");
    getElement("review-count").textContent = `${reviewedCount} of ${this.entries.size} reviewed`;
    Object.assign(getElement("review-progress"), { value: reviewedCount, max: this.entries.size || 1 });
    getElement("position").textContent = `${this.order.indexOf(this.currentId) + 1 || "–"} of ${this.order.length}`;
    getInput("previous-case").disabled = !this.getAdjacentId(-1);
    getInput("next-case").disabled = !this.getAdjacentId(1);
  }
}
