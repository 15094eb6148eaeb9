// The browser's list of its own conversations. With their tasks' ids, it finds old turns with no search.

import { href, withChoices } from "../shell/router.js";
import { recall, remember } from "../shell/storage.js";

/** @typedef {{id: string, agent: string, tenant?: string, title: string, turns: string[]}} Conversation */

const KEPT = 100;

/** The latest first. @returns {Conversation[]} */
export const conversations = () => recall("chats") ?? [];

/** Its title is the prompt of its first turn. @param {string} firstTurn */
export function forgetConversation(firstTurn) {
  remember(
    "chats",
    conversations().filter(({ turns }) => turns[0] !== firstTurn),
  );
}

export const newId = () =>
  [...crypto.getRandomValues(new Uint32Array(3))].map((each) => each.toString(16).padStart(8, "0")).join("");

/** With no `id`, that of a new conversation. @param {string} agent @param {string} id @param {string} [tenant] */
export const chatAddress = (agent, id, tenant = "") =>
  withChoices(href("chat", ...[agent, id].filter(Boolean)), [["tenant", tenant]]);

/** Two tenants' equal ids are two conversations. @param {string} id @param {string} tenant */
export const isNamed = (id, tenant) => (/** @type {Conversation} */ each) =>
  each.id === id && (each.tenant ?? "") === tenant;

/** @param {{agent: string, session_id: string, tenant: string}} where @param {string} turn A task's id. @param {string} prompt */
export function addTurn({ agent, session_id: id, tenant }, turn, prompt) {
  const all = conversations();
  const known = all.find(isNamed(id, tenant));
  const { title = prompt.slice(0, 60), turns = [] } = known ?? {};
  const others = all.filter((each) => each !== known);
  remember("chats", [{ id, agent, tenant, title, turns: [...new Set([...turns, turn])] }, ...others].slice(0, KEPT));
}
