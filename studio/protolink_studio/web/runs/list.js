import { STATES, stateBadge } from "../mesh/content.js";
import { live, poll, read } from "../mesh/data.js";
import { showUnavailable, tenantBox } from "../mesh/page.js";
import { hasEnded } from "../mesh/tree.js";
import { choices, here, href, keepChoices, navigate } from "../shell/router.js";
import { button, emptyState, searchBox, table } from "../ui/components.js";
import { fill, h, sync } from "../ui/dom.js";
import { duration, moment } from "../ui/format.js";

/** @import { Registered, Summary } from "../mesh/types.js" */

/** @typedef {{runs: Summary[], next: string | null, searched_to: string | null}} Page */

const PAGE = 50;
/** Each list's address when it was left, by its plain one. @type {Map<string, string>} */
const leftAt = new Map();

/** @param {Record<string, string>} source */
const plainAddress = (source) => (source.archive ? href("runs", "archive") : href("runs"));

/** The way back from a run, with the filters that led to it. @param {Record<string, string>} source */
export const lastList = (source) => leftAt.get(plainAddress(source)) ?? plainAddress(source);

/** The filters and the pages that the address holds. @param {string} agent The one that its path names, if any. */
function placeInAddress(agent) {
  const kept = choices();
  const filters = Object.fromEntries(
    ["search", "agent", "state", "tenant", "children"].map((key) => [key, kept.get(key) ?? ""]),
  );
  return { filters: agent ? { ...filters, agent, children: "1" } : filters, pages: kept.getAll("before") };
}

