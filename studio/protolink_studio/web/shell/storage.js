// A browser may refuse storage, or run out of it. The page works without.
import { parseInOrder } from "../ui/ordered.js";

/** @param {string} key @returns {any} */
export function recall(key) {
  try {
    return parseInOrder(localStorage.getItem(`protolink.${key}`) ?? "null");
  } catch {
    return null;
  }
}

/** @param {string} key @param {unknown} value @returns {boolean} Whether it was kept. */
export function remember(key, value) {
  try {
    localStorage.setItem(`protolink.${key}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
