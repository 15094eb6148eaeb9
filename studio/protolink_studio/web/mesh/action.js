// What a person is asked to approve. Nothing scrolls inside itself, so a long value cannot push another out of sight.

import { button } from "../ui/components.js";
import { h } from "../ui/dom.js";
import { count } from "../ui/format.js";
import { exactly, showParts, spelledOut } from "./content.js";

/** @import { Part } from "./types.js" */
/** @typedef {(string | HTMLElement)[]} Pieces */

/** In characters. Up to twice as many are shown whole, since the button takes room too. */
const [TEXT, LIST, PREVIEW] = [80, 300, 1500];
const PREVIEW_LINES = 20;

/** As JSON with every key. Only the end of a long text or list waits behind a button. @param {unknown} value */
export const showArguments = (value) => h("pre", { class: "code" }, pieces(value, "\n"));

/** @param {Part[]} parts */
export const showPreview = (parts) =>
  parts.flatMap((part) =>
    part.type === "file" || typeof part.content === "string"
      ? showParts([part], previewText)
      : showArguments(part.content ?? null),
  );

/** @param {string} text */
function previewText(text) {
  const start = beginning(text, PREVIEW).split("\n", PREVIEW_LINES).join("\n");
  if (text.length <= 2 * start.length) return exactly(text);
  const shown = exactly(start);
  const rest = more(`${count(text.length - start.length)} more characters`, () => shown.replaceWith(exactly(text)));
  return h("div", {}, shown, rest);
}

/** @param {any} value @param {string} line What begins a line at its depth. @returns {Pieces} */
function pieces(value, line) {
  if (typeof value === "string") return ofText(value);
  // A long integer is an object with its digits.
  if (!value || typeof value !== "object" || /** @type {any} */ (JSON).isRawJSON?.(value))
    return [token("number", value)];
  if (!Object.keys(value).length) return [JSON.stringify(value)];
  const inner = `${line}  `;
  if (Array.isArray(value)) return ["[", ...ofItems(value, inner), `${line}]`];
  const fields = Object.entries(value).flatMap(([key, item], index) => [
    index ? `,${inner}` : inner,
    token("keyword", key),
    ": ",
    ...pieces(item, inner),
  ]);
  return ["{", ...fields, `${line}}`];
}

/** @param {string} text @returns {Pieces} */
function ofText(text) {
  if (text.length <= 2 * TEXT) return [token("string", text)];
  const start = beginning(text, TEXT);
  const shown = token("string", `${start}…`);
  return [
    shown,
    more(`${count(text.length - start.length)} more characters`, () => shown.replaceWith(token("string", text))),
  ];
}

/** @param {unknown[]} items @param {string} line @returns {Pieces} */
function ofItems(items, line) {
  /** @param {unknown[]} some @param {string} comma */
  const draw = (some, comma) => some.flatMap((item, index) => [(index ? "," : comma) + line, ...pieces(item, line)]);
  let cut = 0;
  // Each item takes a line, however short it is.
  for (let size = 0; cut < items.length && size < LIST; cut++) size += Math.max(JSON.stringify(items[cut]).length, 30);
  if (items.length <= 2 * cut) return draw(items, "");
  const rest = h("span", {}, `,${line}`);
  const expand = () => {
    rest.replaceChildren();
    for (const item of items.slice(cut)) rest.append(...draw([item], ","));
  };
  return [...draw(items.slice(0, cut), ""), rest, more(`${count(items.length - cut)} more items`, expand)];
}

/** @param {string} kind @param {unknown} value */
const token = (kind, value) => h("span", { class: `code-${kind}` }, spelledOut(JSON.stringify(value) ?? ""));

/** Never half of a character. @param {string} text @param {number} length */
const beginning = (text, length) => text.slice(0, length).replace(/[\ud800-\udbff]$/, "");

/** @param {string} what @param {() => void} expand */
function more(what, expand) {
  const element = button(`Show ${what}`, () => {
    expand();
    element.remove();
  });
  element.classList.add("more");
  return element;
}
