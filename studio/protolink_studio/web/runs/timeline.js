import { toneOf } from "../mesh/content.js";
import { took } from "../mesh/unrecorded.js";
import { button } from "../ui/components.js";
import { fill, h, styled, sync } from "../ui/dom.js";
import { duration, gist, plural } from "../ui/format.js";
import { icon } from "../ui/icons.js";

/** @import { Span } from "../mesh/tree.js" */

const ROWS = 400;
/** Those that stay above a row to which the timeline jumps. */
const LEAD = 20;

/** @param {Span} span */
const wentWrong = ({ state }) => ["failed", "rejected", "denied", "unknown"].includes(state);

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
  /** @type {Span | undefined} */ root;
  /** @type {Set<Span>} */ #collapsed = new Set();
  /** The rows from `#first` up to `#limit` are drawn. */
  #first = 0;
  #limit = ROWS;
  /** The steps that went wrong of themselves, and not through one inside them. @type {Span[]} */ #faults = [];
  #tally = h("span", { class: "spacer" });
  #faultBar = h(
    "div",
    { class: "faults notice row bad" },
    this.#tally,
    button("Next failure", () => this.#nextFault()),
  );
  #earlier = button("Show earlier steps", () => {
    this.#first = Math.max(this.#first - ROWS, 0);
    this.onChange();
  });
  #axis = h("div", { class: "axis" });
  #rows = h("div", { onkeydown: (/** @type {KeyboardEvent} */ event) => this.#onKey(event) });
  #more = button("Show more steps", () => {
    this.#limit += ROWS;
    this.onChange();
  });
  element = h(
    "div",
    { class: "card timeline" },
    this.#faultBar,
    h("div", { class: "span-head" }, h("h3", {}, "Timeline"), this.#axis),
    this.#earlier,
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
    this.root = root;
    const spans = [...root.walk()].map(({ span }) => span);
    this.#faults = spans.filter((span) => span !== root && wentWrong(span) && !span.children.some(wentWrong));
    this.#faultBar.hidden = !this.#faults.length;
    fill(this.#tally, `${plural(this.#faults.length, "step")} went wrong.`);
    const rows = this.#unfolded();
    if (this.#first >= rows.length) this.#first = 0;
    [this.#earlier.hidden, this.#more.hidden] = [!this.#first, rows.length <= this.#limit];
    /** @param {{span: Span}} row */
    const version = ({ span }) =>
      [span.version, root.start, span === this.selected, this.#collapsed.has(span), span.children.length > 0].join();
    sync(
      this.#rows,
      rows.slice(this.#first, this.#limit),
      ({ span }) => span.id,
      (row) => this.#row(row, root.start),
      version,
    );
  }

  #unfolded() {
    return [...(this.root?.walk((span) => !this.#collapsed.has(span)) ?? [])];
  }

  #nextFault() {
    const next = this.#faults[(this.#faults.indexOf(/** @type {Span} */ (this.selected)) + 1) % this.#faults.length];
    for (let outer = next.parent; outer; outer = outer.parent) this.#collapsed.delete(outer);
    const place = this.#unfolded().findIndex(({ span }) => span === next);
    if (place < this.#first || place >= this.#limit) {
      this.#first = Math.max(place - LEAD, 0);
      this.#limit = this.#first + ROWS;
    }
    this.#select(next, "center");
  }

  /** @param {Span} span @param {ScrollLogicalPosition} block */
  #select(span, block) {
    this.selected = span;
    this.onChange();
    // On a narrow screen the detail covers the lowest rows.
    this.#rows.querySelector('[aria-pressed="true"]')?.scrollIntoView({ block });
  }

  /** @param {{span: Span, depth: number}} row @param {number} origin */
  #row({ span, depth }, origin) {
    const { kind, name, state, start, end } = span;
    const select = () => this.#select(span, "nearest");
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
      { completed: took(span), note: "", submitted: "queued", "input-required": "waiting" }[state] ?? state;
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
