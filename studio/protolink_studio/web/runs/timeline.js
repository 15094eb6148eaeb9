import { toneOf } from "../mesh/content.js";
import { button } from "../ui/components.js";
import { fill, h, styled, sync } from "../ui/dom.js";
import { duration, gist } from "../ui/format.js";
import { icon } from "../ui/icons.js";

/** @import { Span } from "../mesh/tree.js" */

const ROWS = 400;

/** What a span was given or, of a model, what it said, on one line. @param {Span} span */
export function summary({ kind, input, output, text }) {
  if (kind === "llm") {
    const calls = output?.message.tool_calls?.map(
      (/** @type {any} */ { name, args }) => (name === "agent_call" && args.agent) || name,
    );
    return calls?.length ? `→ ${calls.join(", ")}` : gist(text);
  }
  if (kind !== "agent") return gist(input ?? "").replace(/^\{\}$/, "");
  const { type, content = "", filename } = input?.[0] ?? {};
  return type === "tool_call" ? `${content.tool_name}()` : gist(type === "file" ? (filename ?? "A file") : content);
}

/** A row for each span, with a bar on a common clock. Bars are placed by CSS, so time passes without a redraw. */
export class Timeline {
  /** @type {Span | undefined} */ selected;
  /** @type {Set<Span>} */ #collapsed = new Set();
  #limit = ROWS;
  #axis = h("div", { class: "axis" });
  #rows = h("div", { onkeydown: (/** @type {KeyboardEvent} */ event) => this.#onKey(event) });
  #more = button("Show more steps", () => {
    this.#limit += ROWS;
    this.onChange();
  });
  element = h(
    "div",
    { class: "card timeline" },
    h("div", { class: "span-head" }, h("h3", {}, "Timeline"), this.#axis),
    this.#rows,
    this.#more,
  );

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
  }

  /** @param {Span} root @param {number} now */
  draw(root, now) {
    const length = Math.max(now - root.start, 1);
    this.selected ??= root;
    styled(this.element, { length });
    fill(
      this.#axis,
      [0, 0.5, 1].map((share) => h("span", {}, share ? duration(length * share) : "0")),
    );
    const rows = [];
    for (const row of root.walk((span) => !this.#collapsed.has(span))) if (rows.push(row) > this.#limit) break;
    this.#more.hidden = rows.length <= this.#limit;
    /** @param {{span: Span}} row */
    const version = ({ span }) =>
      [span.version, root.start, span === this.selected, this.#collapsed.has(span), span.children.length > 0].join();
    sync(
      this.#rows,
      rows.slice(0, this.#limit),
      ({ span }) => span.id,
      (row) => this.#row(row, root.start),
      version,
    );
  }

  /** @param {{span: Span, depth: number}} row @param {number} origin */
  #row({ span, depth }, origin) {
    const { kind, name, state, start, end } = span;
    const select = () => {
      this.selected = span;
      this.onChange();
    };
    const toggle = () => {
      if (!this.#collapsed.delete(span)) this.#collapsed.add(span);
      this.onChange();
    };
    const expanded = String(!this.#collapsed.has(span));
    const fold = h(
      "button",
      { class: "fold", "aria-label": `Steps of ${name}`, "aria-expanded": expanded, onclick: toggle },
      icon("chevron"),
    );
    fold.disabled = !span.children.length;
    const label = h(
      "button",
      { class: "span-label", "aria-pressed": String(span === this.selected), onclick: select },
      icon(kind),
      h("b", { class: "clip" }, name),
      h("span", { class: "muted clip" }, summary(span)),
    );
    const outcome =
      { completed: duration((end ?? 0) - start), note: "", submitted: "queued", "input-required": "waiting" }[state] ??
      state;
    const row = h(
      "div",
      { class: `span ${toneOf(state)}`, "data-kind": kind, "data-state": state },
      h("div", { class: "span-name" }, fold, label),
      h("div", { class: "track", onclick: select }, h("i")),
      h("small", {}, outcome),
    );
    return styled(row, { depth, from: start - origin, to: end === undefined ? "var(--length)" : end - origin });
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const row = /** @type {Element} */ (event.target).closest(".span");
    const wanted = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
    const label = wanted?.querySelector(".span-label");
    if (!(label instanceof HTMLElement)) return;
    event.preventDefault();
    label.focus();
    label.click();
  }
}
