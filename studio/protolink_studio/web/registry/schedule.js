import { stateBadge } from "../mesh/content.js";
import { href } from "../shell/router.js";
import { badge } from "../ui/components.js";
import { h } from "../ui/dom.js";
import { moment } from "../ui/format.js";

/** Its times are by the reader's own clock. @param {import("../mesh/types.js").Schedule} schedule @param {boolean} isUp */
export function scheduleRuns(schedule, isUp) {
  const { name, cron, tz, next_run, last_run, last_task_id, last_state, last_skipped, problem } = schedule;
  /** @param {string} time */
  const at = (time) => h("time", { datetime: time, title: String(new Date(time)) }, moment(time, hasSeconds(cron)));
  /** @param {string} label @param {import("../ui/dom.js").Child} value */
  const line = (label, value) => [h("dt", { class: "muted" }, label), h("dd", { class: "row" }, value)];
  const last =
    last_run && last_task_id && last_state
      ? [h("a", { href: href("runs", "task", last_task_id) }, at(last_run)), stateBadge(last_state)]
      : last_run && [at(last_run), badge("No longer kept")];
  const whose = tz !== Intl.DateTimeFormat().resolvedOptions().timeZone && h("small", { class: "muted" }, "your time");
  const hasSkipped = last_skipped && (!last_run || Date.parse(last_skipped) > Date.parse(last_run));
  return h(
    "section",
    { class: "schedule", "aria-label": name },
    h("div", {}, h("b", {}, name), " ", h("code", {}, cron), " ", h("small", { class: "muted" }, tz)),
    h(
      "dl",
      {},
      line("Next run", next_run ? [at(next_run), whose, !isUp && badge("Needs a worker", "warn")] : "None"),
      line("Last run", last || "None yet"),
      hasSkipped && line("Skipped", at(last_skipped)),
    ),
    problem && h("div", { class: "notice warn" }, `Not started: ${problem}. See the worker's log.`),
  );
}

/** @param {string} cron */
const hasSeconds = (cron) => cron.split(" ").length > 5;
