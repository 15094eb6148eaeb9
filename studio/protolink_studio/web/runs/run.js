import { chatAddress } from "../chat/conversations.js";
import { cancelRun } from "../mesh/cancel.js";
import { stateBadge } from "../mesh/content.js";
import { live } from "../mesh/data.js";
import { showNotices } from "../mesh/notices.js";
import { showUnavailable, stat } from "../mesh/page.js";
import { RequestList } from "../mesh/requests.js";
import { Run } from "../mesh/run.js";
import { hasEnded } from "../mesh/tree.js";
import { takenUp, took } from "../mesh/unrecorded.js";
import { href, withChoices } from "../shell/router.js";
import { button } from "../ui/components.js";
import { fill, h, sync } from "../ui/dom.js";
import { count, duration, moment } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { showBatches } from "./batches.js";
import { spanDetail } from "./detail.js";
import { lastList } from "./list.js";
import { summary, Timeline } from "./timeline.js";

/** @import { Span } from "../mesh/tree.js" */
/** @import { Task } from "../mesh/types.js" */

/** One run: what it needs, what it has spent, and its timeline. @param {string} id @param {Record<string, string>} source @param {AbortSignal} signal */
export function runPage(id, source, signal) {
  const run = new Run(id, signal, draw, source);
  const timeline = new Timeline(draw);
  const [title, state, notices, missing] = [
    h("div", { class: "spacer clip" }),
    h("span"),
    h("div", { class: "notices" }),
    h("div"),
  ];
  const [stats, detail] = [h("div", { class: "stats" }), h("aside", { class: "card" })];
  const batches = h("div", { class: "card batches" });
  const requests = new RequestList(run.refresh, signal);
  const cancel = button("Cancel run", () => cancelRun(run, true), { icon: "stop" });
  const list = lastList(source);
  const back = h("a", { class: "button quiet square", href: list, "aria-label": "All runs" }, icon("back"));
  const body = h(
    "div",
    { class: "stack", hidden: true },
    stats,
    batches,
    requests.element,
    notices,
    h("div", { class: "run-panes" }, timeline.element, detail),
  );
  cancel.hidden = true;

  function draw() {
    const { task, tree, error } = run;
    if (run.isDeleted) {
      for (const element of [title, state, body]) fill(element);
      [missing.hidden, cancel.hidden] = [false, true];
    }
    if (!task || !tree) return error && showUnavailable(missing, "This run", error);
    const [{ root }, { now }] = [tree, run];
    if (body.hidden) fill(title, h("h1", { class: "clip" }, summary(root) || task.agent), byline(task, source));
    [body.hidden, missing.hidden, cancel.hidden] = [false, true, !live || hasEnded(run.state)];
    fill(state, stateBadge(run.isCanceling ? "canceling" : run.state));
    showNotices(notices, run);
    const { llm_calls, tool_calls, input_tokens, output_tokens } = root.usage;
    fill(
      stats,
      timeStat(run, root),
      stat("Model calls", count(llm_calls)),
      stat("Tool calls", count(tool_calls)),
      stat("Tokens", count(input_tokens + output_tokens), `${count(input_tokens)} in · ${count(output_tokens)} out`),
      stat("Resumes", count(tree.resumes)),
    );
    showBatches(batches, tree.batches);
    requests.show(run.requests);
    timeline.draw(root, now);
    const version = (/** @type {typeof root} */ span) => JSON.stringify([span.version, span.usage, span.budget]);
    sync(
      detail,
      [timeline.selected ?? root],
      (span) => span.id,
      (span) => spanDetail(span, now),
      version,
    );
  }

  return h(
    "div",
    { class: "page wide stack" },
    h("header", { class: "page-header" }, back, title, state, cancel),
    missing,
    body,
  );
}

/** @param {Run} run @param {Span} root */
function timeStat(run, root) {
  const queued = takenUp(root) - root.start;
  const note = queued >= 1000 && `after ${duration(queued)} in the queue`;
  if (!hasEnded(run.state) || (run.isCanceling && root.end === undefined))
    return stat("So far", duration(run.now - takenUp(root)), note);
  return took(root) ? stat("Took", took(root), note) : stat("Took", "–", "no worker has recorded its end");
}

/** @param {Task} task @param {Record<string, string>} source */
function byline({ id, agent, created_at, context }, source) {
  const parent = context?.ancestors?.at(-1);
  const { door, a2a_caller: caller } = context?.metadata ?? {};
  const { tenant, priority, session_id } = context ?? {};
  const list = source.archive ? href("runs", "archive") : href("runs");
  const [session, hasChat] = [h("code", {}, session_id), live && !source.archive && !parent];
  return h(
    "p",
    { class: "muted clip" },
    `${agent} · ${moment(created_at)} · `,
    h("code", {}, id),
    door && caller && ` · from ${caller} through ${door}`,
    tenant && [" · for ", h("a", { href: withChoices(list, [["tenant", tenant]]) }, tenant)],
    priority && ` · ${priority} priority`,
    session_id && [
      " · session ",
      hasChat ? h("a", { href: chatAddress(agent, session_id, tenant) }, session) : session,
    ],
    parent && [
      " · ",
      h("a", { href: href("runs", source.archive ? "archive" : "task", parent) }, "the task that called it"),
    ],
  );
}
