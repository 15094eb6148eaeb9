import { confirm } from "../ui/components.js";
import { h } from "../ui/dom.js";

/** @import { Run } from "./run.js" */

/** Cancel a run once the user has seen what that leaves open. @param {Run} run */
export async function confirmCancel(run) {
  const unknown = unknownOutcomes(run);
  const begun = [...(run.tree?.effects ?? [])].flatMap(({ name, end }) => (end === undefined ? name : []));
  const running = begun.filter((name) => !unknown.includes(name));
  const unsettled = "It may have happened. After a cancel nobody can settle it, so find out first.";
  const body = h(
    "div",
    { class: "stack" },
    h("p", {}, "It ends with all the tasks that it has started. What they have done so far stays on record."),
    unknown.length > 0 && h("p", { class: "notice bad" }, `The outcome of ${names(unknown)} is unknown. ${unsettled}`),
    running.length > 0 && h("p", { class: "notice warn" }, `A cancel may come too late for ${names(running)}.`),
  );
  if (await confirm("Cancel this run?", body, "Cancel run", "danger", "Keep it")) await run.cancel();
}

/** The names of the actions that wait to be settled. @param {Run} run */
export function unknownOutcomes({ requests }) {
  return requests.flatMap(({ kind, action }) => (kind === "outcome" && action ? action.name : []));
}

/** @param {string[]} all */
const names = (all) => new Intl.ListFormat("en").format([...new Set(all)].map((name) => `“${name}”`));
