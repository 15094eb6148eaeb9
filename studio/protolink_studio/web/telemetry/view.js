import { live, poll, read } from "../mesh/data.js";
import { pageHeader, showUnavailable, stat } from "../mesh/page.js";
import { href } from "../shell/router.js";
import { emptyState, table } from "../ui/components.js";
import { fill, h, styled, sync } from "../ui/dom.js";
import { count, duration, moment, money, percent, period, plural } from "../ui/format.js";
import { Chart } from "./chart.js";

/** @import { Figures, Report } from "../mesh/types.js" */

/** @type {Record<string, string>} */
const WINDOWS = { "15m": "15 min", "1h": "1 hour", "24h": "24 hours", "7d": "7 days" };
/** @type {Record<string, string>} */
const GROUPS = { agent: "Agent", model: "Model", tenant: "Tenant" };
/** A mesh may have thousands of tenants. */
const ROWS = 200;
const COLOURS = ["agent", "flow", "tool", "llm", "registry"].map((name) => `var(--${name})`);
const REST = "var(--muted)";

/** @param {number | null} seconds */
const latency = (seconds) => (seconds === null ? "–" : duration(seconds * 1000));
/** @param {Figures} figures */
const tokens = ({ input_tokens, output_tokens }) => input_tokens + output_tokens;
/** Empty unless a model has prices. @param {Figures} figures */
const cost = (figures) =>
  Object.entries(figures.cost).map(([currency, amount]) => h("span", { class: "amount" }, money(amount, currency)));

/** The address holds the choice: telemetry/WINDOW/GROUP/NAME. @type {import("../shell/router.js").Mount} */
export function mount(root, { path: [window = "1h", by = "agent", only = ""], signal }) {
  const units = by === "model" ? "Model calls" : "Tasks";
  const [covered, stats, empty] = [h("span"), h("div", { class: "stats" }), h("div")];
  const charts = {
    count: new Chart("Throughput", `${units} that ended`, "bars", count),
    latency: new Chart(
      "Latency",
      by === "model" ? "From request to reply" : "From start to end, waits included",
      "lines",
      duration,
    ),
    failures: new Chart("Failures", `${units} that failed`, "bars", count),
    tokens: new Chart("Tokens", "Input and output", "bars", count),
  };
  const rows = table(
    [GROUPS[by], units, "Failures", "Median", "95th percentile", "Tokens in", "Tokens out", "Cost"],
    [],
  );
  const grid = h(
    "div",
    { class: "charts" },
    Object.values(charts).map(({ element }) => element),
  );
  const more = h("p", { class: "muted" });
  const body = h("div", { class: "stack", hidden: true }, stats, grid, h("div", { class: "card figures" }, rows), more);
  /** @param {Record<string, string>} labels @param {string} current @param {(key: string) => string[]} pathOf */
  const choice = (labels, current, pathOf) => {
    const links = Object.entries(labels).map(([key, label]) =>
      h(
        "a",
        { href: href("telemetry", ...pathOf(key).filter(Boolean)), "aria-current": key === current && "page" },
        label,
      ),
    );
    return h("nav", { class: "tabs" }, links);
  };
  const header = pageHeader(
    only ? `Telemetry of ${only}` : "Telemetry",
    covered,
    only && h("a", { class: "button", href: href("telemetry", window, by) }, "Show all"),
    choice({ agent: "By agent", model: "By model", tenant: "By tenant" }, by, (key) => [window, key]),
    choice(WINDOWS, window, (key) => [key, by, only]),
  );
  root.append(h("div", { class: "page wide stack" }, header, body, empty));

  /** @param {Report} report */
  function draw(report) {
    const { total, buckets, complete } = report;
    fill(covered, coverage(report));
    // Half-read figures would pass for the whole.
    body.hidden = !complete || !report.rows.length;
    if (!complete)
      return fill(
        empty,
        emptyState(
          "clock",
          "Reading the stored events",
          `${plural(report.tasks_read, "task")} so far. This is done once.`,
        ),
      );
    const what = by === "tenant" ? "a task with a tenant" : "a task or a model call";
    const none = `Charts appear once ${what} has ended. A longer window may hold some.`;
    fill(empty, body.hidden && emptyState("telemetry", "Nothing in this window", none));
    const share = total.count ? percent(total.failures, total.count) : "";
    fill(
      stats,
      stat(units, count(total.count)),
      stat("Failures", count(total.failures), share),
      stat("Median latency", latency(total.p50), `95th percentile ${latency(total.p95)}`),
      stat("Tokens", count(tokens(total)), `${count(total.input_tokens)} in · ${count(total.output_tokens)} out`),
      cost(total).length > 0 && stat("Cost", cost(total), "Of the models that have prices"),
    );
    // By name, so that a series keeps its colour when another overtakes it.
    const names = report.series.flatMap(({ name }) => name ?? []).sort();
    const colourOf = (/** @type {string | null} */ name) => COLOURS[names.indexOf(name ?? "")] ?? REST;
    /** @param {(figures: Figures) => number} value */
    const split = (value) =>
      report.series.map(({ name, buckets }) => ({
        name: name ?? "all others",
        colour: colourOf(name),
        values: buckets.map(value),
      }));
    /** @param {"p50" | "p95"} rank */
    const line = (rank) => buckets.map((each) => each[rank] && each[rank] * 1000);
    charts.count.draw(
      report,
      split((each) => each.count),
    );
    charts.failures.draw(
      report,
      split((each) => each.failures),
    );
    charts.tokens.draw(report, split(tokens));
    charts.latency.draw(report, [
      { name: "median", colour: "var(--text)", values: line("p50") },
      { name: "95th percentile", colour: "var(--bad)", values: line("p95") },
    ]);
    rows.classList.toggle("unpriced", !report.rows.some((row) => cost(row).length));
    fill(more, report.rows.length > ROWS && `These are the busiest ${ROWS} of ${count(report.rows.length)}.`);
    const coloured = report.rows.slice(0, ROWS).map((row) => ({ ...row, colour: colourOf(row.name) }));
    sync(
      rows.tBodies[0],
      coloured,
      ({ name }) => name,
      (row) => figuresRow(row, href("telemetry", window, by, row.name)),
    );
  }

  let shown = false;
  const load = async () => {
    const report = await read("telemetry", { window, by, only }, signal);
    if (report.complete || !shown) draw(report);
    shown ||= report.complete;
  };
  poll(signal, 2000, load, (error) => shown || showUnavailable(empty, "Telemetry", error));
}

/** @param {Report} report */
function coverage({ start, end, bucket_seconds, oldest }) {
  const begins = oldest !== null && oldest > start ? ` The stored history begins at ${moment(oldest * 1000)}.` : "";
  return `From ${period(start * 1000, end * 1000)}, in steps of ${duration(bucket_seconds * 1000)}.${begins}`;
}

/** @param {Figures & {name: string, colour: string}} row @param {string} address */
function figuresRow({ name, colour, ...row }, address) {
  const label = styled(h("span", { class: "key" }, live ? h("a", { href: address }, name) : name), { colour });
  const cells = [
    label,
    count(row.count),
    count(row.failures),
    latency(row.p50),
    latency(row.p95),
    count(row.input_tokens),
    count(row.output_tokens),
    cost(row),
  ];
  return h(
    "tr",
    {},
    cells.map((cell) => h("td", {}, cell)),
  );
}
