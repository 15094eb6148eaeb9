import { boot } from "../shell/boot.js";
import { button, confirm, emptyState, openDialog, table, toast } from "../ui/components.js";
import { download, h } from "../ui/dom.js";
import { Canvas } from "./canvas/canvas.js";
import { bounds, freeSpot, NODE, snap } from "./canvas/geometry.js";
import { autoLayout } from "./canvas/layout.js";
import { followPointer } from "./canvas/pointer.js";
import { addNode, byId, remove } from "./model/edits.js";
import { adopt, readBlueprint } from "./model/import.js";
import { catalog, slug } from "./model/schema.js";
import { Session } from "./model/session.js";
import { Inspector } from "./panels/inspector.js";
import { openOutput } from "./panels/output.js";
import { palette } from "./panels/palette.js";
import { promptPanel } from "./panels/prompt.js";
import { toolbar, viewControls } from "./panels/toolbar.js";

/** @import { Draft, DraftKeeper } from "./model/drafts.js" */
/** @import { Store } from "./model/store.js" */
/** @import { Blueprint, Kind, Point, Problem, Unsaved, Use, Values } from "./model/types.js" */

/** The Studio's parts, and the commands that its buttons and keys share. */
export class Editor {
  /** The uses that the user has already agreed to run with. @type {Set<string>} */
  #agreed = new Set();

