import { h, svg } from "../../ui/dom.js";
import { addEdge, byId } from "../model/edits.js";
import { captions, partners } from "../model/links.js";
import { bounds, looseRoute } from "./geometry.js";
import { EdgeShape, NodeShape } from "./shapes.js";
import { Viewport } from "./viewport.js";

/** @import { Store } from "../model/store.js" */
/** @import { Activity, Point, Problem } from "../model/types.js" */

/** Draws the store's blueprint, touching only what changed. */
export class Canvas {
  /** @type {Map<string, NodeShape>} */ #nodes = new Map();
  /** @type {Map<string, EdgeShape>} */ #edges = new Map();
  #edgeLayer = svg("svg", { class: "edges" });
  #nodeLayer = h("div");
  // What moves is drawn on a layer of its own, so that a drag never repaints the rest.
  #looseEdge = svg("path", { class: "edge-loose" });
  #movingLayer = svg("svg", { class: "edges moving" }, this.#looseEdge);
  #world = h("div", { class: "world" }, this.#edgeLayer, this.#nodeLayer, this.#movingLayer);
  element = h("div", { class: "canvas", tabindex: 0, role: "application", "aria-label": "Canvas" }, this.#world);
  viewport = new Viewport(this.element, this.#world);
  /** The node that a new edge is being drawn from, and where it may end. @type {{from: string, targets: Set<string>} | null} */
  connecting = null;

  /** @param {Store} store */
  constructor(store) {
    this.store = store;
    store.addEventListener("change", () => this.#draw());
    store.addEventListener("select", () => this.#drawSelection());
    this.#draw();
  }

  fit() {
    if (this.store.blueprint.nodes.length) this.viewport.fit(bounds(this.store.blueprint.nodes));
  }

  findSelection() {
    const { node, edge, blueprint } = this.store;
    const found = blueprint.nodes.filter(({ id }) => [node?.id, edge?.from, edge?.to].includes(id));
    if (found.length) this.viewport.fit(bounds(found));
  }

  /** @param {string} id */
  focusNode(id) {
    this.#nodes.get(id)?.element.focus({ preventScroll: true });
  }

  /** Pick a node up. The store hears nothing until the caller edits it. @param {string} id */
  lift(id) {
    const shape = /** @type {NodeShape} */ (this.#nodes.get(id));
    const edges = [...this.#edges.values()].filter(({ from, to }) => from === shape || to === shape);
    shape.element.classList.add("lifted");
    this.#movingLayer.append(...edges.map((edge) => edge.element));
    return {
      moveTo: (/** @type {Point} */ point) => {
        shape.moveTo(point);
        for (const edge of edges) edge.follow();
      },
      drop: () => {
        shape.element.classList.remove("lifted");
        this.#edgeLayer.append(...edges.map((edge) => edge.element).filter((element) => element.parentNode));
        this.#draw();
      },
    };
  }

  /** Light up the ports that an edge from this node may reach. @param {string} from */
  startEdge(from) {
    const { blueprint } = this.store;
    this.#setConnecting({ from, targets: partners(blueprint, byId(blueprint.nodes, from)) });
  }

  /** @param {Point} pointer */
  stretchEdge(pointer) {
    const from = this.connecting && this.#nodes.get(this.connecting.from);
    if (from) this.#looseEdge.setAttribute("d", looseRoute(from.at, pointer));
  }

  /** Add the edge if it may end at `to`, and otherwise give it up. @param {string} [to] */
  finishEdge(to) {
    const { from, targets } = this.connecting ?? {};
    this.#setConnecting(null);
    if (from && to && targets?.has(to))
      this.store.select({ type: "edge", id: this.store.edit((next) => addEdge(next, from, to)) });
  }

  /** @param {(Problem & {error: boolean})[]} findings */
  markProblems(findings) {
    for (const [type, shapes] of /** @type {const} */ ([
      ["node", this.#nodes],
      ["edge", this.#edges],
    ])) {
      for (const [id, { element }] of shapes) {
        const own = findings.filter((finding) => finding[type] === id);
        element.classList.toggle(
          "has-error",
          own.some((finding) => finding.error),
        );
        element.classList.toggle("has-warning", own.length > 0 && !own[0].error);
        element.querySelector(".node-mark")?.setAttribute("title", own.map((finding) => finding.message).join("\n"));
      }
    }
  }

  /** @param {string} id @param {Activity | null} activity */
  markActivity(id, activity) {
    const element = this.#nodes.get(id)?.element;
    if (activity) element?.setAttribute("data-activity", activity);
    else element?.removeAttribute("data-activity");
  }

  /** @param {Canvas["connecting"]} connecting */
  #setConnecting(connecting) {
    this.connecting = connecting;
    this.#looseEdge.removeAttribute("d");
    for (const [id, { element }] of this.#nodes) {
      element.tabIndex = !connecting || connecting.targets.has(id) ? 0 : -1;
      element.classList.toggle("compatible", Boolean(connecting?.targets.has(id)));
      element.classList.toggle(
        "incompatible",
        Boolean(connecting && id !== connecting.from && !connecting.targets.has(id)),
      );
    }
  }

  #draw() {
    const { blueprint } = this.store;
    if (this.connecting) this.#setConnecting(null);
    prune(this.#nodes, blueprint.nodes);
    prune(this.#edges, blueprint.edges);
    for (const node of blueprint.nodes) {
      const shape = this.#nodes.get(node.id) ?? new NodeShape();
      this.#nodes.set(node.id, shape);
      if (!shape.element.parentNode) this.#nodeLayer.append(shape.element);
      shape.draw(node);
    }
    const texts = captions(blueprint);
    for (const twins of Map.groupBy(blueprint.edges, ({ from, to }) => [from, to].sort().join()).values()) {
      for (const [index, edge] of twins.entries()) {
        const [from, to] = /** @type {NodeShape[]} */ ([this.#nodes.get(edge.from), this.#nodes.get(edge.to)]);
        const shape = this.#edges.get(edge.id) ?? new EdgeShape(from, to);
        this.#edges.set(edge.id, Object.assign(shape, { from, to, lane: index - (twins.length - 1) / 2 }));
        if (!shape.element.parentNode) this.#edgeLayer.append(shape.element);
        shape.draw(edge, texts.get(edge.id) ?? "");
      }
    }
    this.#drawSelection();
  }

  #drawSelection() {
    const { node, edge } = this.store;
    for (const [id, { element }] of this.#nodes) element.classList.toggle("selected", id === node?.id);
    for (const [id, { element }] of this.#edges) element.classList.toggle("selected", id === edge?.id);
  }
}

/** @param {Map<string, {element: Element}>} shapes @param {{id: string}[]} items */
function prune(shapes, items) {
  const ids = new Set(items.map((item) => item.id));
  for (const [id, { element }] of shapes) {
    if (ids.has(id)) continue;
    element.remove();
    shapes.delete(id);
  }
}
