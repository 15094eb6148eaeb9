import { live, poll, read } from "../mesh/data.js";
import { whenDeleted } from "../mesh/deleted.js";
import { avatar, canChat, showUnavailable } from "../mesh/page.js";
import { choices, here, href } from "../shell/router.js";
import { badge, emptyState } from "../ui/components.js";
import { fill, h, sync } from "../ui/dom.js";
import { icon } from "../ui/icons.js";
import { Conversation } from "./conversation.js";
import { chatAddress, conversations, forgetConversation } from "./conversations.js";

/** @import { Card, Registered } from "../mesh/types.js" */

/** The address is chat/AGENT/CONVERSATION?tenant=T, so a reload finds its way back. @type {import("../shell/router.js").Mount} */
export function mount(root, { path: [agent, id], signal }) {
  if (!live)
    return void root.append(
      emptyState("chat", "Chat needs a bus", [
        "Start ",
        h("code", {}, "protolink-bus dashboard"),
        " to talk to your agents.",
      ]),
    );
  const tenant = choices().get("tenant") ?? "";
  /** The first turns of the recent conversations. @type {Set<string>} */
  const watched = new Set();
  const [agents, recent, header] = [h("div"), h("div"), h("header")];
  const side = h(
    "nav",
    { class: "chat-side", "aria-label": "Conversations" },
    h("h3", {}, "Agents"),
    agents,
    h("h3", {}, "Recent"),
    recent,
  );
  const main = h(
    "div",
    { class: "chat-main" },
    agent && [header, ...new Conversation(agent, id, tenant, signal, listRecent).elements],
  );
  root.append(h("div", { class: agent ? "chat open" : "chat" }, side, main));
  main.querySelector("textarea")?.focus();

  /** @param {string} firstTurn */
  function watch(firstTurn) {
    if (watched.has(firstTurn)) return;
    watched.add(firstTurn);
    whenDeleted(firstTurn, signal, () => {
      forgetConversation(firstTurn);
      listRecent();
    });
  }

  function listRecent() {
    for (const { turns } of conversations()) watch(turns[0]);
    const links = conversations().map((each) => {
      const address = chatAddress(each.agent, each.id, each.tenant);
      const text = h(
        "span",
        { class: "node-text" },
        h("span", { class: "clip" }, each.title),
        h("small", { class: "clip" }, each.agent, each.tenant && ` for ${each.tenant}`),
      );
      return h("a", { href: address, "aria-current": here() === address && "page" }, text);
    });
    fill(recent, links.length ? links : h("p", { class: "muted" }, "None yet."));
  }

  async function load() {
    /** @type {Registered[]} */
    const registered = await read("agents", {}, signal);
    const cards = registered.map(({ card }) => card).filter(canChat);
    sync(
      agents,
      cards,
      ({ name }) => name,
      (card) => agentLink(card, card.name === agent, tenant),
    );
    if (agent)
      return sync(
        header,
        [cards.find(({ name }) => name === agent) ?? { name: agent }],
        () => "",
        (card) => heading(card, tenant),
      );
    const how =
      "An agent with a model or a handler, or a flow, appears here once it is served, unless it sets expose_chat=False.";
    const text = cards.length ? "Choose an agent or a flow." : how;
    sync(main, [text], String, () =>
      emptyState("chat", cards.length ? "Start a conversation" : "Nobody to chat with yet", text),
    );
  }

  listRecent();
  poll(signal, 2000, load, (error) => agent || showUnavailable(main, "The agents", error));
}

/** @param {Card} card @param {boolean} current @param {string} tenant */
function agentLink(card, current, tenant) {
  const about = card.replicas ? card.description : "Down";
  const text = h(
    "span",
    { class: "node-text" },
    h("b", { class: "clip" }, card.name),
    h("small", { class: "clip" }, about),
  );
  return h("a", { href: chatAddress(card.name, "", tenant), "aria-current": current && "true" }, avatar(card), text);
}

/** @param {Card} card @param {string} tenant */
function heading(card, tenant) {
  return h(
    "div",
    { class: "row" },
    h("a", { class: "button quiet square back", href: href("chat"), "aria-label": "All conversations" }, icon("back")),
    h("h2", { class: "clip" }, card.name),
    tenant && h("span", { class: "chip clip" }, `for ${tenant}`),
    card.replicas ? badge("Up", "good") : badge(card.capabilities ? "Down" : "Not open to chat", "bad"),
    h("span", { class: "muted clip spacer" }, card.description),
    h("a", { class: "button", href: chatAddress(card.name, "", tenant) }, icon("plus"), "New chat"),
  );
}
