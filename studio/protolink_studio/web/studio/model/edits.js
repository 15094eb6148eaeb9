// Changes to a blueprint. Each works in place, on the copy that `Store.edit` hands out.
import { copy } from "../../ui/ordered.js";
import { catalog, settings } from "./schema.js";

/** @import { Blueprint, Kind, Point, Selection, Values } from "./types.js" */

/** @param {string} prefix @param {Values[]} items */
export function freeId(prefix, items) {
  const taken = new Set(items.map((item) => item.id));
  let count = 1;
  while (taken.has(`${prefix}-${count}`)) count++;
  return `${prefix}-${count}`;
}

/** @template {{id: string}} Item @param {Item[]} items @param {string} id */
export function byId(items, id) {
  return /** @type {Item} */ (items.find((item) => item.id === id));
}

/** @param {Blueprint} blueprint @param {Kind} kind @param {Point} at @param {{label?: string, config?: Values}} [preset] */
export function addNode(
  blueprint,
  kind,
  at,
  { label = catalog.kinds[kind].title, config = catalog.kinds[kind].initial } = {},
) {
  checkRoom(blueprint, "nodes");
  const labels = new Set(blueprint.nodes.map((node) => node.label));
  let free = label;
  for (let count = 2; labels.has(free); count++) free = `${label} ${count}`;
  const id = freeId(kind, blueprint.nodes);
  blueprint.nodes.push({ id, kind, label: free, ...at, config: copy(config) });
  return id;
}

/** @param {Blueprint} blueprint @param {string} from @param {string} to */
export function addEdge(blueprint, from, to) {
  checkRoom(blueprint, "edges");
  const ends = [from, to].map((id) => byId(blueprint.nodes, id));
  const part =
    ends.find((node) => node.kind === "module") ?? ends.find((node) => !["agent", "flow"].includes(node.kind));
  const relation = part?.kind === "module" ? settings(part).module_type : (part?.kind ?? "step");
  const order = Math.max(0, ...blueprint.edges.map((edge) => Number(edge.order) || 0)) + 1;
  const id = freeId("edge", blueprint.edges);
  blueprint.edges.push({ id, from, to, relation, order });
  return id;
}

/** @param {Blueprint} blueprint @param {NonNullable<Selection>} selection */
export function remove(blueprint, { type, id }) {
  if (type === "node") blueprint.nodes = blueprint.nodes.filter((node) => node.id !== id);
  blueprint.edges = blueprint.edges.filter((edge) =>
    type === "edge" ? edge.id !== id : edge.from !== id && edge.to !== id,
  );
}

/** @param {Blueprint} blueprint @param {"nodes" | "edges"} group */
function checkRoom(blueprint, group) {
  const limit = catalog.limits[group];
  if (blueprint[group].length >= limit) throw new Error(`A blueprint may have ${limit} ${group} at most.`);
}
