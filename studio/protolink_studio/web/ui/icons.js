import { svg } from "./dom.js";

/** @param {number} x @param {number} y @param {number} r */
const ring = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
/** @param {number} x @param {number} y @param {number} w @param {number} h */
const box = (x, y, w, h, r = 2) =>
  `M${x + r} ${y}h${w - 2 * r}q${r} 0 ${r} ${r}v${h - 2 * r}q0 ${r} ${-r} ${r}h${2 * r - w}q${-r} 0 ${-r} ${-r}v${2 * r - h}q0 ${-r} ${r} ${-r}z`;

// Strokes on a grid of 24.
const PATHS = {
  logo: `M4 12h16M8 12V8M16 12v4${ring(8, 6, 2)}${ring(16, 18, 2)}`,
  registry: `${box(4, 4, 16, 7)}${box(4, 13, 16, 7)}M8 7.5h.01M8 16.5h.01M12 7.5h4M12 16.5h4`,
  runs: "M4 6h9M8 12h12M11 18h6",
  telemetry: "M3 12h4l3-7 4 14 3-7h4",
  chat: "M6 4h12q2 0 2 2v8q0 2-2 2h-7l-4 4v-4H6q-2 0-2-2V6q0-2 2-2z",
  studio: `${box(3, 4, 8, 6)}${box(13, 14, 8, 6)}M7 10v4q0 3 3 3h3`,
  agent: `${box(4, 8, 16, 12, 3)}M12 8V5${ring(12, 4, 1)}M9 13v2M15 13v2`,
  llm: "M11 5q1 7 8 8-7 1-8 8-1-7-8-8 7-1 8-8zM19 3v4M17 5h4",
  tool: "M15 4a5 5 0 0 0-4.6 6.9L4 17.3 6.7 20l6.4-6.4A5 5 0 0 0 20 9l-3 2-3-1-1-3z",
  flow: `${ring(5, 12, 2)}${ring(19, 6, 2)}${ring(19, 18, 2)}M7 12h2c4 0 3-6 8-6M9 12c4 0 3 6 8 6`,
  module: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  theme: "M20 14A8.2 8.2 0 1 1 10 4a7 7 0 0 0 10 10z",
  search: `${ring(11, 11, 6)}M16 16l4 4`,
  undo: "M9 5L4 10l5 5M4 10h10a5 5 0 0 1 0 10h-2",
  redo: "M15 5l5 5-5 5M20 10H10a5 5 0 0 0 0 10h2",
  plus: "M12 5v14M5 12h14",
  minus: "M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  check: "M5 13l4 4L19 7",
  fit: "M4 9V4h5M15 4h5v5M20 15v5h-5M9 20H4v-5",
  target: `${ring(12, 12, 6)}M12 3v4M12 17v4M3 12h4M17 12h4`,
  layout: `${box(3, 9, 6, 6, 1)}${box(15, 3, 6, 6, 1)}${box(15, 15, 6, 6, 1)}M9 12h3M15 6h-3v12h3`,
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13M10 11v5M14 11v5",
  copy: `${box(9, 9, 11, 11)}M5 15q-1 0-1-2V6q0-2 2-2h7q2 0 2 1`,
  upload: "M12 15V4M8 8l4-4 4 4M4 15v5h16v-5",
  download: "M12 4v11M8 11l4 4 4-4M4 15v5h16v-5",
  restore: "M4 5v5h5M4.5 10A8 8 0 1 1 5 16",
  code: "M8 7l-5 5 5 5M16 7l5 5-5 5M13.5 5l-3 14",
  play: "M7 5l12 7-12 7z",
  stop: box(6, 6, 12, 12),
  warning: "M12 4l9 16H3zM12 10v4M12 17h.01",
  error: `${ring(12, 12, 9)}M12 7.5v5M12 16h.01`,
  keyboard: `${box(2, 6, 20, 12)}M6 10h.01M10 10h.01M14 10h.01M18 10h.01M8 14h8`,
  send: "M12 19V5M6 11l6-6 6 6",
  back: "M15 5l-7 7 7 7",
  chevron: "M9 6l6 6-6 6",
  clock: `${ring(12, 12, 9)}M12 7v5l3 2`,
  person: `${ring(12, 8, 4)}M4 20q1-6 8-6t8 6`,
  inbox: "M4 13l2-8h12l2 8v6H4zM4 13h5q0 3 3 3t3-3h5",
  note: ring(12, 12, 3),
  link: "M4 12h15M14 7l5 5-5 5",
  swap: "M4 8h15M15 4l4 4-4 4M20 16H5M9 12l-4 4 4 4",
  settings: `M4 8h8M18 8h2M4 16h2M12 16h8${ring(15, 8, 2.5)}${ring(9, 16, 2.5)}`,
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  return svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
}