  /** @param {Store} store @param {DraftKeeper} keeper */
  constructor(store, keeper) {
    this.store = store;
    this.keeper = keeper;
    this.session = new Session(store);
    this.canvas = new Canvas(store);
    followPointer(this.canvas);
    const empty = emptyState(
      "studio",
      "An empty canvas",
      "Add an agent, give it a model and tools, then line agents up in a flow.",
      [
        button("Add an agent", () => this.add("agent"), { icon: "plus", tone: "primary" }),
        button("Use the starter", () => this.#open(adopt(catalog.starter).blueprint)),
      ],
    );
    /** The canvas, and whatever floats over it. */
    this.stage = h("div", { class: "stage" }, this.canvas.element, empty, viewControls(this), promptPanel(this));
    this.element = h("div", { class: "studio" }, toolbar(this), palette(this), this.stage, new Inspector(this).element);
    const showEmpty = () => empty.toggleAttribute("hidden", store.blueprint.nodes.length > 0);
    store.addEventListener("change", showEmpty);
    const markProblems = () => this.canvas.markProblems(this.session.findings);
    store.addEventListener("change", markProblems);
    this.session.addEventListener("report", markProblems);
    this.session.addEventListener("status", () => {
      const { state, logs } = this.session.status;
      if (state === "failed") toast(`The project failed. ${logs.at(-1) ?? ""}`, "bad");
    });
    showEmpty();
  }

  clearHighlights() {
    for (const { id } of this.store.blueprint.nodes) this.canvas.markActivity(id, null);
  }

  /** @param {Kind} kind @param {{label?: string, config?: Values}} [preset] @param {Point} [at] */
  add(kind, preset, at) {
    const { viewport } = this.canvas;
    // Unless it is dropped somewhere, a node goes where its edges will have room: flows left, parts right.
    const middle = viewport.toWorld(viewport.middle);
    const column = kind === "agent" ? 0 : kind === "flow" || kind === "registry" ? -1 : 1;
    const wanted = { x: middle.x - NODE.width / 2 + column * (NODE.width + 80), y: middle.y - 2 * NODE.height };
    const spot = at ? snap(at) : freeSpot(wanted, this.store.blueprint.nodes);
    const id = this.store.edit((next) => addNode(next, kind, spot, preset));
    this.store.select({ type: "node", id });
    viewport.reveal(bounds([spot]));
    this.canvas.focusNode(id);
  }

  duplicate() {
    const { node, blueprint } = this.store;
    if (!node) return;
    const { name, ...config } = node.config;
    this.add(node.kind, { label: node.label, config }, freeSpot(node, blueprint.nodes));
  }

  connect() {
    const { node } = this.store;
    if (!node) return;
    this.canvas.startEdge(node.id);
    const [first] = this.canvas.connecting?.targets ?? [];
    if (first) return this.canvas.focusNode(first);
    this.canvas.finishEdge();
    toast(`Nothing more on the canvas can be joined to ${node.label}.`);
  }

  /** @param {number} dx @param {number} dy */
  nudge(dx, dy) {
    const { node } = this.store;
    if (!node) return;
    const spot = {
      x: dx ? snap({ x: node.x + dx, y: 0 }).x : node.x,
      y: dy ? snap({ x: 0, y: node.y + dy }).y : node.y,
    };
    this.store.edit((next) => Object.assign(byId(next.nodes, node.id), spot), "nudge");
    this.canvas.viewport.reveal(bounds([spot]));
  }

  deleteSelection() {
    const { selection } = this.store;
    if (!selection) return;
    this.store.edit((next) => remove(next, selection));
    this.canvas.element.focus();
  }

  arrange() {
    this.store.edit(autoLayout);
    this.canvas.fit();
  }

  async clear() {
    if (await confirm("Clear the canvas?", "All nodes and edges go. Undo brings them back.", "Clear", "danger")) {
      this.store.open({ ...this.store.blueprint, nodes: [], edges: [] });
    }
  }

  async restoreStarter() {
    if (await confirm("Restore the starter?", "It replaces this blueprint. Undo brings yours back.", "Restore"))
      this.#open(adopt(catalog.starter).blueprint);
  }

  /** @param {File} file */
  async importFile(file) {
    const { blueprint, notes } = await readBlueprint(file);
    this.#open(blueprint);
    if (notes.length) showNotes(notes);
    else toast(`Opened ${file.name}.`);
  }

  /** @param {Draft} draft */
  openDraft({ blueprint, unsaved }) {
    this.#open(blueprint, unsaved);
  }

  get exported() {
    const { blueprint } = this.store;
    const name = slug(String(blueprint.project.name ?? "")) || catalog.project.properties?.name.default;
    const indented = `${JSON.stringify(blueprint, null, 2)}\n`;
    // Indentation must not make a file too big to open again.
    const text = new Blob([indented]).size > catalog.limits.bytes ? JSON.stringify(blueprint) : indented;
    return { filename: `${name}.studio.json`, text };
  }

  exportFile() {
    const { filename, text } = this.exported;
    download(filename, text);
    const [unsaved] = this.session.unsaved;
    if (unsaved) toast(`The export lacks what is typed in ${describe(unsaved)}`, "bad");
  }

  async showCode() {
    const able = boot.features.includes("generate");
    try {
      if (able && !this.session.code && (await this.session.check()).valid) await this.session.generate();
    } finally {
      openOutput(this, able ? "Python" : "JSON");
    }
  }

  async generate() {
    await this.#requireValid(this.store.blueprint);
    await this.session.generate();
  }

  async run() {
    const { blueprint } = this.store;
    const { uses = [] } = await this.#requireValid(blueprint);
    if (await this.#agreeTo(uses)) await this.session.run(blueprint);
  }

  /** @param {Blueprint} blueprint @param {Unsaved[]} [unsaved] */
  #open(blueprint, unsaved) {
    this.#agreed.clear();
    this.store.open(blueprint, unsaved);
    this.canvas.fit();
  }

  /** @param {Blueprint} blueprint */
  async #requireValid(blueprint) {
    const report = await this.session.check(blueprint);
    const [problem] = [...this.session.unsaved, ...report.problems];
    if (!problem) return report;
    this.store.select(null);
    throw new Error(`Fix the errors first. ${describe(problem)}`);
  }

  /** @param {Use[]} uses */
  async #agreeTo(uses) {
    const keys = uses.map(({ resource, name, how }) => JSON.stringify([resource, name, how]));
    if (keys.every((key) => this.#agreed.has(key))) return true;
    const nouns = { file: "the file", host: "", environment: "the variable" };
    const rows = uses.map(({ label, how, resource, name }) => [
      label,
      `${how} ${nouns[resource]}`,
      h("code", {}, name),
    ]);
    const intro = h(
      "p",
      { class: "muted" },
      "It runs on this machine, as you. These are the files, hosts and variables that it will use.",
    );
    if (
      !(await confirm(
        "Run this blueprint?",
        h("div", { class: "stack" }, intro, table(["Node", "Use", "Name"], rows)),
        "Run",
      ))
    )
      return false;
    for (const key of keys) this.#agreed.add(key);
    return true;
  }
}

/** @param {Problem} problem */
const describe = ({ label, path, field, message }) =>
  `${[label ?? path, field].filter(Boolean).join(" · ")}: ${message}`;

/** @param {string[]} notes */
export function showNotes(notes) {
  const items = notes.map((note) => h("div", { class: "notice warn" }, note));
  openDialog("About this blueprint", h("div", { class: "dialog-body findings" }, items));
}
