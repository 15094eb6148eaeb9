import { STATES, stateBadge } from "../mesh/content.js";
import { live, poll, read } from "../mesh/data.js";
import { searchBox, showUnavailable } from "../mesh/page.js";
import { hasEnded } from "../mesh/tree.js";
import { href, navigate } from "../shell/router.js";
import { button, emptyState, table } from "../ui/components.js";
import { fill, h, sync } from "../ui/dom.js";
import { duration, moment } from "../ui/format.js";

/** @import { Registered, Summary } from "../mesh/types.js" */

/** Where each list was left, so that Back from a run returns there. @type {Map<string, {filters: Record<string, string>, pages: string[]}>} */
const places = new Map();

/** The runs, with their filters and pages. @param {string} firstAgent @param {Record<string, string>} source @param {AbortSignal} signal */
export function runList(firstAgent, source, signal) {
  const key = JSON.stringify([firstAgent, source]);
  // Delegated tasks are most of some agents' work.
  const place = places.get(key) ?? { filters: { agent: firstAgent, children: firstAgent && "1" }, pages: [] };
  places.set(key, place);
  let [current, typing, next] = [new AbortController(), 0, ""];

  const search = searchBox("Search prompts and ids", () => {
    clearTimeout(typing);
    typing = setTimeout(filter, 250);
  });
  const agent = h("select", { "aria-label": "Agent", onchange: filter });
  const states = Object.entries(STATES).map(([value, [label]]) => new Option(label, value));
  const state = h("select", { "aria-label": "State", onchange: filter }, new Option("Any state", ""), states);
  const children = h("input", { type: "checkbox", onchange: filter, checked: Boolean(place.filters.children) });
  [search.input.value, state.value] = [place.filters.search ?? "", place.filters.state ?? ""];
  listAgents([]);
  read("agents", {}, signal).then(listAgents, () => {});

  const rows = table(["State", "Task", "Agent", "Started", "Took"], []);
  const [card, empty, number] = [
    h("div", { class: "card runs" }, rows),
    h("div"),
    h("span", { class: "muted spacer" }),
  ];
  const newer = button("Newer", () => turnTo(place.pages.slice(0, -1)));
  const older = button("Older", () => turnTo([...place.pages, next]));
  const pager = h("div", { class: "row" }, number, newer, older);
  const looking = h("p", { class: "looking muted busy", role: "status" }, "Reading back through the stored tasks");
  const exact = h("div");
  card.hidden = pager.hidden = true;

  /** @param {Registered[]} agents */
  function listAgents(agents) {
    const names = new Set([...agents.map(({ card }) => card.name), place.filters.agent].filter(Boolean));
    fill(
      agent,
      new Option("Any agent", ""),
      [...names].map((name) => new Option(name, name)),
    ).value = place.filters.agent;
  }

  function filter() {
    const [text, all] = [search.input.value.trim(), children.checked ? "1" : ""];
    place.filters = { search: text, agent: agent.value, state: state.value, children: all };
    turnTo([]);
  }

  /** @param {string[]} pages The cursor of each page after the first, up to the one to show. */
  function turnTo(pages) {
    current.abort();
    [current, place.pages] = [new AbortController(), pages];
    const until = AbortSignal.any([signal, current.signal]);
    card.ariaBusy = "true";
    newer.disabled = older.disabled = true;
    fill(empty);
    looking.hidden = false;
    const query = { ...place.filters, ...source, before: pages.at(-1) ?? "" };
    // A whole id needs no search, which may have far to read.
    const id = place.filters.search;
    const offer = () => fill(exact, h("a", { href: href("runs", "task", id) }, `Open task ${id}`));
    fill(exact);
    if (id && live && !source.archive) read("task", { id }, until).then(offer, () => {});
    const failed = (/** @type {Error} */ error) => {
      if (card.ariaBusy !== "true") return;
      card.hidden = looking.hidden = true;
      showUnavailable(empty, "The runs", error);
    };
    poll(until, 1500, async () => draw(await read("runs", query, until)), failed);
  }

  /** @param {{runs: Summary[], next: string | null}} page */
  function draw(page) {
    const { length } = place.pages;
    const { search, agent, state } = place.filters;
    sync(
      rows.tBodies[0],
      page.runs,
      ({ id }) => id,
      (run) => row(run, source.archive ? "archive" : "task"),
    );
    [next, card.hidden, card.ariaBusy] = [page.next ?? "", !page.runs.length, "false"];
    [newer.disabled, older.disabled, pager.hidden] = [!length, !next, !length && !next];
    looking.hidden = true;
    fill(number, `Page ${length + 1}`);
    const how = ["Send a task from Chat, or with ", h("code", {}, "protolink-bus task submit"), "."];
    const none = () =>
      search || agent || state
        ? emptyState("search", "No run matches", "The search reads ids and the start of each prompt.")
        : emptyState("runs", "No runs yet", source.archive ? "A run store keeps each run once it has finished." : how);
    fill(empty, card.hidden && none());
  }

  turnTo(place.pages);
  const delegated = live && !source.archive && h("label", { class: "row" }, children, "Delegated tasks");
  return [
    h("div", { class: "row filters" }, search.element, agent, state, delegated),
    exact,
    looking,
    card,
    empty,
    pager,
  ];
}

/** @param {Summary} run @param {string} section */
function row({ id, agent, state, title, created_at, updated_at }, section) {
  const address = href("runs", section, id);
  const cells = [
    stateBadge(state),
    h("a", { href: address, class: "clip", title: id }, title || id),
    h("span", { class: "clip" }, agent),
    moment(created_at),
    hasEnded(state) ? duration(Date.parse(updated_at) - Date.parse(created_at)) : "",
  ];
  const open = (/** @type {Event} */ { target }) => target instanceof HTMLAnchorElement || navigate(address);
  return h(
    "tr",
    { onclick: open },
    cells.map((cell) => h("td", {}, cell)),
  );
}
