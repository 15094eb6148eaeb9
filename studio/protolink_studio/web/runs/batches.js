// A progress bar for each map of a flow.

import { fill, h, styled } from "../ui/dom.js";
import { plural } from "../ui/format.js";

/** @import { Batch } from "../mesh/types.js" */

/** A map inside a map has a bar for each item of the outer one. */
const SHOWN = 6;

/** @param {number} value */
const inFull = (value) => value.toLocaleString("en");
/** @param {Batch} batch */
const isFinished = ({ done, failed, total, isOver }) => isOver || done + failed >= total;

/** @param {HTMLElement} parent @param {Batch[]} batches In the order in which they began. */
export function showBatches(parent, batches) {
  const unfinishedFirst = [...batches.filter((each) => !isFinished(each)), ...batches.filter(isFinished)];
  const shown = new Set(unfinishedFirst.slice(0, SHOWN));
  const rest = batches.filter((each) => !shown.has(each));
  const failed = rest.reduce((sum, each) => sum + each.failed, 0);
  const more = `and ${inFull(rest.length)} more${failed ? `, with ${plural(failed, "failed item")}` : ""}`;
  parent.hidden = !batches.length;
  fill(
    parent,
    batches.filter((each) => shown.has(each)).map(bar),
    rest.length > 0 && h("small", { class: "muted" }, more),
  );
}

/** @param {Batch} batch */
function bar({ name, done, failed, total }) {
  const words = `${inFull(done)} of ${inFull(total)} done${failed ? `, ${inFull(failed)} failed` : ""}`;
  const values = { "aria-valuenow": done + failed, "aria-valuemax": total, "aria-valuetext": words };
  /** @param {string} kind @param {number} part */
  const share = (kind, part) => part > 0 && styled(h("i", { class: kind }), { share: part / total });
  return h(
    "div",
    { class: "batch" },
    h("b", { class: "clip", title: name }, name),
    h("div", { role: "progressbar", "aria-label": name, ...values }, share("done", done), share("failed", failed)),
    h("span", {}, words),
  );
}
