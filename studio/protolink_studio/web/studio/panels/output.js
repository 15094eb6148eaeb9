import { boot } from "../../shell/boot.js";
import { codeBlock } from "../../ui/code.js";
import { badge, button, emptyState, openDialog, tabs, toast } from "../../ui/components.js";
import { download, fill, h } from "../../ui/dom.js";
import { findingList } from "./findings.js";

/** @import { Editor } from "../editor.js" */
/** @import { Status } from "../model/types.js" */

/** @param {Status} status */
export function statusBadge({ state, exit_code }) {
  const text = state === "failed" ? `Failed with status ${exit_code}` : state[0].toUpperCase() + state.slice(1);
  return badge(text, state === "running" ? "good" : state === "failed" ? "bad" : "");
}

/** The one dialog for the Python, the blueprint's JSON and the logs. @param {Editor} editor @param {"Python" | "JSON" | "Logs"} first */
export function openOutput(editor, first) {
  const { session } = editor;
  const actions = h("div", { class: "row" });
  const panel = h("div", { class: "output-panel", role: "tabpanel" });
  /** @type {string} */
  let current = first;

  /** @param {string} filename @param {() => string} text */
  function saveButtons(filename, text) {
    const copy = async () => {
      if (!navigator.clipboard) throw new Error("This browser copies only on localhost or HTTPS. Download it instead.");
      await navigator.clipboard.writeText(text());
      toast("Copied.");
    };
    return [
      button("Copy", copy, { icon: "copy" }),
      button("Download", () => download(filename, text()), { icon: "download" }),
    ];
  }

  function python() {
    const { code } = session;
    const able = boot.features.includes("generate");
    const errors = able && !code ? session.findings.filter(({ error }) => error) : [];
    if (errors.length) {
      fill(actions);
      const why = h("p", { class: "muted" }, "There is no Python until these are fixed.");
      return fill(panel, why, h("div", { class: "findings" }, findingList(editor, errors, true)));
    }
    if (!code) {
      fill(actions);
      const why = boot.served
        ? "This server has no code generator."
        : "Export the blueprint, then open it with protolink-bus studio.";
      return fill(
        panel,
        emptyState(
          "code",
          "No Python yet",
          able ? "Turn the canvas into an ordinary module." : why,
          able && button("Generate", () => editor.generate(), { tone: "primary" }),
        ),
      );
    }
    fill(
      actions,
      saveButtons(code.filename, () => code.source),
    );
    const warnings = findingList(
      editor,
      (code.warnings ?? []).map((warning) => ({ ...warning, error: false })),
      true,
    );
    fill(panel, h("div", { class: "findings" }, warnings), codeBlock(code.source, "python"));
  }

  function json() {
    const { filename, text } = editor.exported;
    fill(
      actions,
      saveButtons(filename, () => text),
    );
    fill(panel, codeBlock(text, "json"));
  }

  function logs() {
    const { status } = session;
    const text = () => session.status.logs.join("\n");
    fill(actions, status.state !== "idle" && [statusBadge(status), ...saveButtons("studio.log", text)]);
    if (status.state === "idle")
      return fill(panel, emptyState("runs", "Nothing has run", "The project's output shows here while it runs."));
    const old = panel.querySelector(".log");
    const following = !old || old.scrollTop + old.clientHeight >= old.scrollHeight - 8;
    const block = old ?? h("pre", { class: "code log", tabindex: 0 });
    block.textContent = text();
    if (!old) fill(panel, block);
    if (following) block.scrollTop = block.scrollHeight;
  }

  /** @type {Record<string, () => unknown>} */
  const panels = { Python: python, JSON: json, Logs: logs };
  const header = h("div", { class: "row output-bar" });
  const dialog = openDialog("Output", [header, panel], "large");
  const switcher = tabs(Object.keys(panels), first, (name) => {
    current = name;
    panels[name]();
  });
  fill(header, switcher, h("span", { class: "spacer" }), actions);
  const open = new AbortController();
  dialog.addEventListener("close", () => open.abort());
  session.addEventListener("code", () => current === "Python" && python(), { signal: open.signal });
  session.addEventListener("status", () => current === "Logs" && logs(), { signal: open.signal });
}
