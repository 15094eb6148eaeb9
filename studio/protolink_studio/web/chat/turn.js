import { prose, showFailure, showParts, toneOf } from "../mesh/content.js";
import { showRequests } from "../mesh/requests.js";
import { Run } from "../mesh/run.js";
import { hasEnded } from "../mesh/tree.js";
import { summary } from "../runs/timeline.js";
import { href } from "../shell/router.js";
import { button } from "../ui/components.js";
import { fill, h, styled, sync } from "../ui/dom.js";
import { asText, duration, plural } from "../ui/format.js";
import { icon } from "../ui/icons.js";

/** @import { Span } from "../mesh/tree.js" */

const STEPS_SHOWN = 30;

/**
 * A prompt and its answer, with the calls and delegations between them as they happen.
 * @param {string} id @param {AbortSignal} signal @param {(draw: () => void, run: Run) => void} around Wraps each drawing.
 */
export function chatTurn(id, signal, around) {
  const run = new Run(id, signal, () => around(draw, run));
  const [prompt, steps, requests] = [
    h("div", { class: "said" }),
    h("div", { class: "steps" }),
    h("div", { class: "stack" }),
  ];
  const [answer, status] = [h("div", { class: "answer stack", "aria-live": "polite" }), h("span", { class: "status" })];
  const stop = button("Stop", () => run.cancel(), { icon: "stop", tone: "quiet" });
  const link = h("a", { href: href("runs", "task", id) }, "Open run");
  stop.hidden = link.hidden = true;

  function draw() {
    const { tree, state, error } = run;
    if (!tree) return void fill(status, error?.message);
    const { root } = tree;
    const ended = hasEnded(state);
    if (!prompt.firstChild) fill(prompt, asText(root.input?.[0]?.content));
    const spans = [...root.walk()].slice(1);
    const calls = spans.filter(({ span }) => span.kind !== "llm" && span.kind !== "restore").slice(-STEPS_SHOWN);
    sync(
      steps,
      calls,
      ({ span }) => span.id,
      step,
      ({ span }) => span.state + saying(span).slice(-200),
    );
    showRequests(requests, run.requests, run.refresh);
    const text = ended ? "" : saying(root);
    const result = () => [...root.artifacts.flatMap(artifact), root.failure && showFailure(root.failure)];
    const drawAnswer = () => h("div", { class: "stack" }, ended ? result() : prose(text));
    sync(answer, ended || text ? [`${root.end} ${text}`] : [], () => "answer", drawAnswer);
    answer.ariaBusy = String(!ended);
    const { input_tokens, output_tokens } = root.usage;
    const spent = [
      duration((root.end ?? 0) - root.start),
      root.usage.llm_calls && plural(input_tokens + output_tokens, "token"),
    ];
    const doing = run.holdUp ?? { submitted: "Queued", "input-required": "Waiting for you" }[state] ?? "Working";
    fill(status, ended ? spent.filter(Boolean).join(" · ") : doing).classList.toggle("busy", !ended);
    [stop.hidden, link.hidden] = [ended, false];
  }

  return h(
    "article",
    { class: "turn" },
    prompt,
    steps,
    answer,
    requests,
    h("footer", { class: "row muted" }, status, link, stop),
  );
}

/** What was made along the way is folded, so that the answer stands out. @param {import("../mesh/types.js").Artifact} made */
function artifact({ kind = "result", name = kind, parts }) {
  if (kind === "result" || kind === "partial") return showParts(parts);
  return h("details", { class: "folded" }, h("summary", {}, name), showParts(parts));
}

/** What a task's model has said in its latest call. @param {Span} span */
const saying = (span) => span.children.findLast(({ kind, text }) => kind === "llm" || text)?.text ?? "";

/** @param {{span: Span, depth: number}} row */
function step({ span, depth }) {
  const { kind, name, state, end } = span;
  const words = end === undefined && saying(span);
  const mark =
    state === "completed"
      ? icon("check")
      : end === undefined
        ? h("span", { class: "busy" })
        : state !== "note" && state;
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
