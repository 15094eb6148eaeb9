// The key of each of a router's members, as in routes.py.
import { settings, slug } from "./schema.js";

/** @import { BlueprintNode, Edge } from "./types.js" */

/** @param {string} text */
function routeKey(text) {
  if (/^\p{ASCII}*$/u.test(text)) return slug(text);
  const words = text
    .normalize("NFC")
    .toLowerCase()
    .match(/[\p{L}\p{M}\p{N}\p{So}]+/gu);
  return [...(words ?? []).join("_")].slice(0, 45).join("");
}

/** @param {BlueprintNode} node */
function typedName(node) {
  const name = String(settings(node).name);
  return name === (slug(node.label) || node.kind) ? node.label : name;
}

/** Keys that differ only in case are one key to a router. @param {string} key */
const folded = (key) => key.toUpperCase();

/** @param {{edge: Edge, node: BlueprintNode}[]} links */
export function routeKeys(links) {
  const wanted = links.map(({ edge, node }) => routeKey(edge.label ?? "") || routeKey(typedName(node)) || node.kind);
  const taken = new Set(wanted.map(folded));
  return wanted.map((base, index) => {
    if (wanted.map(folded).lastIndexOf(folded(base)) === index) return base;
    let count = 2;
    while (taken.has(folded(`${base}_${count}`))) count++;
    taken.add(folded(`${base}_${count}`));
    return `${base}_${count}`;
  });
}
