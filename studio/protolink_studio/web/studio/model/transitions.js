import { toast } from "../../ui/components.js";
import { byId } from "./edits.js";
import { MEMBER, withoutTransitions } from "./links.js";

/** @import { Blueprint, Edge } from "./types.js" */

/**
 * Outside a graph, an edge at a flow gives it a member. So when an edit takes a transition's graph away, by a change
 * of type or by a deletion, the transition goes too.
 * @param {Blueprint} before @param {Blueprint} after It is changed in place.
 */
export function dropStrayTransitions(before, after) {
  const lasting = new Set(withoutTransitions(before));
  const steps = new Set(before.edges.filter((edge) => !lasting.has(edge)).map(({ id }) => id));
  if (!steps.size) return;
  const ends = (/** @type {Edge} */ { from, to }) => [from, to].map((id) => byId(after.nodes, id));
  const stray = withoutTransitions(after).filter(
    (edge) => steps.has(edge.id) && edge.relation !== MEMBER && ends(edge).some(({ kind }) => kind === "flow"),
  );
  if (!stray.length) return;
  after.edges = after.edges.filter((edge) => !stray.includes(edge));
  const names = stray.map(ends).map(([from, to]) => `${from.label} → ${to.label}`);
  toast(`Took out ${names.join(", ")}: a transition needs a graph with both its ends. Undo brings it back.`);
}
