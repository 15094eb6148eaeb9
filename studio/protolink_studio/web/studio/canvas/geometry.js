/** @import { Box, Point } from "../model/types.js" */

export const NODE = { width: 208, height: 64 };
export const GRID = 8;

/** To the grid, and within what the format allows. @param {Point} point */
export function snap({ x, y }) {
  const round = (/** @type {number} */ value) => Math.max(-100_000, Math.min(100_000, Math.round(value / GRID) * GRID));
  return { x: round(x), y: round(y) };
}

/** The box around some nodes. @param {Point[]} nodes @returns {Box} */
export function bounds(nodes) {
  const [xs, ys] = [nodes.map((node) => node.x), nodes.map((node) => node.y)];
  const [x, y] = [Math.min(...xs), Math.min(...ys)];
  return { x, y, width: Math.max(...xs) - x + NODE.width, height: Math.max(...ys) - y + NODE.height };
}

/** The nearest place at or below `point` that no node covers. @param {Point} point @param {Point[]} nodes */
export function freeSpot(point, nodes) {
  const spot = snap(point);
  const covers = (/** @type {Point} */ node) =>
    Math.abs(node.x - spot.x) < NODE.width + 16 && Math.abs(node.y - spot.y) < NODE.height + 16;
  for (let tries = 0; tries < 4000 && nodes.some(covers); tries++) spot.y += 3 * GRID;
  return snap(spot);
}

/**
 * The curve from one node to another, between the sides that face each other, or round one side if they are stacked.
 * `lane` keeps apart the edges that join the same two nodes.
 * @param {Point} from @param {Point} to @param {number} lane
 */
export function route(from, to, lane) {
  const stacked = Math.abs(to.x - from.x) < NODE.width + 24;
  const out = stacked ? (to.y < from.y ? -1 : 1) : Math.sign(to.x - from.x);
  const into = stacked ? out : -out;
  const [a, b] = [port(from, out), port(to, into)];
  const reach = stacked
    ? Math.min(72, 40 + Math.abs(b.y - a.y) / 8) + Math.abs(lane) * 64
    : Math.max(32, Math.abs(b.x - a.x) / 2);
  const bend = stacked ? 0 : lane * 96;
  const tip = b.x + into * 6;
  const [c, d] = [
    { x: a.x + out * reach, y: a.y + bend },
    { x: tip + into * reach, y: b.y + bend },
  ];
  const length = Math.hypot(d.x - tip, d.y - b.y);
  const [dx, dy] = [(d.x - tip) / length, (d.y - b.y) / length];
  const base = { x: tip + dx * 9, y: b.y + dy * 9 };
  return {
    line: `M${a.x} ${a.y}C${c.x} ${c.y} ${d.x} ${d.y} ${base.x} ${base.y}`,
    arrow: `M${tip} ${b.y}L${base.x - dy * 4.5} ${base.y + dx * 4.5}L${base.x + dy * 4.5} ${base.y - dx * 4.5}z`,
    middle: { x: (a.x + 3 * c.x + 3 * d.x + base.x) / 8, y: (a.y + 3 * c.y + 3 * d.y + base.y) / 8 },
  };
}

/** The curve of an edge that is still being drawn. @param {Point} from @param {Point} pointer */
export function looseRoute(from, pointer) {
  const a = port(from, pointer.x < from.x + NODE.width / 2 ? -1 : 1);
  const half = (a.x + pointer.x) / 2;
  return `M${a.x} ${a.y}C${half} ${a.y} ${half} ${pointer.y} ${pointer.x} ${pointer.y}`;
}

/** @param {Point} node @param {number} side -1 for left, 1 for right. */
function port({ x, y }, side) {
  return { x: side < 0 ? x : x + NODE.width, y: y + NODE.height / 2 };
}
