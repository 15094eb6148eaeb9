/** @import { Blueprint, Selection } from "./types.js" */

const MAX_STEPS = 200;

/** The blueprint, its history and the selection. Fires "change" and "select". */
export class Store extends EventTarget {
  /** @type {Blueprint[]} */ #past = [];
  /** @type {Blueprint[]} */ #future = [];
  /** @type {string | undefined} */ #gesture;
  /** @type {Selection} */ selection = null;

  /** @param {Blueprint} blueprint */
  constructor(blueprint) {
    super();
    this.blueprint = blueprint;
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
  edit(change, gesture) {
    const next = structuredClone(this.blueprint);
    const result = change(next);
    if (JSON.stringify(next) === JSON.stringify(this.blueprint)) return result;
    if (!gesture || gesture !== this.#gesture) this.#past = [...this.#past.slice(1 - MAX_STEPS), this.blueprint];
    this.#future = [];
    this.#show(next, gesture);
    return result;
  }

  /** @param {Blueprint} blueprint */
  replace(blueprint) {
    this.select(null);
    this.edit((current) => Object.assign(current, structuredClone(blueprint)));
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

  /** @param {Blueprint[]} from @param {Blueprint[]} to */
  #step(from, to) {
    const blueprint = from.pop();
    if (!blueprint) return;
    to.push(this.blueprint);
    this.#show(blueprint);
  }

  /** @param {Blueprint} blueprint @param {string} [gesture] */
  #show(blueprint, gesture) {
    this.blueprint = blueprint;
    this.#gesture = gesture;
    if (!this.node && !this.edge) this.select(null);
    this.dispatchEvent(new Event("change"));
  }
}
