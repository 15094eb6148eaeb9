// Only a worker writes events. While none is up, they lag behind what people have done to a run.

import { duration } from "../ui/format.js";
import { read } from "./data.js";

/** @import { Span, Tree } from "./tree.js" */
/** @import { Request } from "./types.js" */

/** Close the requests that are answered, so that nothing says that it waits. @param {Tree} tree @param {Request[]} open */
export async function applyAnswers({ root }, open) {
  const asked = [...root.walk()].map(({ span }) => span).filter(({ request, end }) => request && end === undefined);
  const gone = asked.filter(({ request }) => !open.some(({ id }) => id === request?.id));
  await Promise.all(gone.map(applyAnswer));
  const waiting = new Set(
    [...root.walk()].flatMap(({ span }) => (span.request && span.end === undefined ? span.task : [])),
  );
  for (const task of new Set(asked.map((span) => span.task))) {
    const state = waiting.has(task) ? "input-required" : "working";
    if (task.end === undefined && task.state !== state) Object.assign(task, { state, version: task.version + 1 });
  }
}

/** @param {Span} span */
async function applyAnswer(span) {
  const decision = await read("verdict", { id: span.request?.id ?? "" }).catch(() => null); // the next load asks again
  if (!decision || span.end !== undefined) return;
  /** @type {Record<string, string>} */
  const states = { deny: "denied", expire: "denied", withdraw: "canceled" };
  span.output = decision;
  span.close(states[decision.verdict] ?? "completed", Date.parse(decision.decided_at) || span.start);
}

/** When a worker took the run up, which is where the list of runs counts from. @param {Span} root */
export const takenUp = ({ events, start }) => (events.length ? Date.parse(events[0].timestamp) : start);

/** How long a span took, or nothing for a run whose end no worker has recorded. @param {Span} span */
export function took(span) {
  const { parent, start, end = start, events } = span;
  if (parent) return duration(end - start);
  return events.some(({ final }) => final) ? duration(end - takenUp(span)) : "";
}
