// One conversation. Its turns come from the bus, so any browser shows the same.

import { poll, read, write } from "../mesh/data.js";
import { button, emptyState } from "../ui/components.js";
import { fill, h, sync } from "../ui/dom.js";
import { moment } from "../ui/format.js";
import { scrollToEnd } from "../ui/steady.js";
import { composer } from "./composer.js";
import { addTurn, chatAddress, conversations, forgetConversation, isNamed, newId } from "./conversations.js";
import { chatTurn, rememberedTurn } from "./turn.js";

/** @import { Run } from "../mesh/run.js" */
/** @import { Remembered, Summary } from "../mesh/types.js" */

/** `at` is when it was sent, as far as that is known before its task is read. */
/** @typedef {{id: string, at: number, remembered?: Remembered, hasExpired?: boolean, isDeleted?: boolean, isOpened?: boolean}} Turn */

/** Each turn in view reads its run, so a long conversation opens at its end. */
const AT_ONCE = 20;
const STEER = "A message reaches the turn that runs or waits, and does not queue behind it.";

/** @param {Turn} turn */
const fromMemory = (turn) => turn.hasExpired && turn.remembered;

export class Conversation {
  /** @type {Map<string, Turn>} */ #turns = new Map();
  #limit = AT_ONCE;
  #follows = true;
  /** The stored tasks are searched back to `#before`, and watched from `#since`. */
  #before = "";
  #since = "";
  #recalling = 0;
  #needsMemory = false;
  #recallNow = () => {};
  #steers = h("input", { type: "checkbox" });
  #list = h("div", { class: "turns" });
  #reached = h("span", { class: "muted", role: "status" });
  #earlier = button("Show earlier turns", () => this.#showEarlier());
  #top = h("div", { class: "earlier row", hidden: true }, this.#reached, this.#earlier);
  #hint = h("div", { class: "hint" });
  #scroller = h("div", { class: "transcript" }, this.#top, this.#hint, this.#list);

