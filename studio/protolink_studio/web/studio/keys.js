import { openDialog, reporting, table } from "../ui/components.js";
import { h } from "../ui/dom.js";
import { GRID } from "./canvas/geometry.js";
import { idAt } from "./canvas/pointer.js";

/** @import { Editor } from "./editor.js" */

/** @type {Record<string, [number, number]>} */
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** The help dialog is drawn from this table too. @type {{keys: string[], shown?: string, does: string, run: (editor: Editor, event: KeyboardEvent) => unknown}[]} */
const BINDINGS = [
  { keys: ["+", "="], shown: "+", does: "Zoom in", run: ({ canvas }) => canvas.viewport.zoomBy(1.25) },
  { keys: ["-"], does: "Zoom out", run: ({ canvas }) => canvas.viewport.zoomBy(0.8) },
  {
    keys: ["0", "1"],
    shown: "0",
    does: "Zoom to 100%",
    run: ({ canvas }) => canvas.viewport.zoomBy(1 / canvas.viewport.zoom),
  },
  {
    keys: ["F"],
    does: "Fit to view; with Shift, find the selection",
    run: ({ canvas }, { shiftKey }) => (shiftKey ? canvas.findSelection() : canvas.fit()),
  },
  { keys: [" "], shown: "Space", does: "Hold it and drag to pan", run: space },
  { keys: ["L"], does: "Arrange", run: (editor) => editor.arrange() },
  {
    keys: Object.keys(ARROWS),
    shown: "Arrows",
    does: "Nudge the selected node, or pan; further with Shift",
    run: arrow,
  },
  { keys: ["Enter"], does: "Select the node in focus, then go to its form", run: enter },
  { keys: ["C"], does: "Connect: then Tab to a lit node, and Enter", run: (editor) => editor.connect() },
  { keys: ["Ctrl+D"], does: "Duplicate", run: (editor) => editor.duplicate() },
  { keys: ["Delete", "Backspace"], does: "Delete", run: (editor) => editor.deleteSelection() },
  { keys: ["Ctrl+Z"], does: "Undo", run: ({ store }) => store.undo() },
  { keys: ["Ctrl+Shift+Z", "Ctrl+Y"], does: "Redo", run: ({ store }) => store.redo() },
  { keys: ["Ctrl+S"], does: "Export", run: (editor) => editor.exportFile() },
  { keys: ["/"], does: "Search the palette", run: (editor) => focus(editor, ".palette input") },
  { keys: ["Escape"], does: "Leave a field, give up an edge, or deselect", run: cancel },
  { keys: ["?"], does: "These keys", run: showKeys },
];

/** @param {Editor} editor @param {KeyboardEvent} event */
export function handleKey(editor, event) {
  if (!event.key || event.altKey || event.isComposing || document.querySelector("dialog[open]")) return;
  const key = event.key.length === 1 ? event.key.toUpperCase() : event.key;
  const name = event.ctrlKey || event.metaKey ? `Ctrl+${event.shiftKey ? "Shift+" : ""}${key}` : key;
  const target = /** @type {Element} */ (event.target);
  if (inField(target) && name !== "Escape" && name !== "Ctrl+S") return;
  if (name === "Enter" && !idAt(target, "node")) return;
  if (name === " " && target.matches("button, summary")) return;
  const binding = BINDINGS.find(({ keys }) => keys.includes(name));
  if (!binding) return;
  event.preventDefault();
  reporting(() => binding.run(editor, event))();
}

export function showKeys() {
  const rows = BINDINGS.map(({ keys, shown, does }) => [
    (shown ? [shown] : keys).flatMap((key) => [h("kbd", {}, key), " "]),
    does,
  ]);
  openDialog("Keys", h("div", { class: "dialog-body" }, table(["Key", "Does"], rows)));
}

/** @param {Element} target */
const inField = (target) => target.matches("input, select, textarea");

/** @param {Editor} editor @param {string} selector */
const focus = (editor, selector) => /** @type {HTMLElement | null} */ (editor.element.querySelector(selector))?.focus();

/** @param {Editor} editor @param {KeyboardEvent} event */
function arrow(editor, { key, shiftKey }) {
  const [dx, dy] = ARROWS[key].map((sign) => sign * (shiftKey ? 5 : 1));
  if (editor.store.node) editor.nudge(dx * GRID, dy * GRID);
  else editor.canvas.viewport.pan(-dx * 48, -dy * 48);
}

/** @param {Editor} editor @param {KeyboardEvent} event */
function enter(editor, { target }) {
  const id = idAt(target, "node") ?? "";
  if (editor.canvas.connecting) editor.canvas.finishEdge(id);
  else if (editor.store.node?.id === id) focus(editor, ".inspector input");
  else editor.store.select({ type: "node", id });
}

/** It presses a node as it does a button, but leaves the focus there, since a drag may follow. @param {Editor} editor @param {KeyboardEvent} event */
function space(editor, event) {
  const id = idAt(event.target, "node");
  if (id && !event.repeat && id !== editor.store.node?.id) enter(editor, event);
}

/** @param {Editor} editor @param {KeyboardEvent} event */
function cancel({ canvas, store }, { target }) {
  if (canvas.connecting) canvas.finishEdge();
  else if (!inField(/** @type {Element} */ (target))) store.select(null);
  else if (store.node) canvas.focusNode(store.node.id);
  else canvas.element.focus();
}
