// What a run's state alone would hide: why it stands still, and what a cancel could not stop.

import { href } from "../shell/router.js";
import { h, sync } from "../ui/dom.js";
import { asText, duration } from "../ui/format.js";
import { live } from "./data.js";
import { hasEnded } from "./tree.js";

/** @import { Run } from "./run.js" */
/** @import { Span } from "./tree.js" */
/** @typedef {{key: string, tone: string, text: string, task?: string}} Notice `task` is another run to link to. */

/** In milliseconds. A model that is quiet for less is just at work. */
const SILENCE = 3000;
const MODELS_SHOWN = 5;

/** @param {Element} parent @param {Run} run */
export function showNotices(parent, run) {
  const effects = [...(run.tree?.effects ?? [])].filter((span) => span.isGivenUp).map((span) => ofEffect(span, run));
  // In an outage, it is the page that hears nothing.
  const calls = run.error ? [] : run.modelCalls;
  const models = calls.flatMap((span) => ofModel(span, run) ?? []).slice(0, MODELS_SHOWN);
  sync(parent, [...ofTask(run), ...models, ...effects], ({ key }) => key, draw);
}

/** @param {Notice} notice */
function draw({ tone, text, task }) {
  const link = task && [" ", h("a", { href: href("runs", "task", task) }, "Open that turn")];
  return h("div", { class: `notice ${tone}` }, h("span", {}, text, link));
}

/** @param {Run} run @returns {Notice[]} */
function ofTask({ state, task, tree, error, unserved }) {
  const notice = { key: "task", tone: "warn" };
  if (hasEnded(state)) {
    const failure = tree?.cleanupFailure;
    return failure ? [{ ...notice, text: `Its clean-up did not finish. ${failure}` }] : [];
  }
  // A turn that waits is told of below, with a link.
  const isBehind = task?.behind && !unserved.length;
  const text = error?.message ?? (isBehind ? undefined : task?.status_message);
  if (text) return [{ ...notice, text }];
  if (unserved.length)
    return [{ ...notice, text: `No worker is up for '${unserved.join("', '")}'. The task is kept until one is.` }];
  if (!task?.behind) return [];
  const why = task.behind.needs_person ? ", which needs your answer" : " to end";
  return [{ ...notice, text: `This turn waits for an earlier one${why}.`, task: task.behind.id }];
}

/** The newest attempt at a model call. @param {Span} span @param {Run} run @returns {Notice | undefined} */
function ofModel(span, run) {
  const { id, name, attempt, failure, earlierFailure, retryWait } = span;
  const model = span.task.parent ? `${name} (of ${span.task.name})` : name;
  if (span.end !== undefined) {
    if (!failure || retryWait?.state !== "working") return undefined;
    const left = (retryWait.due ?? 0) - run.now;
    const next = `Attempt ${attempt + 1} ${left > 0 ? `begins in ${seconds(left)}` : "is due"}.`;
    return {
      key: id,
      tone: "bad",
      text: `${model} failed on attempt ${attempt}: ${sentence(failure.message)} ${next}`,
    };
  }
  const quiet = silence(span, run);
  if (!earlierFailure) return quiet ? { key: id, tone: "warn", text: `${model} ${quiet}, on attempt 1.` } : undefined;
  const before = `Attempt ${attempt - 1} failed: ${sentence(earlierFailure.message)}`;
  return { key: id, tone: "warn", text: `${model} ${quiet ? `${quiet}, on` : "is on"} attempt ${attempt}. ${before}` };
}

/** Tokens are not stored, so a page can vouch only for the time in which it has listened. @param {Span} span @param {Run} run */
function silence({ start, heard = start }, { now, listeningSince = now }) {
  const quiet = now - Math.max(heard, listeningSince);
  if (!live || quiet < SILENCE) return "";
  if (listeningSince - heard < 1000) return `has been silent for ${seconds(quiet)}`;
  return `was called ${seconds(now - start)} ago, and has been silent for at least ${seconds(quiet)}`;
}

/** @param {Span} span @param {Run} run @returns {Notice} */
function ofEffect({ id, name, state, output, failure, task, events }, run) {
  /** @param {string} tone @param {string} text */
  const notice = (tone, text) => ({ key: id, tone, text: `“${name}” ${text}` });
  if (state === "completed")
    return notice("info", `had begun, and went through all the same. Its result: ${brief(output ?? null)}`);
  if (state === "failed") return notice("bad", `had begun, and then failed: ${failure?.message}`);
  const isCutShort = ["action.canceled", "action.failed"].includes(events.at(-1)?.type ?? "");
  const waits = !run.isOver && !isCutShort && run.tree?.unfinished.has(task.taskId ?? "");
  return notice("warn", `had begun, and may have happened. ${waits ? "Waiting for its result." : "No result came."}`);
}

/** @param {number} ms */
const seconds = (ms) => duration(Math.ceil(ms / 1000) * 1000);
/** @param {string} text */
const sentence = (text) => (/[.!?…]$/.test(brief(text)) ? brief(text) : `${brief(text)}.`);

/** The whole is in the run's timeline. @param {unknown} value */
function brief(value) {
  const text = asText(value).trim();
  return text.length > 400 ? `${text.slice(0, 400)}…` : text;
}
