// The fields in which an approver changes a tool's arguments.

import { h } from "../ui/dom.js";
import { parseJson } from "../ui/json.js";

/** Text is edited as text, and all else as JSON. @param {Record<string, unknown>} payload */
export function argumentFields(payload) {
  const fields = Object.entries(payload).map(([name, value]) => {
    const isText = typeof value === "string";
    const text = isText ? value : JSON.stringify(value, null, 2);
    const input = h("textarea", { rows: Math.min(text.split("\n").length, 8), spellcheck: false, "aria-label": name });
    input.value = text;
    return { name, isText, input, before: input.value }; // as the browser holds it, which may have other line ends
  });

  /** Only what was touched is sent, so no other value passes through the browser's numbers or text. */
  function changes() {
    const touched = fields.filter(({ input, before }) => input.value !== before);
    return Object.fromEntries(
      touched.map(({ name, isText, input }) => [name, isText ? input.value : asJson(name, input.value)]),
    );
  }
  const labels = fields.map(({ name, input }) => h("label", {}, h("code", {}, name), input));
  return { element: h("div", { class: "arguments", hidden: true }, labels), changes };
}

/** @param {string} name @param {string} text */
function asJson(name, text) {
  try {
    return parseJson(text);
  } catch {
    throw new Error(`Give ${name} as JSON: a number, true, "text" in quotes, a list or an object.`);
  }
}