/** The runs, with their filters and pages. @param {string} firstAgent @param {Record<string, string>} source @param {AbortSignal} signal */
export function runList(firstAgent, source, signal) {
  const place = placeInAddress(firstAgent);
  let [current, typing] = [new AbortController(), 0];
  /** @type {Page} */
  let shown = { runs: [], next: null, searched_to: null };

  const search = searchBox("Search prompts and ids", () => {
    clearTimeout(typing);
    typing = setTimeout(filter, 250);
  });
  const agent = h("select", { "aria-label": "Agent", onchange: chooseAgent });
  const states = Object.entries(STATES).map(([value, [label]]) => new Option(label, value));
  const state = h("select", { "aria-label": "State", onchange: filter }, new Option("Any state", ""), states);
  const tenant = tenantBox(place.filters.tenant, filter);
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
  const older = button("Older", () => turnTo([...place.pages, shown.next ?? ""]));
  const pager = h("div", { class: "row" }, number, newer, older);
  const looking = h("p", { class: "looking muted busy", role: "status" }, "Reading back through the stored tasks");
  const exact = h("div");
  const reached = h("span", { class: "muted", role: "status" });
  const [further, halt] = [button("Search further back", searchOn), button("Stop searching", stopSearching)];
  const reach = h("div", { class: "row reach" }, reached, further, halt);
  card.hidden = pager.hidden = reach.hidden = true;

  /** @param {Registered[]} agents */
  function listAgents(agents) {
    const names = new Set([...agents.map(({ card }) => card.name), place.filters.agent].filter(Boolean));
    fill(
      agent,
      new Option("Any agent", ""),
      [...names].map((name) => new Option(name, name)),
    ).value = place.filters.agent;
  }

  /** Delegated tasks are most of some agents' work. */
  function chooseAgent() {
    children.checked = Boolean(agent.value);
    filter();
  }

  function filter() {
    if (signal.aborted) return; // typing's timer may fire after the page is left
    const [text, all] = [search.input.value.trim(), children.checked ? "1" : ""];
    place.filters = { search: text, agent: agent.value, state: state.value, tenant: tenant.value, children: all };
    turnTo([]);
  }

  /** @param {string[]} pages The cursor of each page after the first, up to the one to show. */
  function turnTo(pages) {
    const until = takeOver();
    place.pages = pages;
    keepChoices(plainAddress(source), [...Object.entries(place.filters), ...pages.map((page) => ["before", page])]);
    leftAt.set(plainAddress(source), here());
    card.ariaBusy = "true";
    reach.hidden = true;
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

  /** End the reading under way, and give the signal for the next. */
  function takeOver() {
    current.abort();
    current = new AbortController();
    return AbortSignal.any([signal, current.signal]);
  }

  /** Add older matches to the page as they are found, until it is full or nothing is left. */
  async function searchOn() {
    const until = takeOver();
    draw(shown, true);
    halt.focus();
    try {
      do {
        /** @type {Page} */
        const more = await read("runs", { ...place.filters, ...source, before: shown.next ?? "" }, until);
        // A task that has left its queue meanwhile is met twice.
        const runs = [...new Map([...shown.runs, ...more.runs].map((run) => [run.id, run])).values()];
        draw({ ...more, runs, searched_to: runs.length < PAGE ? more.searched_to : null }, true);
      } while (shown.searched_to);
    } catch (error) {
      if (until.aborted) return;
      draw(shown);
      showUnavailable(empty, "The runs", /** @type {Error} */ (error));
    }
  }

  function stopSearching() {
    current.abort();
    draw(shown);
    further.focus();
  }

  /** @param {Page} page @param {boolean} [searching] */
  function draw(page, searching = false) {
    const { length } = place.pages;
    const { search, agent, state, tenant } = place.filters;
    sync(
      rows.tBodies[0],
      page.runs,
      ({ id }) => id,
      (run) => row(run, source.archive ? "archive" : "task"),
    );
    [shown, card.hidden, card.ariaBusy] = [page, !page.runs.length, "false"];
    const next = !page.searched_to && page.next;
    [reach.hidden, further.hidden, halt.hidden] = [!page.searched_to, searching, !searching];
    if (page.searched_to) fill(reached, `Searched back to ${moment(page.searched_to)}. There are older runs.`);
    [newer.disabled, older.disabled, pager.hidden] = [!length, !next, !length && !next];
    looking.hidden = true;
    fill(number, `Page ${length + 1}`);
    const how = ["Send a task from Chat, or with ", h("code", {}, "protolink-bus task submit"), "."];
    const none = () =>
      search || agent || state || tenant
        ? emptyState(
            "search",
            `No run matches${page.searched_to ? " so far" : ""}`,
            "The search reads ids and the start of each prompt.",
          )
        : emptyState("runs", "No runs yet", source.archive ? "A run store keeps each run once it has finished." : how);
    fill(empty, card.hidden && none());
  }

  turnTo(place.pages);
  const delegated = h("label", { class: "row" }, children, "Delegated tasks");
  return [
    h("div", { class: "row filters" }, search.element, agent, state, tenant, delegated),
    exact,
    looking,
    reach,
    card,
    empty,
    pager,
  ];
}

/** @param {Summary} run @param {string} section */
function row({ id, agent, state, waiting, due, title, created_at, updated_at, context }, section) {
  // A snapshot holds a delegated task only inside its run.
  const address = href("runs", section, live ? id : id.split("~")[0]);
  const cells = [
    h("span", { title: due && `Until ${moment(due)}` }, stateBadge(waiting ?? state)),
    h("a", { href: address, class: "clip", title: id }, title || id),
    h(
      "span",
      { class: "clip" },
      agent,
      context?.tenant && h("span", { class: "muted for", title: context.tenant }, ` for ${context.tenant}`),
    ),
    moment(created_at),
    hasEnded(state) ? (updated_at ? duration(Date.parse(updated_at) - Date.parse(created_at)) : "–") : "",
  ];
  const open = (/** @type {Event} */ { target }) => target instanceof HTMLAnchorElement || navigate(address);
  return h(
    "tr",
    { onclick: open },
    cells.map((cell) => h("td", {}, cell)),
  );
}
