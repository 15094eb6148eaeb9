import { button, iconButton, toast } from "../../ui/components.js";
import { fill, h } from "../../ui/dom.js";
import { icon } from "../../ui/icons.js";
import { byId } from "../model/edits.js";
import { swapLeftovers } from "../model/leftovers.js";
import { captions, fellowsOf, isTransition, MEMBER, members, TESTS } from "../model/links.js";
import { catalog, isObject, settings } from "../model/schema.js";
import { findingList } from "./findings.js";
import { drawForm, showError } from "./form.js";

/** @import { Editor } from "../editor.js" */
/** @import { Form } from "./form.js" */
/** @import { Blueprint, BlueprintNode, Edge, Unsaved, Values } from "../model/types.js" */

const LABEL = { properties: { label: { type: "string", title: "Label" } } };
const MEANING = { properties: { relation: { type: "string", title: "Meaning" } } };

/** The panel that edits the selected node or edge, or else the project. */
export class Inspector {
  element = h("aside", { class: "inspector", "aria-label": "Inspector" });
  #findings = h("div", { class: "findings" });
  #editor;
  #typing = false;
  /** By node, the settings of the providers and types that it had before. @type {Map<string, Values>} */
  #shelves = new Map();

  /** @param {Editor} editor */
  constructor(editor) {
    this.#editor = editor;
    editor.store.addEventListener("change", () => (this.#typing ? this.#showFindings() : this.#draw()));
    editor.store.addEventListener("select", () => {
      this.#draw();
      this.element.scrollTop = 0;
    });
    editor.session.addEventListener("report", () => this.#showFindings());
    this.#draw();
  }

  #draw() {
    const { node, edge } = this.#editor.store;
    const focused = this.element.querySelector(".field:focus-within")?.getAttribute("data-field");
    const [header, ...body] = node ? this.#node(node) : edge ? this.#edge(edge) : this.#project();
    fill(this.element, header, h("div", { class: "stack" }, this.#findings, body));
    /** @type {HTMLElement | null} */ (this.element.querySelector(`[data-field="${focused}"] select`))?.focus();
    this.#showFindings();
  }

  #project() {
    const { project } = this.#editor.store.blueprint;
    const bound = this.#bind((blueprint) => blueprint);
    return [
      h("header", {}, h("span", { class: "kind-icon" }, icon("settings")), h("h2", {}, "Project")),
      ...drawForm({ schema: catalog.project, given: project, values: project, path: ["project"], ...bound }),
      h("p", { class: "muted" }, "Select a node or an edge to edit it. To join two nodes, drag from a port."),
    ];
  }

  /** @param {BlueprintNode} node */
  #node(node) {
    const editor = this.#editor;
    const { title, schema } = catalog.kinds[node.kind];
    const find = (/** @type {Blueprint} */ blueprint) => byId(blueprint.nodes, node.id);
    const bound = this.#bind(find, (changed) => this.#tidy(/** @type {BlueprintNode} */ (changed), settings(node)));
    const entries = members(editor.store.blueprint, node.id).map((member) => [member.node.id, member.node.label]);
    const options = { entry_node: { "": "The first member", ...Object.fromEntries(entries) } };
    /** @type {Form["set"]} */
    const rename = (path, label) => {
      bound.set(path, label ?? title, false);
      const values = settings(find(editor.store.blueprint));
      for (const [key, field] of Object.entries(schema.properties ?? {})) {
        if (field["x-derived"])
          this.element
            .querySelector(`[data-field="config.${key}"] [placeholder]`)
            ?.setAttribute("placeholder", values[key]);
      }
    };
    return [
      h(
        "header",
        { "data-kind": node.kind },
        h("span", { class: "kind-icon" }, icon(node.kind)),
        h("h2", {}, title),
        iconButton("link", "Connect", () => editor.connect(), "C"),
        iconButton("copy", "Duplicate", () => editor.duplicate(), "Ctrl+D"),
        iconButton("trash", "Delete", () => editor.deleteSelection(), "Delete"),
      ),
      ...drawForm({ schema: LABEL, given: node, values: node, path: [], ...bound, set: rename }),
      ...drawForm({ schema, given: node.config, values: settings(node), path: ["config"], ...bound, options }),
      ...this.#connections(node),
    ];
  }

  /** @param {BlueprintNode} node @param {Values} before */
  #tidy(node, before) {
    const key = `${this.#editor.store.document} ${node.id}`;
    const shelf = this.#shelves.get(key) ?? {};
    this.#shelves.set(key, shelf);
    const moved = swapLeftovers(node, before, shelf);
    if (moved.length) toast(`Took out what no longer applies: ${moved.join(", ")}. Switching back restores it.`);
  }

  /** Also the keyboard's way to an edge. @param {BlueprintNode} node */
  #connections(node) {
    const { store } = this.#editor;
    const texts = captions(store.blueprint);
    const rows = store.blueprint.edges
      .filter(({ from, to }) => from === node.id || to === node.id)
      .map(({ id, from, to }) => {
        const other = byId(store.blueprint.nodes, from === node.id ? to : from);
        const onclick = () => {
          store.select({ type: "edge", id });
          this.element.querySelector("input")?.focus();
        };
        const parts = [
          icon(other.kind),
          h("span", { class: "clip" }, other.label),
          h("small", { class: "clip muted" }, texts.get(id)),
        ];
        return h("button", { type: "button", class: "connection", "data-kind": other.kind, onclick }, parts);
      });
    return rows.length ? [h("section", {}, h("h3", {}, "Connections"), rows)] : [];
  }

