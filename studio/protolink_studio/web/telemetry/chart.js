import { fill, h, styled, svg } from "../ui/dom.js";
import { day, duration, moment, period } from "../ui/format.js";

/** @import { Report } from "../mesh/types.js" */
/** @typedef {{name: string, colour: string, values: (number | null)[]}} Series */

/** Stacked bars or lines over a report's buckets. The pointer or the arrow keys read one bucket. */
export class Chart {
  /** @type {Series[]} */ #series = [];
  /** @type {number | undefined} */ #read;
  #start = 0;
  #step = 0;
  #length = 0;
  #note = h("small", { class: "muted" });
  #legend = h("div", { class: "legend" });
  #scale = h("div", { class: "scale" });
  #times = h("div", { class: "axis" });
  #marks = svg("svg", { preserveAspectRatio: "none", "aria-hidden": "true" });
  #tip = h("div", { class: "tip", role: "status", hidden: true });

  /** @param {string} title @param {string} about @param {"bars" | "lines"} form @param {(value: number) => string} format */
  constructor(title, about, form, format) {
    this.about = about;
    this.form = form;
    this.format = format;
    const plot = h(
      "div",
      { class: "plot", tabindex: 0, role: "group", "aria-label": `${title}: the arrow keys read its values` },
      this.#marks,
      this.#tip,
    );
    plot.addEventListener("pointermove", ({ clientX }) => {
      const { left, width } = plot.getBoundingClientRect();
      this.#point(Math.floor(((clientX - left) / width) * this.#length));
    });
    plot.addEventListener("keydown", ({ key }) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (move) this.#point((this.#read ?? this.#length) + move);
    });
    for (const leaving of ["pointerleave", "blur"]) plot.addEventListener(leaving, () => this.#point(undefined));
    const frame = h("div", { class: "frame" }, this.#scale, plot, this.#times);
    this.element = h(
      "section",
      { class: "chart card" },
      h("header", {}, h("h2", {}, title), this.#note),
      frame,
      this.#legend,
    );
  }

  /** @param {Report} report @param {Series[]} series */
  draw({ start, bucket_seconds, buckets: { length } }, series) {
    [this.#series, this.#start, this.#step, this.#length] = [series, start * 1000, bucket_seconds * 1000, length];
    const columns = Array.from({ length }, (_, place) => series.map(({ values }) => values[place] ?? 0));
    const heights = columns.map((values) =>
      this.form === "bars" ? values.reduce((a, b) => a + b, 0) : Math.max(...values),
    );
    const top = roundUp(Math.max(...heights, this.form === "bars" ? 2 : 0.2));
    fill(this.#note, `${this.about}, per ${duration(this.#step)}`);
    fill(
      this.#scale,
      [top, top / 2].map((value) => h("span", {}, this.format(value))),
      h("span", {}, "0"),
    );
    const times = [0, 0.25, 0.5, 0.75, 1].map((share) => this.#start + share * length * this.#step);
    fill(
      this.#times,
      times.map((time) => h("span", {}, bucket_seconds > 3600 ? day(time) : moment(time, false))),
    );
    const present = series.filter(({ values }) => values.some(Boolean));
    fill(
      this.#legend,
      present.map(({ name, colour }) => styled(h("span", { class: "key" }, name), { colour })),
    );
    this.#marks.setAttribute("viewBox", `0 0 ${length} 100`);
    fill(this.#marks, this.form === "bars" ? bars(series, top, length) : series.map((each) => line(each, top)));
    this.#point(this.#read);
  }

  /** @param {number | undefined} wanted */
  #point(wanted) {
    const place = wanted === undefined ? wanted : Math.min(Math.max(wanted, 0), this.#length - 1);
    [this.#read, this.#tip.hidden] = [place, place === undefined];
    if (place === undefined) return;
    const from = this.#start + place * this.#step;
    const rows = this.#series.flatMap(({ name, colour, values: { [place]: value } }) =>
      value ? styled(h("span", { class: "key" }, name, h("b", {}, this.format(value))), { colour }) : [],
    );
    const box = h(
      "div",
      {},
      h("small", { class: "muted" }, period(from, from + this.#step)),
      rows.length ? rows : "None",
    );
    styled(fill(this.#tip, box), { place, length: this.#length }).classList.toggle("late", place > this.#length / 2);
  }
}

/** The next round number whose half is round too. @param {number} value */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ((unit === 1 ? [2, 4, 6, 8] : [1, 1.2, 1.6, 2, 3, 4, 6, 8]).find((each) => each * unit >= value) ?? 10);
}

/** @param {Series[]} series @param {number} top @param {number} length */
function bars(series, top, length) {
  const floors = Array(length).fill(100);
  return series.map(({ colour, values }) => {
    const boxes = values.map((value, place) => {
      const height = (100 * (value ?? 0)) / top;
      floors[place] -= height;
      return height ? `M${place + 0.14} ${floors[place]}h0.72v${height}h-0.72z` : "";
    });
    return styled(svg("path", { class: "bars", d: boxes.join("") }), { colour });
  });
}

/** It breaks where nothing was measured. A lone value is a dot. @param {Series} series @param {number} top */
function line({ colour, values }, top) {
  const steps = values.map((value, place) => {
    const joined = values[place - 1] != null;
    const lone = !joined && values[place + 1] == null;
    return value === null
      ? ""
      : `${joined ? "L" : "M"}${place + 0.5} ${100 - (100 * value) / top}${lone ? "m-0.2 0h0.4" : ""}`;
  });
  return styled(svg("path", { class: "line", d: steps.join("") }), { colour });
}
