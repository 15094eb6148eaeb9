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
 * The line, arrowhead and midpoint of an edge. `lane` keeps apart the edges that join the same two nodes.
 * @param {Point} from @param {Point} to @param {number} lane
 */
export function route(from, to, lane) {
  const [a, c, d, b] = controlPoints(from, to, lane);
  const length = Math.hypot(d.x - b.x, d.y - b.y);
  const [dx, dy] = [(d.x - b.x) / length, (d.y - b.y) / length];
  const [tip, base] = [5, 14].map((back) => ({ x: b.x + dx * back, y: b.y + dy * back }));
  return {
    line: `M${a.x} ${a.y}C${c.x} ${c.y} ${d.x} ${d.y} ${base.x} ${base.y}`,
    arrow: `M${tip.x} ${tip.y}L${base.x - dy * 4.5} ${base.y + dx * 4.5}L${base.x + dy * 4.5} ${base.y - dx * 4.5}z`,
    middle: { x: (a.x + 3 * c.x + 3 * d.x + base.x) / 8, y: (a.y + 3 * c.y + 3 * d.y + base.y) / 8 },
  };
}

/**
 * An edge joins the sides that face each other. In one column it goes round the side, unless the nodes are neighbours.
 * @param {Point} from @param {Point} to @param {number} lane @returns {Point[]}
 */
function controlPoints(from, to, lane) {
  const shifted = (/** @type {Point} */ { x, y }, dx = 0, dy = 0) => ({ x: x + dx, y: y + dy });
  const [across, down] = [Math.sign(to.x - from.x), to.y < from.y ? -1 : 1];
  if (Math.abs(to.x - from.x) >= NODE.width + 24) {
    const [a, b] = [port(from, across), port(to, -across)];
    const reach = across * Math.max(32, Math.abs(b.x - a.x) / 2);
    return [a, shifted(a, reach, lane * 96), shifted(b, -reach, lane * 96), b];
  }
  const gap = Math.abs(to.y - from.y) - NODE.height;
  if (gap >= 48 && gap <= 2.25 * NODE.height) {
    const x = NODE.width / 2 + Math.max(-0.75, Math.min(0.75, lane)) * 120;
    const [a, b] = [shifted(from, x, down > 0 ? NODE.height : 0), shifted(to, x, down > 0 ? 0 : NODE.height)];
    return [a, shifted(a, 0, (down * gap) / 2), shifted(b, 0, (-down * gap) / 2), b];
  }
  const [a, b] = [port(from, down), port(to, down)];
  const reach = down * (Math.min(80, 56 + gap / 8) + Math.abs(lane) * 64);
  return [a, shifted(a, reach), shifted(b, reach), b];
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
