// What people, models and tools wrote. All of it is drawn as text.

import { codeBlock } from "../ui/code.js";
import { badge, button } from "../ui/components.js";
import { download, h } from "../ui/dom.js";
import { asText } from "../ui/format.js";

/** @import { Failure, Part } from "./types.js" */

/** @type {Record<string, [string, "" | "good" | "warn" | "bad" | "info"]>} */
export const STATES = {
  submitted: ["Queued", ""],
  working: ["Working", "info"],
  "input-required": ["Needs you", "warn"],
  completed: ["Completed", "good"],
  failed: ["Failed", "bad"],
  canceled: ["Canceled", ""],
  rejected: ["Rejected", "bad"],
};

/** @param {string} state */
export const stateBadge = (state) => badge(...(STATES[state] ?? ["Denied", "bad"]));

/** @param {string} state */
export const toneOf = (state) => (state === "denied" ? "bad" : (STATES[state]?.[1] ?? ""));

/** Text with Markdown's code and bold, and none of its links, images or HTML. @param {string} text */
export function prose(text) {
  const blocks = text.split(/^```.*\n?/m).map((block, index) => {
    if (index % 2) return codeBlock(block.trimEnd());
    const pieces = block.trim().split(/(`[^`\n]+`|(?<!\w)\*\*[^*\s][^*\n]*\*\*(?!\w))/);
    const paragraph = h("p");
    for (const [place, piece] of pieces.entries()) {
      const marked = () => (piece[0] === "`" ? h("code", {}, piece.slice(1, -1)) : h("b", {}, piece.slice(2, -2)));
      paragraph.append(place % 2 ? marked() : piece);
    }
    return block.trim() && paragraph;
  });
  return h("div", { class: "prose" }, blocks);
}

/** Any value, exactly: characters that are invisible, or that reorder text, are spelled out. @param {unknown} value */
export function exactly(value) {
  /** @param {string} character */
  const spelled = (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`;
  const text = asText(value, 2).replace(/(?![\n\t]|\r\n)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, spelled);
  if (typeof value !== "string") return codeBlock(text, "json");
  return /^--- .*\n\+\+\+ .*\n@@ /m.test(text) ? diff(text) : codeBlock(text);
}

/** @param {string} text */
function diff(text) {
  const lines = text.replace(/\n$/, "").split("\n");
  const block = h("pre", { class: "code diff", tabindex: 0 });
  // Only in front of a hunk are these a file's names. Elsewhere they are a removed "--" or an added "++".
  /** @param {number} at */
  const names = (at) =>
    lines[at]?.startsWith("--- ") && lines[at + 1]?.startsWith("+++ ") && /^@@ /.test(lines[at + 2]);
  for (const [at, line] of lines.entries()) {
    const kind = names(at) || names(at - 1) ? "file" : { "+": "added", "-": "removed", "@": "hunk" }[line[0]];
    block.append(h("span", { class: kind }, `${line}\n`));
  }
  return block;
}

/** @param {Part[]} parts @param {(text: string) => HTMLElement} [drawText] */
export function showParts(parts, drawText = prose) {
  return parts.map(({ type, content = null, filename = "file" }) => {
    if (type !== "file") return typeof content === "string" ? drawText(content) : exactly(content);
    const bytes = () => Uint8Array.from(atob(content), (character) => character.charCodeAt(0));
    return h(
      "div",
      {},
      button(filename, () => download(filename, bytes()), { icon: "download" }),
    );
  });
}

/** @param {Failure} failure */
export function showFailure({ code, message }) {
  const name = /^[a-z_]+$/.test(code) ? "" : `${code}: `;
  return h("div", { class: `notice ${code === "canceled" ? "" : "bad"}` }, name + message);
}

/** A value that is drawn only when it is opened. @param {string} title @param {() => unknown} value */
export function folded(title, value) {
  const details = h("details", { class: "folded" }, h("summary", {}, title));
  details.addEventListener("toggle", () => details.append(exactly(value())), { once: true });
  return details;
}
