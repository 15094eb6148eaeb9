import { reporting, searchBox } from "../../ui/components.js";
import { fill, h } from "../../ui/dom.js";
import { icon } from "../../ui/icons.js";
import { NODE } from "../canvas/geometry.js";
import { catalog } from "../model/schema.js";

/** @import { Editor } from "../editor.js" */
/** @import { Kind, Values } from "../model/types.js" */
/** @typedef {{kind: Kind, label: string, detail: string, config?: Values}} Entry */

const DRAG_TYPE = "application/x-protolink-node";
/** A search also finds each value of these fields, such as a provider. @type {Partial<Record<Kind, string>>} */
const VARIETIES = { llm: "provider", tool: "builtin", flow: "flow_type", module: "module_type" };

/** @type {Entry[]} */
const KINDS = Object.entries(catalog.kinds).map(([kind, { title, schema }]) => ({
  kind: /** @type {Kind} */ (kind),
  label: title,
  detail: schema.description ?? "",
}));

/** @type {Entry[]} */
const PRESETS = KINDS.flatMap(({ kind, label: title }) => {
  const key = VARIETIES[kind] ?? "";
  return (catalog.kinds[kind].schema.properties?.[key]?.enum ?? []).map((value) => {
    const label = value[0].toUpperCase() + value.slice(1).replaceAll("_", " ");
    return { kind, label, detail: `${title} · ${value}`, config: { ...catalog.kinds[kind].initial, [key]: value } };
  });
});
const ENTRIES = [...KINDS, ...PRESETS];

/** The nodes to add: by a click, Enter, or a drag onto the canvas. @param {Editor} editor */
export function palette(editor) {
  const list = h("div", { class: "palette-list" });
  const { input: search, element: box } = searchBox("Search nodes", draw);
  search.addEventListener("keydown", ({ key }) => key === "Enter" && list.querySelector("button")?.click());

  function draw() {
    const query = search.value.trim().toLowerCase();
    const has = (/** @type {string} */ text) => text.toLowerCase().includes(query);
    const matches = new Set([
      ...ENTRIES.filter(({ label }) => has(label)),
      ...ENTRIES.filter(({ detail }) => has(detail)),
    ]);
    const found = query ? [...matches] : KINDS;
    fill(
      list,
      found.length
        ? found.map(item)
        : h("p", { class: "muted" }, "No node matches. Try a provider, a tool or a type of flow."),
    );
  }

  /** @param {Entry} entry */
  function item(entry) {
    const ondragstart = (/** @type {DragEvent} */ event) =>
      event.dataTransfer?.setData(DRAG_TYPE, String(ENTRIES.indexOf(entry)));
    const onclick = reporting(() => editor.add(entry.kind, entry));
    return h(
      "button",
      {
        type: "button",
        class: "palette-item",
        draggable: "true",
        "data-kind": entry.kind,
        "aria-label": `Add ${entry.label}`,
        title: entry.detail,
        onclick,
        ondragstart,
      },
      h("span", { class: "kind-icon" }, icon(entry.kind)),
      h("span", { class: "node-text" }, h("b", {}, entry.label), h("small", {}, entry.detail)),
    );
  }

  const { element, viewport } = editor.canvas;
  element.addEventListener("dragover", (event) => event.preventDefault());
  element.addEventListener("drop", (event) => {
    event.preventDefault();
    const [entry, file] = [
      ENTRIES[Number.parseInt(event.dataTransfer?.getData(DRAG_TYPE) ?? "", 10)],
      event.dataTransfer?.files[0],
    ];
    const { x, y } = viewport.toWorld(event);
    if (entry) reporting(() => editor.add(entry.kind, entry, { x: x - NODE.width / 2, y: y - NODE.height / 2 }))();
    else if (file) reporting(() => editor.importFile(file))();
  });
  draw();
  return h("aside", { class: "palette", "aria-label": "Palette" }, box, list);
}
