import { cancelRun } from "../mesh/cancel.js";
import { showFailure, showParts } from "../mesh/content.js";
import { showNotices } from "../mesh/notices.js";
import { changingProse, prose } from "../mesh/prose.js";
import { Run } from "../mesh/run.js";
import { hasEnded } from "../mesh/tree.js";
import { took } from "../mesh/unrecorded.js";
import { href } from "../shell/router.js";
import { button } from "../ui/components.js";
import { fill, h, sync } from "../ui/dom.js";
import { asText, plural } from "../ui/format.js";
import { letDrift, steady } from "../ui/steady.js";
import { saying, transcript } from "./transcript.js";

/** @import { Span } from "../mesh/tree.js" */
/** @import { Artifact, Remembered } from "../mesh/types.js" */

/**
 * A prompt and its answer, with the calls and delegations between them as they happen.
 * @param {string} id @param {AbortSignal} signal @param {(draw: () => void, run: Run) => void} around Wraps each drawing.
 */
export function chatTurn(id, signal, around) {
  const run = new Run(id, signal, () => around(draw, run));
  const [prompt, course, notices] = [h("div", { class: "said" }), transcript(run), h("div", { class: "notices" })];
  const [answer, status] = [h("div", { class: "answer stack", "aria-live": "polite" }), h("span", { class: "status" })];
  const words = changingProse();
  const cancel = () => cancelRun(run, false);
  const stop = steady(button("Stop", cancel, { icon: "stop", tone: "quiet" }));
  const link = h("a", { href: href("runs", "task", id) }, "Open run");
  stop.hidden = link.hidden = true;

  function draw() {
    const { tree, state, error } = run;
    if (run.isDeleted) return void fill(element, h("footer", { class: "row muted" }, "This turn was deleted."));
    if (!tree) return void fill(status, error?.message);
    const { root } = tree;
    const ended = hasEnded(state);
    if (!prompt.firstChild) fill(prompt, asText(root.input?.[0]?.content));
    course.draw(root);
    showNotices(notices, run);
    const text = ended ? "" : saying(root);
    if (text) words.show(text);
    const isTakenIn = state === "completed" && root.events.at(-1)?.payload.metadata?.steered;
    const ending = () => (isTakenIn ? h("p", { class: "muted" }, "The answer above covers this.") : result(root));
    const drawAnswer = () => h("div", { class: "stack" }, ended ? ending() : words.show(text));
    sync(answer, ended || text ? [`${ended} ${root.end}`] : [], () => "answer", drawAnswer);
    answer.ariaBusy = String(!ended);
    fill(status, ended && !run.isCanceling ? spent(root) : doing(run));
    status.classList.toggle("busy", !ended || run.isCanceling);
    [stop.hidden, link.hidden] = [ended, false];
    letDrift(stop, state === "working" && !run.task?.behind);
  }

  /** What was made along the way is folded, so that the answer stands out. @param {Span} root */
  function result({ artifacts, failure }) {
    /** @param {Artifact} made */
    const artifact = ({ kind = "result", name = kind, parts }) => {
      if (kind !== "result" && kind !== "partial")
        return h("details", { class: "folded" }, h("summary", {}, name), showParts(parts));
      // The text that has streamed keeps its element, or it would flicker.
      return showParts(parts, parts.length === 1 && parts === artifacts.at(-1)?.parts ? words.show : prose);
    };
    return [...artifacts.flatMap(artifact), failure && showFailure(failure)];
  }

  const footer = h("footer", { class: "row muted" }, status, link, h("span", { class: "spacer" }), stop);
  const element = h("article", { class: "turn" }, prompt, course.element, answer, notices, footer);
  return element;
}

/** A turn whose task has expired or was deleted, as its agent remembers it. @param {Remembered} turn */
export function rememberedTurn({ prompt, said }) {
  return h(
    "article",
    { class: "turn" },
    h("div", { class: "said" }, prompt),
    h("div", { class: "answer stack" }, said.map(prose)),
    h("footer", { class: "row muted" }, "From the agent's memory. Its run is no longer kept."),
  );
}

/** @param {Run} run */
function doing({ state, task, isCanceling, unserved, modelCalls }) {
  if (isCanceling) return "Canceling";
  if (state === "input-required") return "Waiting for you";
  if (task?.behind) return "Waiting for its turn";
  if (state === "submitted") return "Queued";
  if (unserved.length) return "Waiting for a worker";
  const retries = modelCalls.some(({ end, attempt, retryWait }) =>
    end ? retryWait?.state === "working" : attempt > 1,
  );
  return retries ? "Trying the model again" : "Working";
}

/** @param {Span} root */
function spent(root) {
  const { usage } = root;
  const tokens = usage.llm_calls > 0 && plural(usage.input_tokens + usage.output_tokens, "token");
  return [took(root), tokens].filter(Boolean).join(" · ");
}