  /** @param {Edge} edge */
  #edge(edge) {
    const { store } = this.#editor;
    const find = (/** @type {Blueprint} */ blueprint) => byId(blueprint.edges, edge.id);
    const bound = this.#bind(find);
    const { set } = bound;
    const [from, to] = [edge.from, edge.to].map((id) => byId(store.blueprint.nodes, id));
    const reverse = () => store.edit((next) => Object.assign(find(next), { from: edge.to, to: edge.from }));
    const header = h(
      "header",
      {},
      h("span", { class: "kind-icon" }, icon("link")),
      h("h2", {}, "Edge"),
      iconButton("swap", "Reverse", reverse),
      iconButton("trash", "Delete", () => this.#editor.deleteSelection(), "Delete"),
    );
    const parts = [
      header,
      h(
        "p",
        { class: "row ends" },
        h("b", { class: "clip" }, from.label),
        icon("link"),
        h("b", { class: "clip" }, to.label),
      ),
      ...drawForm({ schema: catalog.edge, given: edge, values: edge, path: [], ...bound }, ["label", "order"]),
      ...this.#meaning(edge, from, to, bound),
    ];
    if (!edge.condition && !isTransition(store.blueprint, edge)) return parts;
    const given = isObject(edge.condition) ? edge.condition : {};
    const form = {
      schema: catalog.condition,
      given,
      values: given,
      path: ["condition"],
      ...bound,
      options: { test: TESTS },
    };
    const body = edge.condition
      ? [...drawForm(form), button("Remove the condition", () => set(["condition"], undefined, true))]
      : [button("Add a condition", () => set(["condition"], { test: "contains" }, true), { icon: "plus" })];
    const help = `After ${from.label}, the graph takes the first edge whose condition holds, else the one with none, else it ends.`;
    return [
      ...parts,
      h("section", { class: "stack" }, h("h3", {}, "Condition"), h("p", { class: "muted" }, help), body),
    ];
  }

