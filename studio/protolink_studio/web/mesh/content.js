// What people, models and tools wrote. All of it is drawn as text.

import { codeBlock } from "../ui/code.js";
import { badge, button } from "../ui/components.js";
import { download, h } from "../ui/dom.js";
import { asText, moment } from "../ui/format.js";
import { prose } from "./prose.js";

/** @import { Decision, Failure, Part } from "./types.js" */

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

/** Those that only a step has, and those of a run which is cleaning up or may not work yet. @type {typeof STATES} */
const ALL_STATES = {
  ...STATES,
  denied: ["Denied", "bad"],
  unknown: ["May have happened", "warn"],
  canceling: ["Canceling", "warn"],
  held: ["Held", "warn"],
  delayed: ["Delayed", ""],
};

/** @param {string} state */
export const stateBadge = (state) => badge(...(ALL_STATES[state] ?? [state]));

/** @param {string} state */
export const toneOf = (state) => ALL_STATES[state]?.[1] ?? "";

/** @type {Record<string, string>} */
const VERDICTS = {
  approve: "Approved",
  edit: "Edited",
  deny: "Denied",
  reply: "Answered",
  retry: "Run again",
  result: "Settled with a result",
  fail: "Settled as failed",
  expire: "Expired",
  withdraw: "No longer asked",
};

/** @param {Decision} decision */
export function verdictLine({ verdict, reason, decided_by, decided_at }) {
  const who = [VERDICTS[verdict], decided_by && `by ${decided_by}`, decided_at && `at ${moment(decided_at)}`];
  return who.filter(Boolean).join(" ") + (reason ? `: ${reason}` : "");
}

/** With the characters that are invisible, or that reorder text, as their numbers. @param {string} text */
export function spelledOut(text) {
  /** @param {string} character */
  const spelled = (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`;
  return text.replace(/(?![\n\t]|\r\n)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, spelled);
}

/** Any value, exactly. @param {unknown} value */
export function exactly(value) {
  const text = spelledOut(asText(value, 2));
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
