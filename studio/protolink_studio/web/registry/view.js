import { folded } from "../mesh/content.js";
import { live, poll, read } from "../mesh/data.js";
import { avatar, canChat, pageHeader, showUnavailable, stat } from "../mesh/page.js";
import { choices, href, keepChoices } from "../shell/router.js";
import { badge, button, emptyState, openDialog, searchBox } from "../ui/components.js";
import { fill, h, sync } from "../ui/dom.js";
import { count, plural } from "../ui/format.js";
import { scheduleRuns } from "./schedule.js";

/** @import { Card, Registered } from "../mesh/types.js" */

const SKILLS_SHOWN = 5;

/** @type {import("../shell/router.js").Mount} */
export function mount(root, { signal }) {
  /** @type {Registered[] | undefined} */
  let agents;
  const search = searchBox("Find an agent or a skill", () => {
    keepChoices(href("registry"), [["search", search.input.value]]);
    draw();
  });
  search.input.value = choices().get("search") ?? "";
  const [stats, grid, empty] = [h("div", { class: "stats" }), h("div", { class: "agents" }), h("div")];
  const header = pageHeader("Registry", "The agents and flows of this mesh.", search.element);
  root.append(h("div", { class: "page stack" }, header, stats, grid, empty));

  function draw() {
    if (!agents) return;
    const wanted = search.input.value.trim().toLowerCase();
    const shown = agents.filter(({ card }) => searchText(card).includes(wanted));
    fill(stats, agents.length > 0 && totals(agents));
    sync(grid, shown, ({ card }) => card.name, agentCard);
    const how = [
      "Serve a file with ",
      h("code", {}, "protolink-bus serve agents.py"),
      ", or build some in the Studio.",
    ];
    const studio = h("a", { class: "button primary", href: href("studio") }, "Open the Studio");
    const none = () =>
      agents?.length
        ? emptyState("search", "No agent matches", "The search reads names, descriptions, tags and skills.")
        : emptyState("registry", "No agents yet", how, studio);
    sync(empty, shown.length ? [] : [agents.length], String, none);
  }

  const load = async () => {
    agents = await read("agents", {}, signal);
    draw();
  };
  poll(signal, 1000, load, (error) => agents || showUnavailable(empty, "The registry", error));
}

/** @param {Card} card */
function searchText({ name, description, tags = [], skills = [] }) {
  return [name, description, ...tags, ...skills.map(({ id }) => id)].join(" ").toLowerCase();
}

/** @param {Registered[]} agents */
function totals(agents) {
  const cards = agents.map(({ card }) => card);
  const up = cards.filter(({ replicas }) => replicas?.length).length;
  return [
    stat("Agents up", count(up), up < cards.length && `${count(cards.length - up)} down`),
    stat("Workers", count(new Set(cards.flatMap(({ replicas = [] }) => replicas)).size)),
    stat("Skills", count(cards.flatMap(({ skills = [] }) => skills).length)),
    stat("Queued", count(agents.reduce((sum, { queue_depth }) => sum + queue_depth, 0))),
  ];
}

/** @param {Registered} agent */
function agentCard({ card, queue_depth, schedules }) {
  const { name, description, role = "worker", version = "1.0.0", skills = [], replicas = [] } = card;
  const about = [role, `v${version}`, card.advertised === false && "not advertised"].filter(Boolean).join(" · ");
  const outdated = card.outdated_replicas?.length;
  const more = skills.length - SKILLS_SHOWN;
  return h(
    "article",
    { class: "agent card", "aria-label": name },
    h(
      "header",
      { class: "row" },
      avatar(card),
      h("div", { class: "spacer clip" }, h("h2", { class: "clip" }, name), h("small", { class: "muted" }, about)),
      replicas.length ? badge(plural(replicas.length, "replica"), "good") : badge("Down", "bad"),
    ),
    h("p", { class: "muted" }, description),
    h(
      "div",
      { class: "chips" },
      skills.slice(0, SKILLS_SHOWN).map((skill) => h("span", { class: "chip", title: skill.description }, skill.id)),
      more > 0 && h("span", { class: "chip" }, `+${more}`),
    ),
    schedules.map((each) => scheduleRuns(each, replicas.length > 0)),
    outdated
      ? h("div", { class: "notice warn" }, `Another version is served by ${plural(outdated, "replica")}.`)
      : null,
    h(
      "footer",
      { class: "row" },
      h("span", { class: `spacer queue ${queue_depth ? "warn" : ""}` }, `${count(queue_depth)} queued`),
      button("Details", () => showDetails(card), { tone: "quiet" }),
      h("a", { class: "button quiet", href: href("runs", "agent", name) }, "Runs"),
      live && canChat(card) && h("a", { class: "button", href: href("chat", name) }, "Chat"),
    ),
  );
}

/** @param {Card} card */
function showDetails(card) {
  const { skills = [], replicas = [], tags = [], outdated_replicas = [] } = card;
  const drawn = skills.map(({ id, description, input_schema }) =>
    h(
      "div",
      {},
      h("code", {}, id),
      h("p", { class: "muted" }, description),
      input_schema !== undefined && folded("Arguments", () => input_schema),
    ),
  );
  const workers = replicas.map((id) => h("code", {}, id, outdated_replicas.includes(id) && " (another version)"));
  const body = h(
    "div",
    { class: "dialog-body stack" },
    h("p", {}, card.description),
    tags.length > 0 &&
      h(
        "div",
        { class: "chips" },
        tags.map((tag) => h("span", { class: "chip" }, tag)),
      ),
    skills.length > 0 && [h("h3", {}, "Skills"), ...drawn],
    h("h3", {}, "Replicas"),
    workers.length ? workers : h("p", { class: "muted" }, "None is up. Its tasks are kept until one is."),
    folded("The whole card", () => card),
  );
  openDialog(card.name, body);
}
