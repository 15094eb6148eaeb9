import { live, poll, read } from "../mesh/data.js";
import { pageHeader, showUnavailable, tenantBox } from "../mesh/page.js";
import { RequestList } from "../mesh/requests.js";
import { boot } from "../shell/boot.js";
import { choices, href, keepChoices } from "../shell/router.js";
import { emptyState } from "../ui/components.js";
import { fill, h } from "../ui/dom.js";
import { count } from "../ui/format.js";
import { runList } from "./list.js";

/**
 * The addresses: runs, runs/agent/NAME, runs/inbox, runs/archive, runs/task/ID and runs/archive/ID.
 * @type {import("../shell/router.js").Mount}
 */
export async function mount(root, { path: [section = "", name], signal }) {
  /** @type {Record<string, string>} */
  const source = section === "archive" ? { archive: "1" } : {};
  if (name && section !== "agent") return void root.append((await import("./run.js")).runPage(name, source, signal));

  const waiting = h("span", { class: "counter" });
  /** @param {string[]} path @param {import("../ui/dom.js").Child[]} label */
  const tab = (path, ...label) => {
    const current = (path[0] ?? "") === (section === "agent" ? "" : section);
    return h("a", { href: href("runs", ...path), "aria-current": current && "page" }, ...label);
  };
  const tabs = h(
    "nav",
    { class: "tabs", "aria-label": "Runs" },
    tab([], "All runs"),
    tab(["inbox"], "Inbox", waiting),
    boot.features.includes("archive") && tab(["archive"], "Archive"),
  );
  const [requests, rest] = [new RequestList(() => refresh(), signal, { links: true }), h("div")];
  const subtitle = {
    inbox: "Approvals, questions and unknown outcomes, from any depth of any run.",
    archive: "Finished runs in the run store.",
  }[section];
  const only = `Only the newest ${boot.snapshot?.runs?.length} runs are in this file. Older ones cannot be found here.`;
  const header = pageHeader(
    "Runs",
    subtitle ?? (boot.snapshot?.has_older_runs ? only : "Every task, newest first."),
    tabs,
  );
  let group = section === "inbox" && live ? (choices().get("group") ?? "") : "";
  const groups = h("select", { "aria-label": "Group", onchange: choose, hidden: true });
  let tenant = section === "inbox" && live ? (choices().get("tenant") ?? "") : "";
  const tenants = tenantBox(tenant, choose);
  const filter = h("div", { class: "row filters", hidden: !live }, groups, tenants);
  const body = section === "inbox" ? [filter, requests.element, rest] : runList(name ?? "", source, signal);
  root.append(h("div", { class: "page stack" }, header, body));

  function choose() {
    if (signal.aborted) return; // typing's timer may fire after the page is left
    [group, tenant] = [groups.length ? groups.value : group, tenants.value];
    keepChoices(href("runs", "inbox"), Object.entries({ group, tenant }));
    refresh();
  }

  /** A group stays on offer once it was seen, so that nothing moves under the pointer. @param {string[]} names */
  function listGroups(names) {
    const known = new Set([...groups.options].map(({ value }) => value));
    for (const name of new Set(["", group, ...names]))
      if (!known.has(name)) groups.append(new Option(name || "Any group", name, false, name === group));
    groups.hidden = groups.length < 2;
  }

  async function loadInbox() {
    const asked = { group, tenant };
    const inbox = await read("inbox", asked, signal);
    if (asked.group !== group || asked.tenant !== tenant) return;
    const all = inbox.total + inbox.elsewhere.length;
    fill(waiting, all > 0 && count(all));
    if (section !== "inbox") return;
    listGroups(inbox.groups);
    requests.show(inbox.requests, inbox.elsewhere);
    const more = inbox.total - inbox.requests.length;
    fill(
      rest,
      more > 0 &&
        h(
          "p",
          { class: "muted" },
          `${count(more)} newer ones ${live ? "follow as these are answered" : "are not in this file"}.`,
        ),
      !inbox.total &&
        emptyState("inbox", "Nothing waits for you", "When a task needs an approval or an answer, it appears here."),
    );
  }
  const refresh = poll(
    signal,
    1500,
    loadInbox,
    (error) => requests.element.firstChild || showUnavailable(rest, "The inbox", error),
  );
}
