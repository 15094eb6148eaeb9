import { members } from "../model/links.js";
import { settings } from "../model/schema.js";
import { NODE, snap } from "./geometry.js";

/** @import { Blueprint, BlueprintNode } from "../model/types.js" */

const COLUMN = NODE.width + 112;
const ROW = NODE.height + 32;

/** Lay the nodes out as trees, left to right: flows, then their members, then what those use. @param {Blueprint} blueprint */
export function autoLayout(blueprint) {
  const { nodes, edges } = blueprint;
  /** @type {Set<BlueprintNode>} */
  const placed = new Set();

  /** @param {BlueprintNode} node */
  function children(node) {
    if (node.kind === "flow") return members(blueprint, node.id).map((member) => member.node);
    const ids = new Set(edges.flatMap(({ from, to }) => (from === node.id ? [to] : to === node.id ? [from] : [])));
    const kinds = { agent: ["llm", "tool", "module"], registry: ["agent", "module"], llm: [], tool: [], module: [] }[
      node.kind
    ];
    return kinds.flatMap((kind) => nodes.filter((other) => other.kind === kind && ids.has(other.id)));
  }

  /** Place a tree, with its root level with the middle of its branches. @param {BlueprintNode} node @param {number} x @param {number} top @returns {number} Its bottom. */
  function place(node, x, top) {
    placed.add(node);
    const fresh = children(node).filter((child) => !placed.has(child));
    for (const child of fresh) placed.add(child);
    // A graph's transitions need room between its members.
    const gap = settings(node).flow_type === "graph" ? NODE.height : 0;
    const bottom = fresh.reduce((y, child) => place(child, x + COLUMN, y) + gap, top) - gap;
    Object.assign(node, snap({ x, y: fresh.length ? (fresh[0].y + fresh[fresh.length - 1].y) / 2 : top }));
    return Math.max(bottom, top + ROW);
  }

  const nested = new Set(nodes.filter((node) => node.kind === "flow").flatMap(children));
  const ranks = ["flow", "registry", "agent", "llm", "tool", "module"];
  const rank = (/** @type {BlueprintNode} */ node) => ranks.indexOf(node.kind) + (nested.has(node) ? 0.5 : 0);
  // A big mesh wraps, so that it ends up about as wide as a screen.
  const maxHeight = ROW * Math.max(10, 1.6 * Math.sqrt(nodes.length));
  let [x, y] = [80, 80];
  for (const root of nodes.toSorted((a, b) => rank(a) - rank(b))) {
    if (placed.has(root)) continue;
    if (y > maxHeight) [x, y] = [Math.max(...[...placed].map((node) => node.x)) + COLUMN, 80];
    y = place(root, x, y) + ROW / 4;
  }
}
