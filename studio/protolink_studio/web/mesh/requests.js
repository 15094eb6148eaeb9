import { h, sync } from "../ui/dom.js";
import { whenDeleted } from "./deleted.js";
import { RequestCard } from "./request.js";

/** @import { Request } from "./types.js" */

/** So that a page which is left open does not grow for ever. */
const ANSWERED_KEPT = 100;

/** Requests in the order in which they came. Those that are answered stay until the page is left. */
export class RequestList {
  element = h("div", { class: "stack" });
  /** @type {Map<string, RequestCard>} */ #cards = new Map();
  /** Ends the watch on each card's task. @type {Map<string, AbortController>} */ #watches = new Map();

  /** @param {() => void} onAnswer @param {AbortSignal} signal @param {{links?: boolean}} [options] */
  constructor(onAnswer, signal, { links = false } = {}) {
    this.onAnswer = onAnswer;
    this.signal = signal;
    this.links = links;
  }

  /** @param {Request[]} open @param {string[]} [elsewhere] The ids of open ones that do not belong in this list. */
  show(open, elsewhere = []) {
    const [cards, ids] = [this.#cards, new Set(open.map(({ id }) => id))];
    for (const id of elsewhere) this.#remove(id);
    for (const request of open)
      if (cards.has(request.id)) cards.get(request.id)?.showGroup(request);
      else this.#add(request);
    for (const card of cards.values()) card.update(ids.has(card.id));
    const answered = [...cards.values()].filter((card) => card.isAnswered && !ids.has(card.id));
    for (const { id } of answered.slice(0, -ANSWERED_KEPT)) this.#remove(id);
    this.#draw();
  }

  /** @param {Request} request */
  #add(request) {
    const watch = new AbortController();
    this.#cards.set(request.id, new RequestCard(request, this.onAnswer, this.links));
    this.#watches.set(request.id, watch);
    whenDeleted(request.task_id, AbortSignal.any([this.signal, watch.signal]), () => {
      this.#remove(request.id);
      this.#draw();
    });
  }

  /** @param {string} id */
  #remove(id) {
    this.#watches.get(id)?.abort();
    this.#watches.delete(id);
    this.#cards.delete(id);
  }

  #draw() {
    sync(
      this.element,
      [...this.#cards.values()],
      ({ id }) => id,
      ({ element }) => element,
      () => "",
    );
  }
}
