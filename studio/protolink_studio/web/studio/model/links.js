// What edges mean, as far as the editor shows it. wiring.py has the last word.
import { catalog, settings, slug } from "./schema.js";

/** @import { Blueprint, BlueprintNode, Edge } from "./types.js" */

/** @type {Record<string, string>} */
export const TESTS = { contains: "contains", not_contains: "lacks", equals: "is", route: "routes to" };

/** A flow's members with their edges, in running order. @param {Blueprint} blueprint @param {string} flow */
export function members({ nodes, edges }, flow) {
  const found = edges.flatMap((edge) => {
    if (edge.from !== flow && edge.to !== flow) return [];
    const node = nodes.find(({ id }) => id === (edge.from === flow ? edge.to : edge.from));
    return node && (node.kind === "agent" || (node.kind === "flow" && edge.from === flow)) ? [{ edge, node }] : [];
  });
  const order = (/** @type {Edge} */ edge) => Number(edge.order ?? edges.indexOf(edge) + 1);
  return found.sort((a, b) => order(a.edge) - order(b.edge) || (a.edge.id < b.edge.id ? -1 : 1));
}

/** The ids of the nodes that a new edge from `source` may reach. @param {Blueprint} blueprint @param {BlueprintNode} source */
export function partners(blueprint, source) {
  const sorts = (/** @type {BlueprintNode} */ node) => [
    node.kind,
    node.kind === "module" && `module:${settings(node).module_type}`,
  ];
  const own = sorts(source);
  const wanted = catalog.pairs.flatMap(([a, b]) => [own.includes(a) ? b : "", own.includes(b) ? a : ""]);
  const barred = new Set([source.id]);
  const flows = new Set(blueprint.nodes.filter((node) => node.kind === "flow").map((node) => node.id));
  // A flow cannot take in any flow that it is part of.
  for (const inner of flows.has(source.id) ? barred : []) {
    for (const { from, to } of blueprint.edges) if (to === inner && flows.has(from)) barred.add(from);
  }
  const joined = (/** @type {BlueprintNode} */ node) =>
    blueprint.edges.some(({ from, to, condition }) =>
      source.kind === "agent" && node.kind === "agent"
        ? from === source.id && to === node.id && !condition
        : (from === source.id && to === node.id) || (from === node.id && to === source.id),
    );
  const fits = (/** @type {BlueprintNode} */ node) => sorts(node).some((sort) => sort && wanted.includes(sort));
  return new Set(
    blueprint.nodes.filter((node) => fits(node) && !barred.has(node.id) && !joined(node)).map((node) => node.id),
  );
}

/** What to write on each edge: a step's number, a route's key, a label, a condition. @param {Blueprint} blueprint */
export function captions(blueprint) {
  const texts = new Map(blueprint.edges.map((edge) => [edge.id, edge.label ?? ""]));
  for (const flow of blueprint.nodes.filter((node) => node.kind === "flow")) {
    const own = members(blueprint, flow.id);
    for (const [index, mark] of marks(blueprint, flow, own).entries()) {
      const { id, label } = own[index].edge;
      texts.set(id, [mark, settings(flow).flow_type !== "router" && label].filter(Boolean).join(" · "));
    }
  }
  for (const { id, condition } of blueprint.edges) {
    if (!condition) continue;
    const test = `if it ${TESTS[condition.test ?? "contains"] ?? "?"} “${condition.value ?? ""}”`;
    texts.set(id, [texts.get(id), test].filter(Boolean).join(" · "));
  }
  return texts;
}

/** Each member's place in its flow. @param {Blueprint} blueprint @param {BlueprintNode} flow @param {ReturnType<members>} own */
function marks({ edges }, flow, own) {
  const { flow_type: type, entry_node: wanted } = settings(flow);
  const name = (/** @type {BlueprintNode} */ node) => slug(String(settings(node).name));
  if (type === "router") return own.map(({ edge, node }) => slug(edge.label ?? "") || name(node));
  if (type !== "graph") return own.map((_, index) => String(index + 1));
  const ids = own.map(({ node }) => node.id);
  const entry = Math.max(
    0,
    own.findIndex(({ node }) => node.id === wanted || name(node) === wanted),
  );
  const chained = !edges.some(({ from, to }) => ids.includes(from) && ids.includes(to));
  return own.map((_, index) => (index === entry ? "start" : chained ? String(index + 1) : ""));
}

/** Whether an edge can be a step from one member of a graph to another. @param {Blueprint} blueprint @param {Edge} edge */
export function isTransition(blueprint, { from, to }) {
  return blueprint.nodes.some((node) => {
    if (node.kind !== "flow" || settings(node).flow_type !== "graph") return false;
    const ids = members(blueprint, node.id).map((member) => member.node.id);
    return ids.includes(from) && ids.includes(to);
  });
}
