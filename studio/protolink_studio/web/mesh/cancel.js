import { confirm } from "../ui/components.js";
import { h, sync } from "../ui/dom.js";
import { read } from "./data.js";

/** @import { Run } from "./run.js" */
/** @import { Request } from "./types.js" */

/**
 * Cancel a run, but not before the user has been warned of each unknown outcome in it.
 * @param {Run} run @param {boolean} alwaysAsk Whether to ask even if there is none.
 */
export async function cancelRun(run, alwaysAsk) {
  let unknown = outcomes(run.requests);
  for (;;) {
    const choice = alwaysAsk || unknown.length ? await ask(run, unknown) : "yes";
    if (choice === "no") return;
    // What the page knows may be seconds old.
    const latest = outcomes((await read("task", { id: run.id })).requests);
    if (choice === "yes" && !hasNew(latest, unknown)) return run.cancel();
    [unknown, alwaysAsk] = [latest, true];
  }
}

/** The question is withdrawn as soon as it lacks a warning. @param {Run} run @param {Request[]} unknown */
async function ask(run, unknown) {
  const unsettled = "It may have happened. After a cancel nobody can settle it, so find out first.";
  const [unknownNames, late] = [unknown.map(({ action }) => action?.name ?? ""), h("div", { class: "notices" })];
  const body = h(
    "div",
    { class: "stack" },
    h("p", {}, "It ends with all the tasks that it has started. What they have done so far stays on record."),
    unknown.length > 0 &&
      h("p", { class: "notice bad" }, `The outcome of ${names(unknownNames)} is unknown. ${unsettled}`),
    late,
  );
  const known = [...unknown, ...outcomes(run.requests)];
  let isOutdated = false;
  function review() {
    const begun = [...(run.tree?.effects ?? [])].flatMap(({ name, end }) => (end === undefined ? name : []));
    const running = begun.filter((name) => !unknownNames.includes(name));
    const texts = running.length ? [`A cancel may come too late for ${names(running)}.`] : [];
    sync(late, texts, String, (text) => h("p", { class: "notice warn" }, text));
    isOutdated ||= hasNew(outcomes(run.requests), known);
    if (isOutdated) body.closest("dialog")?.close();
  }
  review();
  const timer = setInterval(review, 100);
  const agreed = await confirm("Cancel this run?", body, "Cancel run", "danger", "Keep it");
  clearInterval(timer);
  return isOutdated ? "outdated" : agreed ? "yes" : "no";
}

/** @param {Request[]} [requests] */
const outcomes = (requests = []) => requests.filter(({ kind }) => kind === "outcome");

/** @param {Request[]} now @param {Request[]} before */
const hasNew = (now, before) => now.some(({ id }) => !before.some((each) => each.id === id));

/** @param {string[]} all */
const names = (all) => new Intl.ListFormat("en").format([...new Set(all)].map((name) => `“${name}”`));
