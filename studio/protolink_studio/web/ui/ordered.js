// JavaScript puts keys such as "404" first. In a blueprint the order counts: a mock takes the first keyword that fits.

/** `Object.fromEntries`, but the keys stay in order, also for `JSON.stringify`. @param {any[][]} entries @returns {any} */
export function inOrder(entries) {
  const [object, keys] = [Object.fromEntries(entries), entries.map(([key]) => key)];
  if (Object.keys(object).every((key, index) => key === keys[index])) return object;
  const ownKeys = () => [...new Set([...keys, ...Object.keys(object)])].filter((key) => Object.hasOwn(object, key));
  return new Proxy(object, { ownKeys });
}

/** `JSON.parse`, with the keys in order. @param {string} text @returns {any} */
export function parseInOrder(text) {
  const value = JSON.parse(text);
  if (!/\d"\s*:/.test(text)) return value;
  // With a mark in front, no key is a number.
  const marked = text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"(\s*:)?/g, (all, colon) => (colon ? `"_${all.slice(1)}` : all));
  return copy(JSON.parse(marked), (key) => key.slice(1));
}

/** A deep copy of JSON, with the keys in order. @template Value @param {Value} value @param {(key: string) => string} [rename] @returns {Value} */
export function copy(value, rename = String) {
  if (!value || typeof value !== "object") return value;
  if (Array.isArray(value)) return /** @type {Value} */ (value.map((item) => copy(item, rename)));
  return inOrder(Object.entries(value).map(([key, item]) => [rename(key), copy(item, rename)]));
}
