// A task tree as spans: a fold over its events.

import { gist } from "../ui/format.js";

/** @import { Artifact, Batch, Budget, Failure, Request, RunEvent, Task } from "./types.js" */

/** @type {Record<string, string>} */
const ENDINGS = {
  "action.completed": "completed",
  "llm.call.completed": "completed",
  "step.completed": "completed",
  "timer.fired": "completed",
  "action.failed": "failed",
  "llm.call.failed": "failed",
  "action.denied": "denied",
  "action.canceled": "canceled",
  "request.withdrawn": "canceled",
};
/** @type {Record<string, Span["kind"]>} */
const ACTIONS = { "tool.call": "tool", "agent.call": "agent" };
/** @type {Record<string, string>} */
const HOOKED = {
  before_model: "the request",
  after_model: "the reply",
  before_tool: "the arguments",
  after_tool: "the result",
};
const REQUESTS = { approval: "Approval", question: "Question", outcome: "Outcome unknown" };

/** @param {string} [state] */
export const hasEnded = (state = "submitted") => !["submitted", "working", "input-required"].includes(state);

/** A task, a step of one, or a note on either. A delegation and the task that it starts are one span. */
export class Span {
  /** @type {Span[]} */ children = [];
  /** @type {RunEvent[]} */ events = [];
  /** @type {number | undefined} */ end;
  /** A prompt's parts, a call's arguments or a note's text. @type {any} */ input;
  /** A call's arguments before an approver edited them. @type {any} */ requested;
  /** @type {any} */ output;
  /** @type {Failure | undefined} */ failure;
  /** @type {Artifact[]} */ artifacts = [];
  /** @type {Request | undefined} */ request;
  /** @type {Budget | undefined} */ budget;
  /** @type {string | undefined} */ taskId;
  /** @type {string | undefined} */ systemPrompt;
  state = "working";
  /** Whether it has begun, and may change the world. If it is cut short, its state is `unknown`. */
  isEffect = false;
  /** Whether it was under way when its run was canceled, or when its caller stopped waiting for it. */
  isGivenUp = false;
  /** Whether the conversation was handed to it, so that it answers for its parent. */
  answers = false;
  /** Which try at a model call, a tool or a step it is. */
  attempt = 1;
  /** Why the try before it failed. @type {Failure | undefined} */ earlierFailure;
  /** The wait for the try after it. @type {Span | undefined} */ retryWait;
  /** When a model's last token came. @type {number | undefined} */ heard;
  /** When a wait ends. @type {number | undefined} */ due;
  /** What a model has said so far. */
  text = "";
  /** How many characters of that the worker has sent, counted as it counts them. */
  offset = 0;
  /** Its own, with that of all beneath it. */
  usage = { steps: 0, llm_calls: 0, tool_calls: 0, input_tokens: 0, output_tokens: 0 };
  /** Grows with each change. */
  version = 0;

  /** @param {string} id @param {"agent" | "llm" | "tool" | "module" | "clock" | "person" | "restore" | "warning" | "note"} kind @param {string} name @param {number} start @param {Span} [parent] */
  constructor(id, kind, name, start, parent) {
    this.id = id;
    this.kind = kind;
    this.name = name;
    this.start = start;
    this.parent = parent;
    parent?.children.push(this);
  }

  /** The task that it is, or is a step of. @returns {Span} */
  get task() {
    return this.kind === "agent" || !this.parent ? this : this.parent.task;
  }

  /** @param {Partial<Span["usage"]>} usage */
  spend(usage) {
    for (const [name, amount = 0] of Object.entries(usage)) this.usage[/** @type {"steps"} */ (name)] += amount;
    this.parent?.spend(usage);
  }

  /** End it, and what is still open beneath it. @param {string} state @param {number} at */
  close(state, at) {
    const isUnknown = this.isEffect && (state === "canceled" || this.failure?.code === "tool_timeout");
    [this.state, this.end] = [isUnknown ? "unknown" : state, at];
    this.isGivenUp ||= isUnknown;
    this.version++;
    for (const child of this.children) if (child.end === undefined) child.close("canceled", at);
  }

  /** Itself and its descendants, in order. @param {(span: Span) => boolean} [enter] @returns {Generator<{span: Span, depth: number}>} */
  *walk(enter = () => true, depth = 0) {
    yield { span: this, depth };
    if (enter(this)) for (const child of this.children) yield* child.walk(enter, depth + 1);
  }
}

