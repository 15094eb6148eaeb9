import { hasEnded } from "../../mesh/tree.js";

/** @import { Span, Tree } from "../../mesh/tree.js" */
/** @import { Editor } from "../editor.js" */
/** @import { Activity } from "../model/types.js" */

/** @type {Record<string, Activity>} */
const ACTIVITIES = { submitted: "working", working: "working", "input-required": "waiting", completed: "completed" };

/** Mark each node that a run has reached by its latest use, unless an earlier one goes on. @param {Editor} editor @param {Tree} tree */
export function lightUp({ store, session, canvas }, { root, members }) {
  const { nodes, edges } = store.blueprint;
  /** @param {string} name */
  const named = (name) => nodes.find(({ id, kind }) => ["agent", "flow"].includes(kind) && session.names[id] === name);

  /** An agent or a flow by its name, and a model or a tool among those of its agent. @param {Span} span */
  function nodeOf({ kind, name, task }) {
    if (kind === "agent") return named(name);
    const owner = named(task.name)?.id;
    const joined = new Set(edges.flatMap(({ from, to }) => (from === owner ? to : to === owner ? from : [])));
    const parts = nodes.filter((node) => node.kind === kind && joined.has(node.id));
    return parts.find((node) => kind === "llm" || (kind === "tool" && session.names[node.id] === name));
  }

  /** @type {Map<string | undefined, string>} */
  const states = new Map();
  for (const { span } of root.walk()) {
    const id = nodeOf(span)?.id;
    const waits = span.children.some(({ state }) => state === "input-required");
    if (hasEnded(states.get(id) ?? "completed")) states.set(id, waits ? "input-required" : span.state);
  }
  // A flow inside another may run in its parent's task, and so have no span.
  for (const [name, state] of members) {
    const id = named(name)?.id;
    if (!states.has(id)) states.set(id, hasEnded(root.state) && !hasEnded(state) ? "canceled" : state);
  }
  for (const [id, state] of states) if (id) canvas.markActivity(id, ACTIVITIES[state] ?? "failed");
}
