import { h, sync } from "../ui/dom.js";
import { RequestCard } from "./request.js";

/** @import { Request } from "./types.js" */

/** So that a page which is left open does not grow for ever. */
const ANSWERED_KEPT = 100;

/** Requests in the order in which they came. Those that are answered stay until the page is left. */
export class RequestList {
  element = h("div", { class: "stack" });
  /** @type {Map<string, RequestCard>} */ #cards = new Map();

  /** @param {() => void} onAnswer @param {{links?: boolean}} [options] */
  constructor(onAnswer, { links = false } = {}) {
    this.onAnswer = onAnswer;
    this.links = links;
  }

  /** @param {Request[]} open @param {string[]} [elsewhere] The ids of open ones that do not belong in this list. */
  show(open, elsewhere = []) {
    const [cards, ids] = [this.#cards, new Set(open.map(({ id }) => id))];
    for (const id of elsewhere) cards.delete(id);
    for (const request of open)
      if (cards.has(request.id)) cards.get(request.id)?.showGroup(request);
      else cards.set(request.id, new RequestCard(request, this.onAnswer, this.links));
    for (const card of cards.values()) card.update(ids.has(card.id));
    const answered = [...cards.values()].filter((card) => card.isAnswered && !ids.has(card.id));
    for (const { id } of answered.slice(0, -ANSWERED_KEPT)) cards.delete(id);
    sync(
      this.element,
      [...cards.values()],
      ({ id }) => id,
      ({ element }) => element,
      () => "",
    );
  }
}
