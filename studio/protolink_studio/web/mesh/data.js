// The mesh's data, from the server or, in the static file, from its snapshot.

import { ApiError, api } from "../shell/api.js";
import { boot } from "../shell/boot.js";
import { parseJson } from "../ui/json.js";
import { fromSnapshot } from "./snapshot.js";

/** Whether the mesh can change, and be acted on. */
export const live = boot.features.includes("mesh");

/** @param {string} name @param {Record<string, string>} [query] @param {AbortSignal} [signal] @returns {Promise<any>} */
export async function read(name, query = {}, signal) {
  if (live) return api(`mesh/${name}?${new URLSearchParams(query)}`, undefined, signal, parseJson);
  if (!boot.snapshot?.status) throw new ApiError("This page was opened without a bus.", { code: "not_found" });
  const found = fromSnapshot(name, query);
  if (!found) throw new ApiError("The snapshot does not hold this.", { code: "not_found" });
  return found;
}

/** @param {"chat" | "cancel" | "answer"} name @param {unknown} body */
export const write = (name, body) => api(`mesh/${name}`, body);

/**
 * Call `load` now, and again after each pause for as long as the page is in sight. A slow load earns a longer pause.
 * @param {AbortSignal} signal @param {number} pause In milliseconds.
 * @param {() => Promise<unknown>} load @param {(error: any) => void} [onError]
 * @returns {() => void} Loads again without waiting for the pause.
 */
export function poll(signal, pause, load, onError) {
  let [timer, busy, wanted] = [0, false, false];
  async function again() {
    clearTimeout(timer);
    wanted = busy;
    if (busy || signal.aborted) return;
    busy = true;
    const start = performance.now();
    await load().catch((error) => {
      if (!signal.aborted) onError?.(error);
      if (!signal.aborted && !(error instanceof ApiError)) reportError(error);
    });
    busy = false;
    const rest = Math.max(pause, 3 * (performance.now() - start));
    if (live) timer = setTimeout(() => (wanted || !document.hidden) && again(), wanted ? 50 : rest);
  }
  document.addEventListener("visibilitychange", () => document.hidden || again(), { signal });
  again();
  return again;
}
