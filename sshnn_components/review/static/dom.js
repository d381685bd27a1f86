// DOM construction. Strings always become text nodes, never markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 *
 * @param {Tag} tag
 *
 * @param {Partial<HTMLElementTagNameMap[Tag]>} [properties]
 *
 * @param {Child[]} children Falsy children are omitted.
 */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  setChildren(element, ...children);
  return element;
}

/**
 * @param {Element} parent
 *
 * @param {Child[]} children
 */
export function setChildren(parent, ...children) {
  parent.replaceChildren(...children.flatMap((child) => child || []));
}

/** @param {string} id */
export function getElement(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function getInput(id) {
  return /** @type {HTMLInputElement} */ (getElement(id));
}

/** @param {string} color */
export function createSwatch(color) {
  const swatch = createElement("span", { className: "swatch" });
  swatch.style.background = color;
  return swatch;
}

let noticeTimer = 0;

/**
 * Display `message` over the image. An error stays until it is clicked.
 *
 * @param {string} message
 */
export function showNotice(message, isError = false) {
  const notice = getElement(isError ? "error" : "notice");
  notice.textContent = message;
  notice.hidden = false;
  notice.onclick = () => (notice.hidden = true);
  if (isError) return;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.hidden = true), 4000);
}

/**
 * @param {number} value
 *
 * @param {number} minimum
 *
 * @param {number} maximum
 */
export function clampValue(value, minimum, maximum) {
  return Math.max(minimum, Math.min(maximum, value));
}

/** @param {number} milliseconds */
export function waitFor(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
