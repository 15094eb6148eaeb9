import { h } from "../../ui/dom.js";
import { icon } from "../../ui/icons.js";

/** @import { Editor } from "../editor.js" */
/** @import { Problem } from "../model/types.js" */

/** Errors and warnings. If `named`, each leads to its node or edge. @param {Editor} editor @param {(Problem & {error: boolean})[]} findings @param {boolean} named */
export function findingList(editor, findings, named) {
  return findings.map(({ error, node, edge, label, path, field, message }) => {
    const subject = [named && (label ?? path), error && field.replace(/^config\./, "")].filter(Boolean).join(" · ");
    const text = h(
      "span",
      {},
      subject && h("b", {}, `${subject}: `),
      subject ? message : message.replace(/^(is|has|can|never|follows|ignores) /, "It $1 "),
    );
    const parts = [icon(error ? "error" : "warning"), text];
    const tone = `notice ${error ? "bad" : "warn"}`;
    const id = node ?? edge;
    if (!named || !id) return h("div", { class: tone }, parts);
    const onclick = (/** @type {Event} */ { target }) => {
      /** @type {Element} */ (target).closest("dialog")?.close();
      editor.store.select({ type: node ? "node" : "edge", id });
      editor.canvas.findSelection();
    };
    return h("button", { type: "button", class: tone, onclick }, parts);
  });
}
