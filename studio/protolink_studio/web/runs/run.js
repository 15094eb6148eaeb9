import { stateBadge } from "../mesh/content.js";
import { live } from "../mesh/data.js";
import { showUnavailable, stat } from "../mesh/page.js";
import { showRequests } from "../mesh/requests.js";
import { Run } from "../mesh/run.js";
import { hasEnded } from "../mesh/tree.js";
import { boot } from "../shell/boot.js";
import { href } from "../shell/router.js";
import { button, confirm } from "../ui/components.js";
import { fill, h, sync } from "../ui/dom.js";
import { count, duration, moment } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { spanDetail } from "./detail.js";
import { summary, Timeline } from "./timeline.js";

/** @import { Task } from "../mesh/types.js" */

/** One run: what it needs, what it has spent, and its timeline. @param {string} id @param {Record<string, string>} source @param {AbortSignal} signal */
export function runPage(id, source, signal) {
  const run = new Run(id, signal, draw, source);
  const timeline = new Timeline(draw);
  const [title, state, notice, missing] = [
    h("div", { class: "spacer clip" }),
    h("span"),
    h("div", { class: "notice warn" }),
    h("div"),
  ];
  const [stats, requests, detail] = [
    h("div", { class: "stats" }),
    h("div", { class: "stack" }),
    h("aside", { class: "card" }),
  ];
  const cancel = button(
    "Cancel run",
    async () => {
      const effect = "It ends with all the tasks that it has started. What they have done so far stays on record.";
      if (await confirm("Cancel this run?", effect, "Cancel run", "danger", "Keep it")) await run.cancel();
    },
    { icon: "stop" },
  );
  const list = source.archive ? href("runs", "archive") : href("runs");
  const back = h("a", { class: "button quiet square", href: list, "aria-label": "All runs" }, icon("back"));
  const body = h(
    "div",
    { class: "stack", hidden: true },
    notice,
    stats,
    requests,
    h("div", { class: "run-panes" }, timeline.element, detail),
  );
  cancel.hidden = true;

  function draw() {
    const { task, tree, error } = run;
    if (!task || !tree) return error && showUnavailable(missing, "This run", error);
    const { root } = tree;
    const clock = live ? Date.now() : Date.parse(boot.snapshot.taken_at);
    const now = hasEnded(run.state) ? tree.latest : Math.max(clock, tree.latest);
    if (body.hidden) fill(title, h("h1", { class: "clip" }, summary(root) || task.agent), byline(task, source));
    [body.hidden, missing.hidden, cancel.hidden] = [false, true, !live || hasEnded(run.state)];
    fill(state, stateBadge(run.state));
    fill(notice, run.holdUp).hidden = !run.holdUp;
    const { llm_calls, tool_calls, input_tokens, output_tokens } = root.usage;
    fill(
      stats,
      stat(hasEnded(run.state) ? "Took" : "So far", duration((root.end ?? now) - root.start)),
      stat("Model calls", count(llm_calls)),
      stat("Tool calls", count(tool_calls)),
      stat("Tokens", count(input_tokens + output_tokens), `${count(input_tokens)} in · ${count(output_tokens)} out`),
      stat("Resumes", count(tree.resumes)),
    );
    showRequests(requests, run.requests, run.refresh);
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

  const ticker = setInterval(() => run.tree && !hasEnded(run.state) && draw(), 500);
  signal.addEventListener("abort", () => clearInterval(ticker));
  return h(
    "div",
    { class: "page wide stack" },
    h("header", { class: "page-header" }, back, title, state, cancel),
    missing,
    body,
  );
}

/** @param {Task} task @param {Record<string, string>} source */
function byline({ id, agent, created_at, context }, source) {
  const parent = context?.ancestors?.at(-1);
  return h(
    "p",
    { class: "muted clip" },
    `${agent} · ${moment(created_at)} · `,
    h("code", {}, id),
    context?.session_id && [" · session ", h("code", {}, context.session_id)],
    parent && [
      " · ",
      h("a", { href: href("runs", source.archive ? "archive" : "task", parent) }, "the task that called it"),
    ],
  );
}
