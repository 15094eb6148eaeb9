// A page stops reading what has ended, and would go on showing it after an erasure. One request asks for all of it.

import { api } from "../shell/api.js";
import { live, poll } from "./data.js";

/** The most that the server takes. */
const AT_ONCE = 500;

/** @type {Set<{id: string, forget: () => void}>} */
const watchers = new Set();
let isPolling = false;

/** @param {string} taskId @param {AbortSignal} signal @param {() => void} forget Called once, if its tree is deleted. */
export function whenDeleted(taskId, signal, forget) {
  if (!live || signal.aborted) return;
  const watcher = { id: taskId.split("~")[0], forget };
  watchers.add(watcher);
  signal.addEventListener("abort", () => watchers.delete(watcher));
  if (!isPolling) poll(new AbortController().signal, 3000, check);
  isPolling = true;
}

async function check() {
  const all = [...new Set([...watchers].map(({ id }) => id))];
  for (let start = 0; start < all.length; start += AT_ONCE) {
    const deleted = new Set(await api("mesh/deleted", { ids: all.slice(start, start + AT_ONCE) }));
    for (const watcher of [...watchers]) if (deleted.has(watcher.id) && watchers.delete(watcher)) watcher.forget();
  }
}
