// What was typed and not yet sent outlasts a change of page and a reload, for as long as its tab is open.

/** @param {string} key @returns {any} */
export function recallUnsent(key) {
  try {
    return JSON.parse(sessionStorage.getItem(`protolink.unsent.${key}`) ?? "null");
  } catch {
    return null;
  }
}

/** @param {string} key @param {unknown} [value] With none, it is forgotten. */
export function keepUnsent(key, value) {
  try {
    if (value) sessionStorage.setItem(`protolink.unsent.${key}`, JSON.stringify(value));
    else sessionStorage.removeItem(`protolink.unsent.${key}`);
  } catch {
    // A browser may refuse storage. The page works without.
  }
}
