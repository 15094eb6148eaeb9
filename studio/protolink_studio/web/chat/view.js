import { live, poll, read, write } from "../mesh/data.js";
import { avatar, canChat, showUnavailable } from "../mesh/page.js";
import { href } from "../shell/router.js";
import { badge, emptyState } from "../ui/components.js";
import { fill, h, sync } from "../ui/dom.js";
import { icon } from "../ui/icons.js";
import { composer } from "./composer.js";
import { addTurn, conversations, newId } from "./conversations.js";
import { chatTurn } from "./turn.js";

/** @import { Card, Registered } from "../mesh/types.js" */

/** The address is chat/AGENT/CONVERSATION, so a reload finds its way back. @type {import("../shell/router.js").Mount} */
export function mount(root, { path: [agent, id], signal }) {
  if (!live)
    return void root.append(
      emptyState("chat", "Chat needs a bus", [
        "Start ",
        h("code", {}, "protolink-bus dashboard"),
        " to talk to your agents.",
      ]),
    );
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
    agent && [header, ...conversation(agent, id ?? `chat-${newId()}`, signal, listRecent)],
  );
  root.append(h("div", { class: "chat" }, side, main));
  main.querySelector("textarea")?.focus();

  function listRecent() {
    const links = conversations().map((each) => {
      const address = href("chat", each.agent, each.id);
      const text = h(
        "span",
        { class: "node-text" },
        h("span", { class: "clip" }, each.title),
        h("small", { class: "clip" }, each.agent),
      );
      return h("a", { href: address, "aria-current": location.pathname === address && "page" }, text);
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
      (card) => agentLink(card, card.name === agent),
    );
    if (agent) return sync(header, [cards.find(({ name }) => name === agent) ?? { name: agent }], () => "", heading);
    const how =
      "An agent with a model or a handler, or a flow, appears here once it is served, unless it sets expose_chat=False.";
    const text = cards.length ? "Choose an agent or a flow on the left." : how;
    sync(main, [text], String, () =>
      emptyState("chat", cards.length ? "Start a conversation" : "Nobody to chat with yet", text),
    );
  }

  listRecent();
  poll(signal, 2000, load, (error) => agent || showUnavailable(main, "The agents", error));
}

/** @param {Card} card @param {boolean} current */
function agentLink(card, current) {
  const about = card.replicas ? card.description : "Down";
  const text = h(
    "span",
    { class: "node-text" },
    h("b", { class: "clip" }, card.name),
    h("small", { class: "clip" }, about),
  );
  return h("a", { href: href("chat", card.name), "aria-current": current && "true" }, avatar(card), text);
}

/** @param {Card} card */
function heading(card) {
  return h(
    "div",
    { class: "row" },
    h("h2", {}, card.name),
    card.replicas ? badge("Up", "good") : badge(card.capabilities ? "Down" : "Not open to chat", "bad"),
    h("span", { class: "muted clip spacer" }, card.description),
    h("a", { class: "button", href: href("chat", card.name) }, icon("plus"), "New chat"),
  );
}

/** @param {string} agent @param {string} id Its session's. @param {AbortSignal} signal @param {() => void} onTurn */
function conversation(agent, id, signal, onTurn) {
  const hint = emptyState(
    "chat",
    `Ask ${agent}`,
    "Its calls and delegations show as they happen. You can leave and come back.",
  );
  const turns = h("div", { class: "turns" });
  const scroller = h("div", { class: "transcript" }, turns);

  /** The transcript follows the newest text, unless the reader has scrolled away. @param {() => void} draw */
  function following(draw) {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
    draw();
    if (atEnd) scroller.scrollTop = scroller.scrollHeight;
  }

  const known = conversations().find((each) => each.id === id)?.turns ?? [];
  fill(turns, known.length ? known.map((turn) => chatTurn(turn, signal, following)) : hint);
  const { element } = composer(`Message ${agent}`, async (prompt, turn) => {
    await write("chat", { agent, prompt, id: turn, session_id: id });
    addTurn(id, agent, turn, prompt);
    if (signal.aborted) return;
    history.replaceState(null, "", href("chat", agent, id));
    hint.remove();
    turns.append(chatTurn(turn, signal, following));
    scroller.scrollTop = scroller.scrollHeight;
    onTurn();
  });
  return [scroller, element];
}
