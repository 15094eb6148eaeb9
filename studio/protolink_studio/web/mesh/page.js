// What the views of the mesh share.

import { emptyState } from "../ui/components.js";
import { fill, h } from "../ui/dom.js";
import { icon } from "../ui/icons.js";

/** @import { Child } from "../ui/dom.js" */
/** @import { Card } from "./types.js" */

/** @param {string} title @param {Child} subtitle @param {Child[]} controls */
export function pageHeader(title, subtitle, ...controls) {
  const names = h("div", { class: "spacer" }, h("h1", {}, title), h("p", { class: "muted" }, subtitle));
  return h("header", { class: "page-header" }, names, ...controls);
}

/** @param {string} label @param {Child} value @param {Child} [note] */
export function stat(label, value, note) {
  return h("div", { class: "stat card" }, h("span", {}, label), h("b", {}, value), note && h("small", {}, note));
}

/** A mesh has no list of its tenants, so the name is typed. @param {string} value @param {() => void} onChange */
export function tenantBox(value, onChange) {
  let typing = 0;
  const oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(onChange, 250);
  };
  return h("input", {
    type: "search",
    class: "tenant",
    placeholder: "Any tenant",
    "aria-label": "Tenant",
    value,
    oninput,
  });
}

/** Say why there is nothing to show. @param {Element} place @param {string} what @param {Error} error */
export function showUnavailable(place, what, error) {
  fill(place, emptyState("warning", `${what} cannot be shown`, error.message));
}

/** @param {Card} card */
export const canChat = (card) => card.expose_chat !== false && card.capabilities?.supports_inference !== false;

/** @param {Card} card */
export function avatar(card) {
  const { supports_inference } = card.capabilities ?? {};
  const kind = card.role === "flow" ? "flow" : supports_inference ? "agent" : "tool";
  return h("span", { class: "kind-icon", "data-kind": kind }, icon(kind));
}
