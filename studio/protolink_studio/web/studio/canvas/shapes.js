// How one node and one edge are drawn.
import { fill, h, svg } from "../../ui/dom.js";
import { icon } from "../../ui/icons.js";
import { catalog, summary } from "../model/schema.js";
import { route } from "./geometry.js";

/** @import { BlueprintNode, Edge, Point } from "../model/types.js" */

export class NodeShape {
  element = h("div", { class: "node", role: "button", tabindex: 0 });
  /** @type {Point} */ at = { x: Number.NaN, y: Number.NaN };
  #drawn = "";

  /** @param {BlueprintNode} node */
  draw(node) {
    const { id, kind, label } = node;
    this.moveTo(node);
    const detail = summary(node);
    const key = JSON.stringify([kind, label, detail]);
    if (key === this.#drawn) return;
    this.#drawn = key;
    Object.assign(this.element.dataset, { node: id, kind });
    this.element.ariaLabel = `${catalog.kinds[kind].title}: ${label}`;
    fill(
      this.element,
      h("span", { class: "kind-icon" }, icon(kind)),
      h("span", { class: "node-text" }, h("b", { class: "clip" }, label), h("small", { class: "clip" }, detail)),
      h("span", { class: "node-mark" }, "!"),
      ["left", "right"].map((side) => h("span", { class: `port ${side}`, title: "Drag to connect" })),
    );
  }

  /** @param {Point} point */
  moveTo({ x, y }) {
    if (x === this.at.x && y === this.at.y) return;
    this.at = { x, y };
    this.element.style.transform = `translate(${x}px, ${y}px)`;
  }
}

export class EdgeShape {
  #hit = svg("path", { class: "edge-hit" });
  #line = svg("path", { class: "edge-line" });
  #arrow = svg("path", { class: "edge-arrow" });
  #caption = svg("g", { class: "edge-caption" });
  element = svg("g", { class: "edge" }, this.#hit, this.#line, this.#arrow, this.#caption);
  #text = "";
  #path = "";
  lane = 0;

  /** @param {NodeShape} from @param {NodeShape} to */
  constructor(from, to) {
    this.from = from;
    this.to = to;
  }

  /** @param {Edge} edge @param {string} caption */
  draw(edge, caption) {
    const kinds = [this.from, this.to].map((end) => end.element.dataset.kind);
    const kind = ["module", "llm", "tool", "registry", "flow"].find((each) => kinds.includes(each)) ?? "agent";
    const { dataset } = this.element;
    if (dataset.edge !== edge.id || dataset.kind !== kind) Object.assign(dataset, { edge: edge.id, kind });
    this.element.classList.toggle("conditional", Boolean(edge.condition));
    if (caption !== this.#text) {
      this.#text = caption;
      const text = caption.length > 34 ? `${caption.slice(0, 33)}…` : caption;
      const width = Math.max(22, 14 + text.length * 6.2);
      const pill = svg("rect", { x: -width / 2, y: -11, width, height: 22, rx: 11 });
      fill(this.#caption, text && [pill, svg("text", {}, text)]);
    }
    this.follow();
  }

  /** Keep up with its nodes. */
  follow() {
    const { line, arrow, middle } = route(this.from.at, this.to.at, this.lane);
    if (line === this.#path) return;
    this.#path = line;
    this.#hit.setAttribute("d", line);
    this.#line.setAttribute("d", line);
    this.#arrow.setAttribute("d", arrow);
    this.#caption.setAttribute("transform", `translate(${middle.x} ${middle.y})`);
  }
}
