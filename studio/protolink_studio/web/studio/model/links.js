// What edges mean, as far as the editor shows it. wiring.py has the last word.
import { routeKeys } from "./routes.js";
import { catalog, settings, slug } from "./schema.js";

/** @import { Blueprint, BlueprintNode, Edge } from "./types.js" */

/** @type {Record<string, string>} */
export const TESTS = { contains: "contains", not_contains: "lacks", equals: "is", route: "routes to" };

/** The `relation` of an edge that gives a flow a member, although both its ends are members of one graph. */
export const MEMBER = "member";

/** @param {BlueprintNode} node */
const isGraph = (node) => node.kind === "flow" && settings(node).flow_type === "graph";

/** @param {BlueprintNode[]} nodes @param {Edge[]} edges @param {string} flow */
function joinedTo(nodes, edges, flow) {
  return edges.flatMap((edge) => {
    if (edge.from !== flow && edge.to !== flow) return [];
    const node = nodes.find(({ id }) => id === (edge.from === flow ? edge.to : edge.from));
    return node && (node.kind === "agent" || (node.kind === "flow" && edge.from === flow)) ? [{ edge, node }] : [];
  });
}

/** The transitions of a graph with these members. @param {{node: BlueprintNode}[]} own @param {Edge[]} edges */
function among(own, edges) {
  const kinds = new Map(own.map(({ node }) => [node.id, node.kind]));
  return edges.filter(({ from, to, relation }) => {
    const ends = [kinds.get(from), kinds.get(to)];
    return ends.every(Boolean) && (relation?.toLowerCase() !== MEMBER || !ends.includes("flow"));
  });
}

/** The edges that are no transitions, as in transitions.py. @param {Blueprint} blueprint */
export function withoutTransitions({ nodes, edges }) {
  let rest = edges;
  const unread = new Map(nodes.filter(({ kind }) => kind === "flow").map((node) => [node.id, node]));
  for (;;) {
    const inner = new Set(rest.filter(({ from }) => unread.has(from)).map(({ to }) => to));
    const outermost = [...unread.values()].filter(({ id }) => !inner.has(id));
    if (!outermost.length) return rest;
    for (const flow of outermost) {
      unread.delete(flow.id);
      const steps = isGraph(flow) ? among(joinedTo(nodes, rest, flow.id), rest) : [];
      rest = rest.filter((edge) => !steps.includes(edge));
    }
  }
}

/** A flow's members with their edges, in running order. @param {Blueprint} blueprint @param {string} flow */
export function members(blueprint, flow, lasting = withoutTransitions(blueprint)) {
  const { nodes, edges } = blueprint;
  const found = joinedTo(nodes, lasting, flow);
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
  const lasting = withoutTransitions(blueprint);
  // A flow cannot take in any flow that it is part of.
  for (const inner of flows.has(source.id) ? barred : []) {
    for (const { from, to } of lasting) if (to === inner && flows.has(from)) barred.add(from);
  }
  const fellows = fellowsOf(blueprint, source.id);
  const joined = (/** @type {BlueprintNode} */ node) =>
    blueprint.edges.some(({ from, to, condition }) =>
      (source.kind === "agent" && node.kind === "agent") || fellows.has(node.id)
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
  const lasting = withoutTransitions(blueprint);
  const flows = blueprint.nodes.filter((node) => node.kind === "flow");
  // At a flow, a transition would otherwise look like a member's edge.
  const needsWord = (/** @type {Edge} */ edge) =>
    !edge.condition && !lasting.includes(edge) && flows.some(({ id }) => id === edge.from || id === edge.to);
  const texts = new Map(blueprint.edges.map((edge) => [edge.id, edge.label || (needsWord(edge) ? "then" : "")]));
  for (const flow of flows) {
    const own = members(blueprint, flow.id, lasting);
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
  if (type === "router") return routeKeys(own);
  if (type !== "graph") return own.map((_, index) => String(index + 1));
  const entry = Math.max(
    0,
    own.findIndex(({ node }) => node.id === wanted || name(node) === wanted),
  );
  const chained = !among(own, edges).length;
  return own.map((_, index) => (index === entry ? "start" : chained ? String(index + 1) : ""));
}

/** The ids of the nodes that share a graph with this one. @param {Blueprint} blueprint @param {string} id */
export function fellowsOf(blueprint, id) {
  const lasting = withoutTransitions(blueprint);
  const graphs = blueprint.nodes.filter(isGraph).map((graph) => joinedTo(blueprint.nodes, lasting, graph.id));
  return new Set(graphs.map((own) => own.map(({ node }) => node.id)).flatMap((ids) => (ids.includes(id) ? ids : [])));
}

/** Whether an edge is a step from one member of a graph to another. @param {Blueprint} blueprint @param {Edge} edge */
export const isTransition = (blueprint, edge) => !withoutTransitions(blueprint).includes(edge);
