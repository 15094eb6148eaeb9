// The browser keeps a draft of each blueprint that was worked on. A tab never writes over what another has saved.
import { recall, remember } from "../../shell/storage.js";
import { toast } from "../../ui/components.js";
import { adopt } from "./import.js";
import { catalog } from "./schema.js";

/** @import { Store } from "./store.js" */
/** @import { Blueprint, Unsaved } from "./types.js" */
/** @typedef {{blueprint: Blueprint, unsaved: Unsaved[]}} Work */
/** @typedef {Work & {id: string, at: number, content: string}} Draft */

const PREFIX = "protolink.drafts.";

const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

/** @param {Work | null} work */
const contentOf = (work) => JSON.stringify([work?.blueprint, work?.unsaved]);

/** Storage may be refused. @template Result @param {() => Result} action */
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

/** The newest first. @returns {Draft[]} */
export function listDrafts() {
  const ids = (attempt(() => Object.keys(localStorage)) ?? []).filter((key) => key.startsWith(PREFIX));
  return ids.flatMap((key) => attempt(() => readDraft(key.slice(PREFIX.length))) ?? []).sort((a, b) => b.at - a.at);
}

/** @param {string} id @returns {Draft} */
function readDraft(id) {
  const stored = recall(`drafts.${id}`);
  return { ...stored, id, content: contentOf(stored), blueprint: adopt(stored.blueprint).blueprint };
}

/** @param {string} id */
export const deleteDraft = (id) => attempt(() => localStorage.removeItem(PREFIX + id));

/** Whether it is more than the starter or an empty canvas. @param {Draft} draft */
export function holdsWork({ blueprint, unsaved }) {
  const starter = JSON.stringify(adopt(catalog.starter).blueprint);
  return unsaved.length > 0 || (blueprint.nodes.length > 0 && JSON.stringify(blueprint) !== starter);
}

/** Take over the single draft of version 0.1.0. @returns {string[]} What had to be left out of it. */
export function upgradeDraft() {
  const old = attempt(() => adopt(recall("draft")));
  if (old && remember(`drafts.${newId()}`, { at: Date.now(), blueprint: old.blueprint, unsaved: [] }))
    localStorage.removeItem("protolink.draft");
  return old?.notes ?? [];
}

/** What this tab last saved, and the file that the server had then. It outlasts a reload. @returns {{id?: string, file?: string}} */
export const lastOfTab = () => attempt(() => JSON.parse(sessionStorage.getItem("protolink.tab") ?? "")) ?? {};

/** Saves each change of a store. */
export class DraftKeeper {
  /** Each of the store's documents has a draft, and knows what that held last. @type {Map<number, {id: string, at: number, content: string}>} */
  #drafts = new Map();
  #kept = true;
  #store;
  #file;

  /** @param {Store} store @param {string} file */
  constructor(store, file) {
    this.#store = store;
    this.#file = file;
  }

  /** The id of the draft that is on the canvas. */
  get current() {
    return this.#drafts.get(this.#store.document)?.id;
  }

  /** Say that the store's document came from this draft. @param {Draft} draft */
  link(draft) {
    this.#drafts.set(this.#store.document, draft);
  }

  start() {
    this.#store.addEventListener("change", () => this.#save(Date.now()));
    addEventListener("storage", () => {
      const own = this.#drafts.get(this.#store.document);
      if (own && own.id === lastOfTab().id && !isIntact(own)) this.#save(own.at);
    });
    addEventListener("beforeunload", (event) => {
      if (!this.#kept || this.#store.unsaved.some(({ secret }) => secret)) event.preventDefault();
    });
  }

  /** @param {number} at */
  #save(at) {
    const { document, blueprint, unsaved } = this.#store;
    const work = { blueprint, unsaved: unsaved.filter(({ secret }) => !secret) };
    const [content, own] = [contentOf(work), this.#drafts.get(document)];
    const intact = own && isIntact(own);
    const id = intact
      ? own.id
      : (listDrafts().find((each) => [each.content, contentOf(each)].includes(content))?.id ?? newId());
    const before = this.#kept;
    this.#kept = remember(`drafts.${id}`, { at, ...work });
    if (!this.#kept) {
      if (before) toast("This browser cannot keep the draft. Export your work, or delete some under Drafts.", "bad");
      return;
    }
    const sharers = [...this.#drafts.values()].filter((each) => each.id === own?.id);
    if (!intact && sharers.length === 1)
      toast("Another tab changed this draft, so each tab now has its own. See Drafts.");
    this.#drafts.set(document, { id, at, content });
    attempt(() => sessionStorage.setItem("protolink.tab", JSON.stringify({ id, file: this.#file })));
  }
}

/** @param {{id: string, content: string}} draft */
const isIntact = ({ id, content }) => contentOf(recall(`drafts.${id}`)) === content;
