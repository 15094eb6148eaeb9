import { boot } from "../../shell/boot.js";
import { badge, button, iconButton, reporting } from "../../ui/components.js";
import { fill, h } from "../../ui/dom.js";
import { showKeys } from "../keys.js";
import { projectName } from "../model/schema.js";
import { showDrafts } from "./drafts.js";
import { openOutput, statusBadge } from "./output.js";

/** @import { Editor } from "../editor.js" */

/** In milliseconds. Run and Stop share a place, so the second click of a double click would undo the first. */
const SETTLE = 700;

const divider = () => h("span", { class: "divider" });

/** The bar above the canvas. @param {Editor} editor */
export function toolbar(editor) {
  const { store, session } = editor;
  const showProject = () => store.select(null);
  const name = h("button", {
    type: "button",
    class: "project-name clip",
    title: "Edit the project",
    onclick: showProject,
  });
  const health = h("button", { type: "button", class: "health", "aria-live": "polite", onclick: showProject });
  const status = h("button", {
    type: "button",
    class: "run-status",
    title: "Show the logs",
    onclick: () => openOutput(editor, "Logs"),
  });
  const picker = h("input", { type: "file", accept: ".json,application/json", hidden: true });
  const importPicked = async () => {
    const file = picker.files?.[0];
    picker.value = "";
    if (file) await editor.importFile(file);
  };
  picker.addEventListener("change", reporting(importPicked));
  const undo = iconButton("undo", "Undo", () => store.undo(), "Ctrl+Z");
  const redo = iconButton("redo", "Redo", () => store.redo(), "Ctrl+Shift+Z");
  const run = button("Run", () => busy(() => editor.run()), { icon: "play", tone: "primary" });
  const stop = button("Stop", () => busy(() => session.stop()), { icon: "stop", tone: "danger" });
  let [pending, wasRunning, settling] = [false, false, 0];

  /** @param {() => Promise<void>} action */
  async function busy(action) {
    if (pending) return;
    pending = true;
    await action().finally(() => (pending = false));
  }

  function settle() {
    run.disabled = stop.disabled = true;
    clearTimeout(settling);
    settling = setTimeout(() => (run.disabled = stop.disabled = false), SETTLE);
  }

  function draw() {
    if (wasRunning !== session.running) settle();
    wasRunning = session.running;
    name.textContent = projectName(store.blueprint);
    [undo.disabled, redo.disabled] = [!store.canUndo, !store.canRedo];
    [run.hidden, stop.hidden] = [session.running || !boot.features.includes("run"), !session.running];
    status.hidden = session.status.state === "idle";
    fill(status, statusBadge(session.status));
    fill(health, healthBadge(editor));
  }
  store.addEventListener("change", draw);
  for (const event of ["report", "status"]) session.addEventListener(event, draw);
  draw();

  return h(
    "header",
    { class: "toolbar" },
    [name, health, h("span", { class: "spacer" }), undo, redo, divider()],
    iconButton("restore", "Restore the starter", () => editor.restoreStarter()),
    iconButton("trash", "Clear the canvas", () => editor.clear()),
    divider(),
    button("Drafts", () => showDrafts(editor), { tone: "quiet" }),
    button("Import", () => picker.click(), { icon: "upload", tone: "quiet" }),
    button("Export", () => editor.exportFile(), { icon: "download", tone: "quiet" }),
    [picker, divider(), status, button("Code", () => editor.showCode(), { icon: "code" }), run, stop],
  );
}

/** @param {Editor} editor */
function healthBadge({ session }) {
  const count = (/** @type {unknown[]} */ items, /** @type {string} */ noun) =>
    `${items.length} ${noun}${items.length > 1 ? "s" : ""}`;
  const problems = session.findings.filter(({ error }) => error);
  const { warnings = [] } = session.report ?? {};
  if (session.offline) return badge("Not checked: no server", "warn");
  if (problems.length) return badge(count(problems, "error"), "bad");
  if (!boot.served) return badge("Offline copy");
  if (warnings.length) return badge(count(warnings, "warning"), "warn");
  return session.report ? badge("Valid", "good") : badge("Checking");
}

/** The controls that float over the canvas. @param {Editor} editor */
export function viewControls(editor) {
  const { canvas } = editor;
  const { viewport } = canvas;
  const level = h(
    "button",
    {
      type: "button",
      class: "zoom-level",
      title: "Zoom to 100% (0)",
      onclick: () => viewport.zoomBy(1 / viewport.zoom),
    },
    "100%",
  );
  viewport.addEventListener("change", () => fill(level, `${Math.round(viewport.zoom * 100)}%`));
  return h(
    "div",
    { class: "view-controls", role: "toolbar", "aria-label": "View" },
    iconButton("minus", "Zoom out", () => viewport.zoomBy(0.8), "-"),
    level,
    iconButton("plus", "Zoom in", () => viewport.zoomBy(1.25), "+"),
    divider(),
    iconButton("fit", "Fit to view", () => canvas.fit(), "F"),
    iconButton("target", "Find the selection", () => canvas.findSelection(), "Shift+F"),
    iconButton("layout", "Arrange", () => editor.arrange(), "L"),
    divider(),
    iconButton("keyboard", "Keys", showKeys, "?"),
  );
}
