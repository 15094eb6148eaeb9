// Opening JSON that may be unfinished. What the canvas cannot draw is mended or left out, and each time it is said.
import { boot } from "../../shell/boot.js";
import { parseInOrder } from "../../ui/ordered.js";
import { autoLayout } from "../canvas/layout.js";
import { freeId } from "./edits.js";
import { parseTyped, rounded } from "./json.js";
import { catalog, isObject } from "./schema.js";
import { maskKeys, withoutSecrets } from "./secrets.js";

/** @import { Blueprint, Kind, Values } from "./types.js" */

const ID = new RegExp(catalog.limits.id);

/** @param {File} file */
export async function readBlueprint(file) {
  try {
    // One byte past the limit is enough to be refused.
    const bytes = file.slice(0, catalog.limits.bytes + 1);
    return adopt(await (boot.served ? readOnServer(bytes) : readHere(bytes)));
  } catch (error) {
    throw new Error(`${file.name} did not open. ${maskKeys(/** @type {Error} */ (error).message)}`);
  }
}

/** The server reads it as the command does, and refuses it in the same words. @param {Blob} body */
async function readOnServer(body) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body };
  const response = await fetch("/api/studio/read", request).catch(() => {
    throw new Error("The server does not answer. Is it still running?");
  });
  const answer = await response
    .text()
    .then(parseInOrder)
    .catch(() => ({ error: `The server answered ${response.status}.` }));
  if (!answer.nodes) throw new Error(answer.error);
  return answer;
}

/** The static file has no server to ask. @param {Blob} bytes */
async function readHere(bytes) {
  if (bytes.size > catalog.limits.bytes) throw new Error("A blueprint may have 1 MiB of JSON at most.");
  const json = parseTyped(await asUtf8(bytes));
  if (!json?.nodes) throw new Error('It has no "nodes". A blueprint is a JSON object, with nodes and edges.');
  return json;
}

/** @param {Blob} bytes */
async function asUtf8(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(await bytes.arrayBuffer());
  } catch {
    throw new Error("Save it as UTF-8.");
  }
}

/** @param {unknown} json @returns {{blueprint: Blueprint, notes: string[]}} */
export function adopt(json) {
  if (!isObject(json)) throw new Error("A blueprint is a JSON object, with nodes and edges.");
  if (Number(json.version ?? 1) !== 1) throw new Error("Only version 1 of the blueprint format is known.");
  /** @type {string[]} */
  const secrets = [];
  const raw = withoutSecrets(json, [], secrets);
  const notes = [...new Set(secrets)].map((key) => `Left out ${key}: secrets belong in environment variables.`);
  for (const [key, value] of rounded(raw))
    notes.push(`Rounded ${key} to ${value}: a browser keeps only 15 digits of a number.`);
  /** @type {Blueprint} */
  const blueprint = { version: 1, project: isObject(raw.project) ? raw.project : {}, nodes: [], edges: [] };
  const ids = adoptNodes(items(raw, "nodes"), blueprint, notes);
  if (raw.nodes?.length && !ids.size) throw new Error(`None of its nodes can be drawn. ${notes.at(-1)}`);
  adoptEdges(items(raw, "edges"), ids, blueprint, notes);
  notes.push(...unknownKeys([raw], blueprint, "the file"));
  notes.push(...unknownKeys(items(raw, "nodes"), blueprint.nodes[0], "a node"));
  notes.push(...unknownKeys(items(raw, "edges"), blueprint.edges[0], "an edge"));
  const { nodes } = blueprint;
  if (nodes.length > 1 && nodes.every(({ x, y }) => x === nodes[0].x && y === nodes[0].y)) autoLayout(blueprint);
  return { blueprint, notes };
}

/** @param {Values[]} given @param {Values | undefined} adopted One of them, with every known key. @param {string} owner */
function unknownKeys(given, adopted, owner) {
  const keys = [...new Set(given.flatMap(Object.keys))].filter((key) => adopted && !Object.hasOwn(adopted, key));
  return keys.slice(0, 20).map((key) => `Left out "${key.slice(0, 100)}": ${owner} has no such field.`);
}

/** @param {Values} raw @param {"nodes" | "edges"} group @returns {Values[]} */
function items(raw, group) {
  const list = raw[group] ?? [];
  if (!Array.isArray(list) || !list.every(isObject)) throw new Error(`Its ${group} must be a list of objects.`);
  if (list.length > catalog.limits[group])
    throw new Error(`It has ${list.length} ${group}, and the limit is ${catalog.limits[group]}.`);
  return list;
}

/** @param {Values[]} nodes @param {Blueprint} blueprint @param {string[]} notes */
function adoptNodes(nodes, blueprint, notes) {
  /** @type {Map<unknown, string>} */
  const ids = new Map();
  for (const [index, node] of nodes.entries()) {
    const kind = /** @type {Kind} */ (text(node.kind).toLowerCase());
    if (!Object.hasOwn(catalog.kinds, kind)) {
      notes.push(`Left out ${text(node.label) || `nodes[${index}]`}: "${kind}" is not a kind of node.`);
      continue;
    }
    const usable = typeof node.id === "string" && ID.test(node.id) && !ids.has(node.id);
    const id = usable ? node.id : freeId(kind, [...nodes, ...blueprint.nodes]);
    const label = text(node.label) || kind[0].toUpperCase() + kind.slice(1);
    if (!usable) notes.push(`Gave ${label} the id ${id}: its own was missing, repeated or malformed.`);
    if (!isObject(node.config ?? {})) notes.push(`Reset the config of ${label}: it was not an object.`);
    if (!ids.has(node.id)) ids.set(node.id, id);
    const config = isObject(node.config) ? node.config : {};
    blueprint.nodes.push({ id, kind, label, x: coordinate(node.x), y: coordinate(node.y), config });
  }
  return ids;
}

/** @param {Values[]} edges @param {Map<unknown, string>} ids @param {Blueprint} blueprint @param {string[]} notes */
function adoptEdges(edges, ids, blueprint, notes) {
  for (const [index, edge] of edges.entries()) {
    const [from, to] = [ids.get(edge.from), ids.get(edge.to)];
    if (!from || !to || from === to) {
      notes.push(`Left out edges[${index}]: it does not join two nodes.`);
      continue;
    }
    const wanted = text(edge.id) || `edge-${index + 1}`;
    const usable = ID.test(wanted) && !blueprint.edges.some((other) => other.id === wanted);
    const id = usable ? wanted : freeId("edge", [...edges, ...blueprint.edges]);
    // The order defaults to the position in the file, which later edits would shift.
    const order = edge.order == null || edge.order === "" ? index + 1 : edge.order;
    const [relation, label] = [text(edge.relation) || undefined, text(edge.label) || undefined];
    blueprint.edges.push({ id, from, to, relation, label, order, condition: edge.condition ?? undefined });
  }
}

/** @param {unknown} value */
const text = (value) => (typeof value === "string" || typeof value === "number" ? String(value).trim() : "");

/** @param {unknown} value */
function coordinate(value) {
  const number = Number.parseFloat(text(value));
  return Math.abs(number) <= 100_000 ? number : 80;
}
