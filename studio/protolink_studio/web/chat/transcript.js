// What happened between a prompt and its answer, in order: what the agent said, its calls, and what it asked.

import { toneOf } from "../mesh/content.js";
import { prose } from "../mesh/prose.js";
import { RequestCard } from "../mesh/request.js";
import { summary } from "../runs/timeline.js";
import { h, styled, sync } from "../ui/dom.js";
import { plural } from "../ui/format.js";
import { icon } from "../ui/icons.js";

/** @import { Run } from "../mesh/run.js" */
/** @import { Span } from "../mesh/tree.js" */
/** @import { Request } from "../mesh/types.js" */
/** @typedef {{span: Span, depth: number}} Row */
/** @typedef {{key: string, text?: string, rows?: Row[], request?: Request, span?: Span}} Block */

const STEPS_SHOWN = 30;

/** @param {Run} run */
export function transcript(run) {
  const element = h("div", { class: "course stack" });
  /** @type {Map<string, RequestCard>} */ const cards = new Map();
  /** @type {Map<string, HTMLElement>} */ const groups = new Map();

  /** @param {Block} block */
  function create({ key, text, request }) {
    if (text) return h("div", { class: "remark" }, prose(text));
    if (request) {
      const card = new RequestCard(request, run.refresh);
      cards.set(key, card);
      return card.element;
    }
    const group = h("div", { class: "steps" });
    groups.set(key, group);
    return group;
  }

  /** @param {Span} root */
  function draw(root) {
    const open = new Map(run.requests.map((request) => [request.id, request]));
    const blocks = blocksOf(root, open);
    sync(
      element,
      blocks,
      ({ key }) => key,
      create,
      () => "",
    );
    for (const { key, rows, span } of blocks) {
      cards.get(key)?.update(open.has(key), span?.output);
      const group = groups.get(key);
      if (group && rows) showSteps(group, rows);
    }
  }
  return { element, draw };
}

/** @param {Span} root @param {Map<string, Request>} open */
function blocksOf(root, open) {
  /** @type {Block[]} */
  const blocks = [];
  const unplaced = new Map(open);
  for (const row of root.walk()) {
    const { span } = row;
    if (span.parent === root && span.text.trim() && makesCalls(span)) blocks.push({ key: span.id, text: span.text });
    if (span === root || span.kind === "llm" || span.kind === "restore") continue;
    if (span.parent === root && isOfLimit(span)) continue; // the turn's notice tells of that
    const rows = blocks.at(-1)?.rows;
    if (rows) rows.push(row);
    else blocks.push({ key: span.id, rows: [row] });
    if (!span.request) continue;
    blocks.push({ key: span.request.id, request: span.request, span });
    unplaced.delete(span.request.id);
  }
  // The task may know of a request before its event has come.
  return blocks.concat([...unplaced].map(([key, request]) => ({ key, request })));
}

/** @param {Span} span */
const isOfLimit = ({ events }) => ["task.held", "task.admitted"].includes(events[0]?.type);

/** @param {Span} span */
const makesCalls = ({ kind, output }) => kind === "llm" && output?.message.tool_calls?.length > 0;

/** What a task's model is saying, unless that has led to a call or has failed. @param {Span} span @returns {string} */
export function saying(span) {
  const latest = span.children.findLast(({ kind, text, answers }) => kind === "llm" || text || answers);
  if (latest?.answers) return saying(latest);
  return latest && !makesCalls(latest) && !latest.failure ? latest.text : "";
}

/** @param {Element} group @param {Row[]} rows */
function showSteps(group, rows) {
  const earlier = rows.length - STEPS_SHOWN;
  sync(
    group,
    [...(earlier > 0 ? [null] : []), ...rows.slice(-STEPS_SHOWN)],
    (row) => row?.span.id ?? "",
    (row) => (row ? step(row) : h("p", { class: "muted" }, `${plural(earlier, "earlier step")} in the run`)),
    (row) => (row ? row.span.state + saying(row.span).slice(-200) : String(earlier)),
  );
}

/** @param {Row} row */
function step({ span, depth }) {
  const { kind, name, state, end } = span;
  const words = end === undefined && saying(span);
  const mark =
    state === "completed"
      ? icon("check")
      : end === undefined
        ? h("span", { class: "busy" })
        : state !== "note" && state.replace("unknown", "may have happened");
  const element = h(
    "div",
    { class: `step row ${toneOf(state)}`, "data-kind": kind, "data-state": state },
    icon(kind),
    h("b", { class: "clip" }, name),
    h("span", { class: "muted clip spacer" }, words ? words.slice(-90) : summary(span)),
    h("small", {}, mark),
  );
  return styled(element, { depth: depth - 1 });
}
