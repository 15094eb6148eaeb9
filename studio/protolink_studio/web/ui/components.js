import { ApiError } from "../shell/api.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { steady, unsettle } from "./steady.js";

/** @import { Child } from "./dom.js" */
/** @import { IconName } from "./icons.js" */
/** @typedef {"" | "primary" | "danger" | "quiet"} Tone */

/** @param {string} label @param {() => unknown} action @param {{icon?: IconName, tone?: Tone}} [options] */
export function button(label, action, { icon: name, tone = "" } = {}) {
  return h(
    "button",
    { type: "button", class: `button ${tone}`, onclick: reporting(action) },
    name && icon(name),
    label,
  );
}

/** @param {IconName} name @param {string} label @param {() => unknown} action @param {string} [keys] */
export function iconButton(name, label, action, keys) {
  const title = keys ? `${label} (${keys})` : label;
  const attributes = { type: "button", class: "button quiet square", "aria-label": label, title };
  return h("button", { ...attributes, onclick: reporting(action) }, icon(name));
}

/** @param {string} text @param {"" | "good" | "warn" | "bad" | "info"} [tone] */
export function badge(text, tone = "") {
  return h("span", { class: `badge ${tone}` }, text);
}

/** @param {string} label @param {() => void} onInput */
export function searchBox(label, onInput) {
  const input = h("input", { type: "search", placeholder: label, "aria-label": label, oninput: onInput });
  return { input, element: h("div", { class: "search-box" }, icon("search"), input) };
}

/** What is missing, and what to do about it. @param {IconName} name @param {string} title @param {Child} text @param {Child} [actions] */
export function emptyState(name, title, text, actions) {
  const row = actions && h("div", { class: "row" }, actions);
  return h("div", { class: "empty" }, icon(name), h("h2", {}, title), h("p", {}, text), row);
}

/**
 * A passing message. An error then waits for a click or a key, since its reader may have looked away.
 * It is a popover, so that it shows above a dialog.
 * @param {string} text @param {"" | "bad"} [tone]
 */
export function toast(text, tone = "") {
  document.querySelector(".toast")?.remove();
  const element = h("div", { class: `toast ${tone}`, role: tone ? "alert" : "status", popover: "manual" }, text);
  document.body.append(element);
  element.showPopover();
  const remove = () => element.remove();
  const removeOnInput = () => {
    for (const type of ["pointerdown", "keydown"]) addEventListener(type, remove, { once: true, capture: true });
  };
  setTimeout(tone ? removeOnInput : remove, 3000 + 50 * text.length);
  return element;
}

/** The connection is up, so an error about its loss is out of date. One that has just come gets time to be read. */
export function dismissOutage() {
  const element = document.querySelector(".toast[data-outage]");
  if (element && Date.now() - Number(element.getAttribute("data-outage")) > 3000) element.remove();
}

/** An action whose failure is shown to the user. @param {() => unknown} action */
export function reporting(action) {
  return async () => {
    try {
      await action();
    } catch (error) {
      const element = toast(error instanceof Error ? error.message : String(error), "bad");
      if (error instanceof ApiError && error.isOutage) element.dataset.outage = String(Date.now());
    }
  };
}

/** Open a modal dialog, which removes itself when closed. @param {string} title @param {Child} body @param {string} [size] */
export function openDialog(title, body, size = "") {
  const close = iconButton("close", "Close", () => dialog.close());
  const header = h("header", {}, h("h2", {}, title), close);
  const onclose = () => {
    dialog.remove();
    unsettle();
  };
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { class: `dialog ${size}`, "aria-label": title, onclose }, header, body);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** @param {string} title @param {Child} body @param {string} action @param {Tone} [tone] @param {string} [refusal] @returns {Promise<boolean>} */
export function confirm(title, body, action, tone = "primary", refusal = "Cancel") {
  const cancel = button(refusal, () => dialog.close());
  const accept = steady(button(action, () => dialog.close("yes"), { tone }));
  const dialog = openDialog(title, [h("div", { class: "dialog-body" }, body), h("footer", {}, cancel, accept)]);
  cancel.focus();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes")));
}

/** A row of tabs. It calls `onSelect` at once, for `first`. @param {string[]} names @param {string} first @param {(name: string) => void} onSelect */
export function tabs(names, first, onSelect) {
  const buttons = names.map((name) => h("button", { type: "button", role: "tab", onclick: () => select(name) }, name));
  /** @param {string} name */
  function select(name) {
    for (const tab of buttons) tab.ariaSelected = String(tab.textContent === name);
    onSelect(name);
  }
  select(first);
  return h("div", { class: "tabs", role: "tablist" }, buttons);
}

/** @param {string[]} headings @param {Child[][]} rows */
export function table(headings, rows) {
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      headings.map((heading) => h("th", { scope: "col" }, heading)),
    ),
  );
  const body = h(
    "tbody",
    {},
    rows.map((cells) =>
      h(
        "tr",
        {},
        cells.map((cell) => h("td", {}, cell)),
      ),
    ),
  );
  return h("table", { class: "table" }, head, body);
}
