import { parseInOrder } from "../../ui/ordered.js";

/** JSON that a person typed. `JSON.parse` alone would drop the first of two equal keys. @param {string} text */
export function parseTyped(text) {
  const value = parseInOrder(text);
  /** @type {Set<string>[]} */
  const objects = [];
  for (const [token, string, colon] of text.matchAll(/("(?:[^"\\]|\\.)*")\s*(:)?|[{}]/g)) {
    if (token === "{") objects.push(new Set());
    else if (token === "}") objects.pop();
    else if (colon) {
      const [key, seen] = [JSON.parse(string), objects[objects.length - 1]];
      if (seen.has(key)) throw new Error(`The key '${key.slice(0, 100)}' stands twice in one object.`);
      seen.add(key);
    }
  }
  return value;
}

/** The keys of the numbers that are too long for a browser, each with what became of it. @param {unknown} json */
export function rounded(json) {
  /** @type {[string, number][]} */
  const found = [];
  JSON.stringify(json, (key, value) => {
    if (typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER) found.push([key, value]);
    return value;
  });
  return found;
}