export class Tree {
  /** @type {Map<string, Span>} */ #tasks = new Map();
  /** @type {Map<string, Span>} */ #steps = new Map();
  /** The state of each member of a flow, by name. @type {Map<string, string>} */ members = new Map();
  /** Each run of a flow's map, in the order in which they began. @type {Batch[]} */ batches = [];
  /** The newest of them, by task and path. @type {Map<string, Batch>} */ #newestBatches = new Map();
  /** The ids of the tasks whose end has not been recorded. @type {Set<string>} */ unfinished = new Set();
  /** The effects that are under way, or were given up on. @type {Set<Span>} */ effects = new Set();
  /** The newest try at each model call that has no reply, by its task and scope. @type {Map<string, Span>} */
  modelCalls = new Map();
  /** @type {string | undefined} */ cleanupFailure;
  cursor = "";
  resumes = 0;

  /** @param {Task} task */
  constructor(task) {
    this.root = new Span(task.id, "agent", task.agent, Date.parse(task.created_at));
    Object.assign(this.root, { taskId: task.id, state: "submitted", input: task.messages?.at(-1)?.parts });
    this.root.budget = task.context?.budget;
    this.#tasks.set(task.id, this.root);
    this.unfinished.add(task.id);
    /** The time of the newest event. */
    this.latest = this.root.start;
  }

  /** @param {RunEvent} event */
  add(event) {
    const [task, at] = [this.#tasks.get(event.task_id), Date.parse(event.timestamp)];
    if (!task) return;
    if (event.type === "llm.stream") return this.#stream(event);
    [this.cursor, this.latest] = [event.cursor ?? this.cursor, Math.max(this.latest, at)];
    const span = this.#onTask(task, event, at) ?? this.#onStep(task, event, at) ?? task;
    span.events.push(event);
    span.version++;
    this.#trackEffects(span, event);
    this.#trackModelCalls(span, event);
  }

  /** @param {Span} span @param {RunEvent} event */
  #trackEffects(span, { type, task_id, step, payload }) {
    if (type === "task.canceling" && span === this.root) for (const each of this.effects) each.isGivenUp = true;
    else if (type === "action.started") this.#setEffect(span, !payload.idempotent && !payload.child_id);
    else if (type === "outcome.settled" && payload.answer.verdict === "retry" && span.parent)
      this.#setEffect(span.parent, false);
    else if (type === "action.repeating") {
      // The same call again takes the earlier one's place, and settles it.
      const earlier = this.#steps.get(`${task_id} ${payload.step}`);
      const later = this.#steps.get(`${task_id} ${step?.replace(/\/repeats$/, "")}`);
      if (earlier?.state !== "unknown" || !later) return;
      this.#setEffect(earlier, false);
      this.#setEffect(later, true);
    } else if (span.isEffect && type in ENDINGS) {
      span.isGivenUp ||= Boolean(payload.interrupted);
      if (!span.isGivenUp) this.effects.delete(span);
    }
  }