  /**
   * Between two members of a graph, an edge at a flow could mean either of two things.
   * @param {Edge} edge @param {BlueprintNode} from @param {BlueprintNode} to @param {Pick<Form, "set" | "hold" | "unsaved">} bound
   */
  #meaning(edge, from, to, bound) {
    const [flow, member] = from.kind === "flow" ? [from, to] : [to, from];
    if (flow.kind !== "flow" || !fellowsOf(this.#editor.store.blueprint, from.id).has(to.id)) return [];
    const given = { relation: edge.relation === MEMBER ? MEMBER : "step" };
    const relation = {
      step: `${to.label} runs after ${from.label}`,
      [MEMBER]: `${member.label} is a member of ${flow.label}`,
    };
    return drawForm({ schema: MEANING, given, values: given, path: [], options: { relation }, ...bound });
  }

  /**
   * How a form reads and changes the selection.
   * @param {(blueprint: Blueprint) => Values} find @param {(item: Values) => void} [tidy]
   * @returns {Pick<Form, "set" | "hold" | "unsaved">}
   */
  #bind(find, tidy) {
    const { store } = this.#editor;
    const owner = store.selection;
    const isOwn = (/** @type {Unsaved} */ each) => each.owner?.type === owner?.type && each.owner?.id === owner?.id;
    const others = (/** @type {string[]} */ path) =>
      store.unsaved.filter((each) => !isOwn(each) || !`${each.field}.`.startsWith(`${path.join(".")}.`));
    /** @param {(blueprint: Blueprint) => void} change @param {string[]} path @param {boolean} redraw @param {Unsaved[]} unsaved */
    const edit = (change, path, redraw, unsaved) => {
      this.#typing = !redraw;
      store.edit(change, redraw ? undefined : path.join("."), unsaved);
      this.#typing = false;
    };
    /** @type {Form["hold"]} */
    const hold = (path, typed) =>
      edit(() => {}, path, !typed, [...others(path), ...(typed ? [{ owner, field: path.join("."), ...typed }] : [])]);
    /** @type {Form["set"]} */
    const set = (path, value, redraw) => {
      const change = (/** @type {Blueprint} */ next) => {
        const parent = path.slice(0, -1).reduce((item, key) => {
          if (!isObject(item[key])) item[key] = {};
          return item[key];
        }, find(next));
        if (value === undefined) delete parent[path[path.length - 1]];
        else parent[path[path.length - 1]] = value;
        if (redraw) tidy?.(find(next));
      };
      edit(change, path, redraw, others(path));
    };
    return { set, hold, unsaved: store.unsaved.filter(isOwn) };
  }

  /** An error goes under its field, and anything else at the top. */
  #showFindings() {
    const { session, store } = this.#editor;
    const { selection } = store;
    const { set: clear, unsaved } = this.#bind((blueprint) => byId(blueprint.nodes, selection?.id ?? ""));
    let rest = session.findings.filter((finding) => !selection || finding[selection.type] === selection.id);
    for (const field of this.element.querySelectorAll("[data-field]")) {
      const name = field.getAttribute("data-field");
      const own = rest.filter(
        ({ error, field, path }) => error && `${selection ? field : path}.`.replace("[", ".").startsWith(`${name}.`),
      );
      const slot = field.querySelector(".field-error");
      field.querySelector(".discard")?.toggleAttribute("hidden", !unsaved.some((each) => each.field === name));
      if (!slot) continue;
      rest = rest.filter((finding) => !own.includes(finding));
      const messages = own.map((finding) => `${finding.field.slice(`${name}.`.length)} ${finding.message}`.trim());
      showError(field.querySelector("input, select, textarea"), slot, messages.join("; "));
      if (own.length) field.closest("details")?.setAttribute("open", "");
    }
    const clearable = store.node ? rest.filter(({ error, field }) => error && field.startsWith("config.")) : [];
    const keys = [...new Set(clearable.map(({ field }) => field.split(/[.[]/)[1]))];
    fill(
      this.#findings,
      findingList(this.#editor, rest, !selection),
      // A field that the form does not show could otherwise never be put right.
      keys.map((key) => button(`Remove ${key}`, () => clear(["config", key], undefined, true))),
    );
  }
}
