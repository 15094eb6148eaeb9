// The static file's answers to what a served page asks of its server.

import { boot } from "../shell/boot.js";

/** @import { Summary } from "./types.js" */

/** @param {string} name @param {Record<string, string>} query */
export function fromSnapshot(name, { id, agent, state, tenant, search = "", children, window, by }) {
  const { snapshot } = boot;
  if (name === "run") return Object.hasOwn(snapshot.trees, id) && snapshot.trees[id];
  if (name === "telemetry") return snapshot.telemetry[`${window} ${by}`];
  if (name !== "runs") return snapshot[name];
  /** @type {Summary[]} */
  const all = [...snapshot.runs, ...(children ? snapshot.delegated : [])];
  const runs = all
    .filter((run) => (!agent || run.agent === agent) && (!state || run.state === state) && isFound(search, run))
    .filter((run) => !tenant || run.context?.tenant === tenant)
    .sort((one, other) => Date.parse(other.created_at) - Date.parse(one.created_at));
  return { runs, next: null, searched_to: null };
}

/** The rule of `list_tasks`. @param {string} search @param {Summary} run */
function isFound(search, run) {
  const [wanted, title] = [folded(search), folded(run.title)];
  /** @param {string} word */
  const beginsWord = (word) => new RegExp(`(?<![a-z0-9])${word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}`).test(title);
  return `${folded(run.id)} ${title}`.includes(wanted) || wanted.split(/\s+/).every(beginsWord);
}

/** Without case or accents. @param {string} text */
function folded(text) {
  const bare = text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "");
  return bare.toUpperCase().toLowerCase();
}