  /** @param {Span} span @param {boolean} isEffect */
  #setEffect(span, isEffect) {
    span.isEffect = isEffect;
    if (isEffect) this.effects.add(span);
    else this.effects.delete(span);
  }

  /** A retry is a new step in the same scope, after a sleep. @param {Span} span @param {RunEvent} event */
  #trackModelCalls(span, { type, payload }) {
    if (span.kind !== "llm" && span.kind !== "clock") return;
    const scope = span.id.replace(/[^ /]*$/, "");
    const last = this.modelCalls.get(scope);
    const failed = last?.failure?.attributes?.retryable ? last : undefined;
    if (type === "llm.call.started") {
      if (failed?.retryWait) Object.assign(span, { attempt: failed.attempt + 1, earlierFailure: failed.failure });
      else if (payload.backup && last?.failure)
        Object.assign(span, { attempt: last.attempt + 1, earlierFailure: last.failure });
      this.modelCalls.set(scope, span);
    } else if (type === "timer.started" && failed && !failed.retryWait) {
      failed.retryWait = Object.assign(span, { kind: "restore", name: `Wait for attempt ${failed.attempt + 1}` });
    } else if (type === "llm.call.completed") this.modelCalls.delete(scope);
  }

  /** @param {Span} task @param {RunEvent} event @param {number} at */
  #onTask(task, event, at) {
    const { type, payload } = event;
    if (type === "task.status") this.#status(task, event, at);
    else if (type === "task.artifact") task.artifacts.push(payload.artifact);
    else if (type === "artifact.withdrawn")
      task.artifacts = task.artifacts.filter(({ id }) => id !== payload.artifact_id);
    else if (type === "context.prepared") task.systemPrompt = payload.result?.system;
    else if (type === "task.resumed") {
      this.resumes++;
      const name = payload.reason === "crash" ? "Resumed after a crash" : "Resumed";
      return this.#note(task, event, at, "restore", name, `on ${payload.replica}`);
    } else if (type.startsWith("budget.")) {
      const owner = this.#tasks.get(payload.budget_of);
      if (owner) owner.budget = { ...owner.budget, [payload.limit]: payload.maximum };
      const name = type === "budget.exceeded" ? "Budget spent" : "Budget nearly spent";
      return this.#note(task, event, at, "warning", name, `${payload.limit}: ${payload.used} of ${payload.maximum}`);
    } else if (type === "task.progress") return this.#note(task, event, at, "note", "Progress", payload.message);
    else if (type === "task.held") return this.#note(task, event, at, "clock", "Held back", payload.reason);
    else if (type === "task.admitted") return this.#note(task, event, at, "note", "Let in", "");
    else if (type === "middleware.applied") return this.#hooked(task, event, at);
    else if (type === "action.retrying") return this.#retrying(task, event, at);
    else if (type === "llm.call.failed" && payload.failure.code === "held_back")
      return this.#note(task, event, at, "restore", "Model skipped", payload.failure.message);
    else if (type.endsWith(".blocked")) return this.#note(task, event, at, "warning", "Blocked", payload.reason);
    else if (type === "conversation.handed_off")
      return this.#note(task, event, at, "note", "Hand-off", `${payload.by} to ${payload.to}`);
    else if (type === "conversation.steered")
      return this.#note(task, event, at, "note", "Steered", payload.task.messages.at(-1).parts[0]?.content);
    else if (type === "workflow.routed") return this.#note(task, event, at, "note", "Route", payload.route_key);
    else if (type === "workflow.progress") this.#progress(task, event);
    else if (type === "workflow.node.retrying")
      return this.#note(task, event, at, "restore", `Retry of ${payload.name}`, payload.error);
    else if (type.startsWith("workflow.node."))
      this.members.set(payload.name, type.split(".")[2].replace("started", "working"));
    else return undefined;
    return task;
  }

  /**
   * The maps at one path run one after another, and each begins by reporting nothing done.
   * @param {Span} task @param {RunEvent} event
   */
  #progress(task, { task_id, payload: { path, done, failed, total } }) {
    const key = JSON.stringify([task_id, path]);
    const last = this.#newestBatches.get(key);
    if (last && done + failed > 0) return void Object.assign(last, { done, failed });
    if (last) last.isOver = true;
    const number = (last?.number ?? 0) + 1;
    const name = [task.name, ...path].join(" / ") + (last ? ` #${number}` : "");
    const batch = { name, number, done, failed, total };
    this.batches.push(batch);
    this.#newestBatches.set(key, batch);
  }

  /** @param {Span} task @param {RunEvent} event @param {number} at */
  #hooked(task, event, at) {
    const { hook, name, by, raised } = event.payload;
    const what = raised ? `Stopped at ${name}` : `Changed ${HOOKED[hook]}`;
    return this.#note(task, event, at, raised ? "warning" : "note", `${by.join(", ")}: ${hook}`, what);
  }

  /** @param {Span} task @param {RunEvent} event @param {number} at */
  #retrying(task, event, at) {
    const { attempt, failure, due } = event.payload;
    const text = `${failure.message || failure.code} (next at ${new Date(due).toLocaleString()})`;
    const note = this.#note(task, event, at, "restore", `Attempt ${attempt} failed`, text);
    if (note.parent && note.parent !== task) note.parent.attempt = attempt + 1;
    return note;
  }

  /** @param {Span} task @param {RunEvent} event @param {number} at */
  #status(task, { task_id, payload, final }, at) {
    [task.state, task.start] = [payload.state, Math.min(task.start, at)];
    /** @type {Task["context"]} */
    const context = payload.submission?.task.context;
    for (const { task_id, budget } of context?.limits ?? []) {
      const owner = this.#tasks.get(task_id);
      if (owner && budget) owner.budget = tightest(owner.budget, budget);
    }
    if (!final) return;
    this.unfinished.delete(task_id);
    this.cleanupFailure ??= payload.cleanup_failure;
    task.failure = payload.failure;
    task.close(payload.state, at);
  }

  /** @param {Span} task @param {RunEvent} event @param {number} at */
  #onStep(task, event, at) {
    const { type, payload, task_id } = event;
    // A timer's start has a key of its own, inside the step that ends with it.
    const key = (type === "timer.started" ? event.step?.replace(/\/timer$/, "") : event.step) ?? "";
    let span = this.#steps.get(`${task_id} ${key}`);
    /** @param {Span["kind"]} kind @param {string} name @param {unknown} [input] */
    const open = (kind, name, input) => {
      const made = span ?? new Span(`${task_id} ${key}`, kind, name, at, this.#enclosing(task, key));
      this.#steps.set(made.id, Object.assign(made, { input, end: undefined, state: "working" }));
      return made;
    };
    if (type === "action.requested") {
      // A step's arguments are stored only if a person may be asked about it.
      const given = payload.kind === "step" && !payload.capabilities ? undefined : payload.payload;
      return open(ACTIONS[payload.kind] ?? "module", payload.name, payload.kind === "agent.call" ? given.parts : given);
    }
    if (type === "action.edited") {
      const call = this.#enclosing(task, key);
      return Object.assign(call, { requested: call.requested ?? call.input, input: payload.payload });
    }
    if (type === "approval.escalated") return this.#note(task, event, at, "person", "Escalated", `to ${payload.group}`);
    if (type === "timer.started") {
      const due = new Date(payload.due);
      return Object.assign(open("clock", "Sleep", `until ${due.toLocaleString()}`), { due: due.getTime() });
    }
    if (type === "llm.call.started") {
      const name = `${payload.provider}:${payload.model}${payload.backup ? " (backup)" : ""}`;
      span = Object.assign(open("llm", name), { text: "", offset: 0 });
      span.spend({ steps: 1, llm_calls: 1 });
    } else if (payload.request?.kind in REQUESTS) {
      /** @type {Request} */
      const request = payload.request;
      span = open("person", REQUESTS[request.kind], request.prompt ?? request.action?.name);
      Object.assign(span, { request, state: "input-required" });
    } else if (span && type === "action.started") {
      Object.assign(span, { text: "", offset: 0 });
      span.spend({ steps: 1, tool_calls: Number(payload.kind === "tool.call") });
      if (payload.child_id) {
        this.#tasks.set(payload.child_id, Object.assign(span, { taskId: payload.child_id, state: "submitted" }));
        this.unfinished.add(payload.child_id);
        span.answers = Boolean(payload.answers);
      }
    } else if (span?.request && payload.answer) {
      span.output = payload.answer;
      span.close(["deny", "expire"].includes(payload.answer.verdict) ? "denied" : "completed", at);
    } else if (payload.reused && type in ENDINGS) {
      return this.#note(task, event, at, "restore", `Reused ${payload.name}`, gist(payload.result));
    } else if (span && type in ENDINGS) this.#finish(span, event, at);
    return span;
  }

  /** A delegated task's own ending says more than its caller's. @param {Span} span @param {RunEvent} event @param {number} at */
  #finish(span, { type, payload }, at) {
    if (span.taskId && span.end !== undefined) return;
    if (payload.never_began) this.#setEffect(span, false);
    [span.output, span.failure] = [payload.result, payload.failure];
    span.close(ENDINGS[type], at);
    if (payload.usage)
      span.spend({ input_tokens: payload.usage.input_tokens, output_tokens: payload.usage.output_tokens });
    if (type !== "llm.call.completed") return;
    const { message, input_tokens, output_tokens } = payload.result;
    span.text = message.content ?? "";
    span.spend({ input_tokens, output_tokens });
  }

  /** @param {Span} task @param {RunEvent} event @param {number} at @param {Span["kind"]} kind @param {string} name @param {unknown} input */
  #note(task, { task_id, sequence, step }, at, kind, name, input) {
    const note = new Span(`${task_id}:${sequence}`, kind, name, at, this.#enclosing(task, step ?? ""));
    return Object.assign(note, { input, end: at, state: "note" });
  }

  /** The step that a key lies inside, or else the task. @param {Span} task @param {string} key @returns {Span} */
  #enclosing(task, key) {
    const outer = key.slice(0, Math.max(key.lastIndexOf("/"), 0));
    return outer ? (this.#steps.get(`${task.taskId} ${outer}`) ?? this.#enclosing(task, outer)) : task;
  }

  /** Tokens are not stored, so a page that comes late marks the gap. The stored reply then replaces it all. @param {RunEvent} event */
  #stream({ task_id, step, payload }) {
    const span = this.#steps.get(`${task_id} ${step}`);
    if (!span || span.end !== undefined || payload.offset < span.offset) return;
    span.text += (payload.offset > span.offset ? "… " : "") + payload.text;
    span.offset = payload.offset + [...payload.text].length;
    span.heard = Date.now();
    span.version++;
  }
}

/** @param {Budget | undefined} one @param {Budget} other */
function tightest(one, other) {
  const limits = Object.entries(other).map(([name, limit]) => [name, Math.min(limit, one?.[name] ?? limit)]);
  return { ...one, ...Object.fromEntries(limits) };
}
