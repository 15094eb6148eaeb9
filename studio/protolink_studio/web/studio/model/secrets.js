// The rule of secrets.py, applied before anything enters the document. So drafts and exports never hold a secret.
import { catalog, isObject } from "./schema.js";

const { keys, ...patterns } = catalog.secrets;
const [NAMES, LOGIN, VARIABLE] = [patterns.names, patterns.login, patterns.variable].map((text) => new RegExp(text));

/**
 * A copy of `value` without its secrets, whose keys are added to `removed`.
 * @param {any} value @param {(string | number)[]} at Its place in the blueprint. @param {string[]} removed
 * @returns {any}
 */
export function withoutSecrets(value, at, removed) {
  if (at.length > catalog.limits.depth)
    throw new Error(`The JSON is nested more than ${catalog.limits.depth} levels deep.`);
  if (typeof value === "string" && LOGIN.test(value)) {
    removed.push("a URL's login");
    return value.replace(LOGIN, (start) => start.slice(0, start.indexOf("://") + 3));
  }
  if (Array.isArray(value)) return value.map((item, index) => withoutSecrets(item, [...at, index], removed));
  if (!isObject(value)) return value;
  const kept = Object.entries(value).filter(([key, item]) => !(isSecret(key, item, at) && removed.push(key)));
  return Object.fromEntries(kept.map(([key, item]) => [key, withoutSecrets(item, [...at, key], removed)]));
}

/** @param {string} key @param {any} item @param {(string | number)[]} at */
function isSecret(key, item, at) {
  if (item === null || item === "") return false;
  const name = key
    .toLowerCase()
    .replace(/[^a-z0-9]+/g, "_")
    .replace(/^_|_$/g, "");
  if (!NAMES.test(at.join("/"))) {
    return keys.includes(name) || (name.endsWith("_env") && !(typeof item === "string" && VARIABLE.test(item)));
  }
  const isValue = typeof item === "string" && at[3] !== "rules" && at[3] !== "advanced";
  return keys.includes(name) && (isValue || Boolean(item.default || item.const));
}
