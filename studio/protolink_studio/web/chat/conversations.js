// The browser's list of its own conversations. With their tasks' ids, it finds old turns with no search.

import { recall, remember } from "../shell/storage.js";

/** @typedef {{id: string, agent: string, title: string, turns: string[]}} Conversation */

const KEPT = 100;

/** The latest first. @returns {Conversation[]} */
export const conversations = () => recall("chats") ?? [];

export const newId = () =>
  [...crypto.getRandomValues(new Uint32Array(3))].map((each) => each.toString(16).padStart(8, "0")).join("");

/** @param {string} id @param {string} agent @param {string} turn A task's id. @param {string} prompt */
export function addTurn(id, agent, turn, prompt) {
  const all = conversations();
  const { title = prompt.slice(0, 60), turns = [] } = all.find((each) => each.id === id) ?? {};
  const others = all.filter((each) => each.id !== id);
  remember("chats", [{ id, agent, title, turns: [...new Set([...turns, turn])] }, ...others].slice(0, KEPT));
}
