import { ApiError } from "../shell/api.js";
import { boot } from "../shell/boot.js";
import { parseJson } from "../ui/json.js";
import { live, poll, read, write } from "./data.js";
import { whenDeleted } from "./deleted.js";
import { hasEnded, Tree } from "./tree.js";
import { applyAnswers } from "./unrecorded.js";

/** @import { RunEvent, Task } from "./types.js" */

/** The events after which the task itself has more to say. */
const CHANGES_OF_TASK = ["task.canceling", "task.held", "task.admitted"];

/** A task with its descendants, kept up to date across outages until it ends. */
export class Run {
  /** @type {Task | undefined} */ task;
  /** @type {Tree | undefined} */ tree;
  /** Why it could not be read. @type {ApiError | undefined} */ error;
  /** From when it has heard every token. @type {number | undefined} */ listeningSince;
  /** @type {WebSocket | undefined} */ #socket;
  #done = new AbortController();
  #caughtUp = false;
  #timer = 0;

  /** @param {string} id @param {AbortSignal} signal @param {() => void} onChange @param {Record<string, string>} [source] */
  constructor(id, signal, onChange, source = {}) {
    this.id = id;
    this.source = source;
    this.signal = signal;
    this.onChange = onChange;
    signal.addEventListener("abort", () => this.#socket?.close());
    const until = AbortSignal.any([signal, this.#done.signal]);
    // Time passes with no event.
    const ticker = setInterval(() => (until.aborted || !live ? clearInterval(ticker) : this.#changed()), 500);
    this.refresh = poll(
      until,
      2000,
      () => this.#load(),
      (error) => {
        if (error.body?.code === "deleted") return this.#forget();
        this.error = error;
        if (error.body?.code === "not_found") this.#done.abort();
        this.#changed();
      },
    );
    if (!source.archive) whenDeleted(id, signal, () => this.#forget());
  }

  get isDeleted() {
    return this.error?.body?.code === "deleted";
  }

  /** The task knows of cancels and answers that no worker has recorded yet; the events know of an end first. */
  get state() {
    const root = this.tree?.root;
    if (root?.end !== undefined) return root.state;
    const state = this.task?.state ?? "submitted";
    return state === "submitted" && root && root.state !== "submitted" ? "working" : state;
  }

  /** Whether nothing more will be heard of it, or of any task beneath it. */
  get isOver() {
    return this.#done.signal.aborted;
  }

  /** It is canceled, but its code or a descendant's has yet to stop. */
  get isCanceling() {
    return this.state === "canceled" && !this.isOver && Boolean(this.tree?.unfinished.size);
  }

  /** The time as this run's page sees it. */
  get now() {
    const latest = this.tree?.latest ?? 0;
    if (hasEnded(this.state) && !this.isCanceling) return latest;
    return Math.max(live ? Date.now() : Date.parse(boot.snapshot.taken_at), latest);
  }

  get requests() {
    return hasEnded(this.state) ? [] : (this.task?.requests ?? []);
  }

  /** The agents that have unfinished tasks in it, and no worker. */
  get unserved() {
    const down = new Set(this.task?.down);
    if (!down.size || !this.tree) return [];
    const tasks = [...this.tree.root.walk()].filter(({ span }) => span.taskId && span.end === undefined);
    return [...new Set(tasks.map(({ span }) => span.name))].filter((name) => down.has(name));
  }

  /** The newest try at each model call that a worker is still making. */
  get modelCalls() {
    const calls = hasEnded(this.state) ? [] : [...(this.tree?.modelCalls.values() ?? [])];
    return calls.filter(({ task }) => !this.task?.down?.includes(task.name));
  }

  async cancel() {
    await write("cancel", { id: this.id, reason: "It was canceled from the dashboard." });
    this.refresh();
  }

  #forget() {
    this.#done.abort();
    this.#socket?.close();
    [this.task, this.tree, this.error] = [undefined, undefined, new ApiError("It was deleted.", { code: "deleted" })];
    this.#changed();
  }

  async #load() {
    const query = { id: this.id, ...this.source };
    if (this.tree) this.task = await read("task", query, this.signal);
    else {
      const { task, events } = await read("run", query, this.signal);
      [this.task, this.tree] = [task, new Tree(task)];
      for (const event of events) this.tree.add(event);
      // A task is shown as canceled while an effect in its tree may still give a result.
      this.#caughtUp = hasEnded(task.state) && (!this.tree.unfinished.size || !live || "archive" in this.source);
    }
    if (this.tree && live && !hasEnded(this.state)) await applyAnswers(this.tree, this.requests);
    if (this.isDeleted || !this.tree) return this.#forget(); // it happened while this was read
    const { root, latest } = this.tree;
    if (this.#caughtUp && hasEnded(this.task?.state)) {
      if (root.end === undefined) {
        root.failure = this.task?.failure;
        root.close(this.state, latest);
      }
      this.#done.abort();
    } else if (live && !this.#socket && !this.#caughtUp && !this.signal.aborted) this.#follow(this.tree);
    this.error = undefined;
    this.#changed();
  }

  /** @param {Tree} tree */
  #follow(tree) {
    const query = new URLSearchParams({ id: this.id, after: tree.cursor });
    this.#socket = new WebSocket(`${location.origin.replace("http", "ws")}/api/mesh/events?${query}`);
    this.#socket.onopen = () => {
      this.listeningSince = Date.now();
    };
    this.#socket.onmessage = ({ data }) => {
      /** @type {RunEvent} */
      const event = parseJson(data);
      tree.add(event);
      const { type, step, payload } = event;
      if (payload.request_id || payload.answer || CHANGES_OF_TASK.includes(type) || step === "turn") this.refresh();
      this.#changed();
    };
    this.#socket.onclose = ({ code }) => {
      [this.#socket, this.listeningSince, this.#caughtUp] = [undefined, undefined, code === 1000];
      if (this.#caughtUp) this.refresh();
    };
  }

  /** Many events make one drawing. */
  #changed() {
    this.#timer ||= setTimeout(() => {
      this.#timer = 0;
      if (!this.signal.aborted) this.onChange();
    }, 40);
  }
}
