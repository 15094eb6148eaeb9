import { copy } from "../../ui/ordered.js";
import { dropStrayTransitions } from "./transitions.js";

/** @import { Blueprint, Selection, Unsaved } from "./types.js" */
/** `document` tells one opened blueprint from another. @typedef {{document: number, blueprint: Blueprint, unsaved: Unsaved[]}} State */

const MAX_STEPS = 200;

/** The blueprint, the text that could not go into it, their history and the selection. Fires "change" and "select". */
export class Store extends EventTarget {
  /** @type {State} */
  #now = { document: 0, blueprint: { version: 1, project: {}, nodes: [], edges: [] }, unsaved: [] };
  /** @type {State[]} */ #past = [];
  /** @type {State[]} */ #future = [];
  /** @type {string | undefined} */ #gesture;
  #opened = 0;
  /** @type {Selection} */ selection = null;

  get document() {
    return this.#now.document;
  }

  get blueprint() {
    return this.#now.blueprint;
  }

  get unsaved() {
    return this.#now.unsaved;
  }

  get canUndo() {
    return this.#past.length > 0;
  }

  get canRedo() {
    return this.#future.length > 0;
  }

  get node() {
    return this.blueprint.nodes.find(({ id }) => this.selection?.type === "node" && id === this.selection.id);
  }

  get edge() {
    return this.blueprint.edges.find(({ id }) => this.selection?.type === "edge" && id === this.selection.id);
  }

  /**
   * Change a copy of the blueprint. Edits in a row with one `gesture`, such as typing in a field, are one undo step.
   * @template Result @param {(blueprint: Blueprint) => Result} change @param {string} [gesture]
   */
  edit(change, gesture, unsaved = this.unsaved) {
    const blueprint = copy(this.blueprint);
    const result = change(blueprint);
    dropStrayTransitions(this.blueprint, blueprint);
    const stays = (/** @type {Unsaved} */ { owner }) =>
      !owner || blueprint[`${owner.type}s`].some(({ id }) => id === owner.id);
    const next = { document: this.document, blueprint, unsaved: unsaved.filter(stays) };
    if (JSON.stringify(next) !== JSON.stringify(this.#now)) this.#advance(next, gesture);
    return result;
  }

  /** Begin on another blueprint. Undo leads back to this one. @param {Blueprint} blueprint @param {Unsaved[]} [unsaved] */
  open(blueprint, unsaved = []) {
    this.select(null);
    this.#advance({ document: ++this.#opened, blueprint: copy(blueprint), unsaved });
  }

  undo() {
    this.#step(this.#past, this.#future);
  }

  redo() {
    this.#step(this.#future, this.#past);
  }

  /** @param {Selection} selection */
  select(selection) {
    if (selection?.id === this.selection?.id && selection?.type === this.selection?.type) return;
    this.selection = selection;
    this.#gesture = undefined;
    this.dispatchEvent(new Event("select"));
  }

  /** @param {State} next @param {string} [gesture] */
  #advance(next, gesture) {
    const isStep = this.document > 0 && (!gesture || gesture !== this.#gesture);
    if (isStep) this.#past = [...this.#past.slice(1 - MAX_STEPS), this.#now];
    this.#future = [];
    this.#show(next, gesture);
  }

  /** @param {State[]} from @param {State[]} to */
  #step(from, to) {
    const state = from.pop();
    if (!state) return;
    to.push(this.#now);
    this.#show(state);
  }

  /** @param {State} state @param {string} [gesture] */
  #show(state, gesture) {
    [this.#now, this.#gesture] = [state, gesture];
    if (!this.node && !this.edge) this.select(null);
    this.dispatchEvent(new Event("change"));
  }
}