  /** @param {string} agent @param {string | undefined} id Its session's. @param {string} tenant @param {AbortSignal} signal @param {() => void} onTurn */
  constructor(agent, id, tenant, signal, onTurn) {
    this.query = { agent, session_id: id ?? `chat-${newId()}`, tenant };
    this.signal = signal;
    this.onTurn = onTurn;
    this.isNew = !id;
    const place = () => chatAddress(agent, this.isNew ? "" : this.query.session_id, tenant);
    const steer = h("label", { class: "steer row muted", title: STEER }, this.#steers, "Steer");
    const box = composer(`Message ${agent}`, (prompt, turn) => this.#send(prompt, turn), place, steer);
    this.elements = [this.#scroller, box.element];
    this.#followTheEnd();
    if (!id) {
      this.#invite();
      return;
    }
    for (const turn of conversations().find(isNamed(id, tenant))?.turns ?? []) this.#add(turn, 0);
    this.#draw();
    this.#watch();
  }

  /** @param {string} prompt @param {string} id */
  async #send(prompt, id) {
    const { agent, session_id, tenant } = this.query;
    const if_busy = this.#steers.checked ? "steer" : "queue";
    const { id: turn } = await write("chat", { agent, prompt, id, session_id, tenant: tenant || null, if_busy });
    addTurn(this.query, turn, prompt);
    if (this.signal.aborted) return;
    history.replaceState(null, "", chatAddress(agent, session_id, tenant));
    this.#add(turn, Number.MAX_SAFE_INTEGER);
    this.#follows = true;
    this.#draw();
    if (this.isNew) this.#watch(new Date(Date.now() - 60_000).toISOString());
    this.isNew = false;
    this.onTurn();
  }

  /** Read the turns so far, unless there are none from before `since`, and then those that others send. */
  #watch(since = "") {
    this.#since = since;
    this.#needsMemory = !since;
    this.#recallNow = poll(this.signal, 3000, () => this.#recall());
    const load = async () => {
      const isFirst = !this.#since;
      const page = await this.#search({ since: this.#since });
      this.#since = page.since;
      if (isFirst || page.next) this.#searchedTo(page);
      if (!this.#turns.size) this.#invite();
      this.#draw();
    };
    poll(this.signal, 2000, load, ({ message }) => {
      if (!this.#turns.size) fill(this.#hint, emptyState("warning", "This conversation cannot be shown", message));
    });
  }

  /** No task tells when a turn that is shown from memory is erased, so the memory is read for as long as one is. */
  async #recall() {
    if (!this.#needsMemory && ![...this.#turns.values()].some(fromMemory)) return;
    this.#needsMemory = false;
    /** An agent with a storage of its own answers only while it is up, and its tasks tell enough. @type {Remembered[] | null} */
    const memory = await read("memory", this.query, this.signal).catch(() => null);
    if (!memory) return this.#draw();
    const kept = new Set(memory.map(({ id }) => id));
    for (const turn of this.#turns.values()) {
      if (!turn.remembered || kept.has(turn.id)) continue;
      turn.remembered = undefined;
      if (!turn.hasExpired) continue;
      forgetConversation(turn.id);
      this.onTurn();
    }
    for (const turn of memory) this.#add(turn.id, Date.parse(turn.created_at ?? "") || 0).remembered = turn;
    this.#draw();
  }

  /** @param {Record<string, string>} bounds */
  async #search(bounds) {
    /** @type {{runs: Summary[], next: string | null, searched_to: string | null, since: string}} */
    const page = await read("turns", { ...this.query, ...bounds }, this.signal);
    for (const { id, created_at } of page.runs.toReversed()) this.#add(id, Date.parse(created_at));
    return page;
  }

  /** @param {{next: string | null, searched_to: string | null}} page */
  #searchedTo({ next, searched_to }) {
    this.#before = next ?? "";
    fill(this.#reached, searched_to && `Searched back to ${moment(searched_to)}.`);
  }

  async #showEarlier() {
    this.#follows = false;
    this.#limit += AT_ONCE;
    if (this.#before) this.#searchedTo(await this.#search({ before: this.#before }));
    this.#draw();
  }

  /** @param {string} id @param {number} at */
  #add(id, at) {
    const turn = this.#turns.get(id) ?? { id, at };
    turn.at ||= at;
    this.#turns.set(id, turn);
    return turn;
  }

  #invite() {
    const how = "Its calls and delegations show as they happen. You can leave and come back.";
    fill(this.#hint, emptyState("chat", `Ask ${this.query.agent}`, how));
  }

  #draw() {
    const all = [...this.#turns.values()].sort((one, other) => one.at - other.at);
    for (const turn of all.slice(-this.#limit)) turn.isOpened = true;
    const shown = all.filter(({ isOpened }) => isOpened);
    this.#hint.hidden = all.length > 0;
    this.#top.hidden = !this.#before && shown.length === all.length;
    /** @param {Turn} turn */
    const create = (turn) => {
      const remembered = fromMemory(turn);
      if (remembered) return rememberedTurn(remembered);
      return chatTurn(turn.id, this.signal, (draw, run) => {
        draw();
        this.#learn(turn, run);
      });
    };
    sync(
      this.#list,
      shown,
      ({ id }) => id,
      create,
      (turn) => String(Boolean(fromMemory(turn))),
    );
  }

  /** @param {Turn} turn @param {Run} run */
  #learn(turn, { task, error, isDeleted }) {
    if (isDeleted) return this.#forget(turn);
    const at = task ? Date.parse(task.created_at) : turn.at;
    const hasExpired = !task && error?.body?.code === "not_found";
    const ahead = task?.behind && !this.#turns.has(task.behind.id) && this.#add(task.behind.id, at - 1);
    if (at === turn.at && hasExpired === Boolean(turn.hasExpired) && !ahead) return;
    Object.assign(turn, { at, hasExpired });
    this.#draw();
  }

  /** An erasure takes the agent's memory too, and deleting one task does not. @param {Turn} turn */
  #forget(turn) {
    if (turn.isDeleted) return;
    Object.assign(turn, { isDeleted: true, hasExpired: true });
    for (const each of this.#turns.values()) each.remembered = undefined;
    this.#needsMemory = true;
    clearTimeout(this.#recalling);
    this.#recalling = setTimeout(this.#recallNow, 250); // once, for all the turns that went together
  }

  /** Keep the newest text in view, unless the reader has scrolled up or is about to answer a request. */
  #followTheEnd() {
    const scroller = this.#scroller;
    let top = 0;
    scroller.addEventListener("scroll", () => {
      const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
      if (isAtEnd || scroller.scrollTop < top) this.#follows = isAtEnd;
      top = scroller.scrollTop;
    });
    const growth = new ResizeObserver(() => {
      const isDeciding = scroller.querySelector(".request:hover") && scroller.querySelector(".request:not(.answered)");
      if (this.#follows && !isDeciding) scrollToEnd(scroller);
    });
    for (const element of [this.#list, scroller]) growth.observe(element);
    this.signal.addEventListener("abort", () => growth.disconnect());
  }
}
