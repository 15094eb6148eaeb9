// The tables of secrets.py, applied before anything enters the document. So drafts and exports never hold a secret.
import { inOrder } from "../../ui/ordered.js";
import { catalog, isObject } from "./schema.js";

const { keys, names, variable, shape, rules } = catalog.secrets;
const [NAMES, VARIABLE, SHAPE] = [names, variable, shape].map((text) => new RegExp(text));
const RULES = rules.map(({ place, text, flags, what }) => ({
  place: new RegExp(place),
  text: new RegExp(text, `g${flags}`),
  what,
}));

/** @typedef {(string | number)[]} Place */

/**
 * A copy of `value` without its secrets. `removed` gets a few words on each, which never repeat it.
 * @param {any} value @param {Place} at Its place in the blueprint. @param {string[]} removed
 * @returns {any}
 */
export function withoutSecrets(value, at, removed) {
  if (at.length > catalog.limits.depth)
    throw new Error(`The JSON is nested more than ${catalog.limits.depth} levels deep.`);
  if (typeof value === "string") return cleanText(value, at, removed);
  if (Array.isArray(value)) return value.map((item, index) => withoutSecrets(item, [...at, index], removed));
  if (!isObject(value)) return value;
  const kept = Object.entries(value).flatMap(([key, item]) => {
    if (SHAPE.test(key) || isSecret(key, item, at)) {
      removed.push(SHAPE.test(key) ? "a name that is a key" : key);
      return [];
    }
    const clean = withoutSecrets(item, [...at, key], removed);
    return clean === "" && item !== "" ? [] : [[key, clean]];
  });
  return inOrder(kept);
}

/** For text that is not yet JSON: any word may be a name, and the next one its value. @param {string} text @param {Place} at */
export function mayHoldSecret(text, at) {
  /** @type {string[]} */
  const found = [];
  for (const piece of [text, ...text.split(/[\s"'“”‘’`]+/)]) withoutSecrets({ piece }, at, found);
  const words = text.match(/[\w-]+/g) ?? [];
  for (const [index, word] of words.entries()) withoutSecrets({ [words[index - 1] ?? "first"]: word }, at, found);
  return found.length > 0 || /bearer\s/i.test(text);
}

/** @param {string} text */
export const maskKeys = (text) => text.replace(new RegExp(SHAPE, "g"), "***");

/** @param {string} text @param {Place} at @param {string[]} removed @returns {string} */
function cleanText(text, at, removed) {
  const path = at.map((step) => plain(String(step))).join("/");
  const rule = RULES.find((each) => each.place.test(path) && text.search(each.text) >= 0);
  if (!rule) return text;
  removed.push(`${rule.what} in ${at.findLast((step) => typeof step === "string")}`);
  const rest = text.replace(rule.text, "$1");
  // A query that lost its first part begins at the next.
  return cleanText(text.includes("?") && !rest.includes("?") ? rest.replace("&", "?") : rest, at, removed);
}

/** @param {string} key */
const plain = (key) =>
  key
    .replace(/([a-z])([A-Z])/g, "$1_$2")
    .toLowerCase()
    .replace(/[^a-z0-9]+/g, "_")
    .replace(/^_|_$/g, "");

/** @param {string} key @param {any} item @param {Place} at */
function isSecret(key, item, at) {
  if (item === null || item === "") return false;
  const name = plain(key);
  if (!NAMES.test(at.join("/"))) {
    return keys.includes(name) || (name.endsWith("_env") && !(typeof item === "string" && VARIABLE.test(item)));
  }
  const isValue = typeof item === "string" && at[3] !== "rules" && at[3] !== "advanced";
  return keys.includes(name) && (isValue || Boolean(item.default || item.const));
}
