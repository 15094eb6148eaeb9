// What a task asks of a person, with the means to answer.

import { href } from "../shell/router.js";
import { button } from "../ui/components.js";
import { h, sync } from "../ui/dom.js";
import { moment } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { parseJson } from "../ui/json.js";
import { exactly, folded, prose, showParts } from "./content.js";
import { live, write } from "./data.js";

/** @import { Request } from "./types.js" */
/** @typedef {(verdict: string, more?: {reason?: string, value?: unknown}) => Promise<void>} Answer */

/** @param {Element} parent @param {Request[]} requests @param {() => void} onAnswer @param {{links?: boolean}} [options] */
export function showRequests(parent, requests, onAnswer, { links = false } = {}) {
  sync(
    parent,
    requests,
    ({ id }) => id,
    (request) => card(request, onAnswer, links),
    () => "",
  );
}

/** @param {Request} request @param {() => void} onAnswer @param {boolean} linked */
function card(request, onAnswer, linked) {
  const { kind, agent, action, created_at, expires_at, task_id } = request;
  const controls = h("fieldset", { class: "row" });
  /** @type {Answer} */
  async function answer(verdict, more) {
    controls.disabled = true;
    try {
      await write("answer", { id: request.id, verdict, ...more });
    } catch (error) {
      controls.disabled = false;
      throw error;
    } finally {
      onAnswer();
    }
  }
  controls.append(...{ approval, question, outcome }[kind](answer));
  const verb = { approval: "asks to run", question: "has a question", outcome: "cannot tell what became of" }[kind];
  const header = h(
    "header",
    { class: "row" },
    icon(kind === "outcome" ? "warning" : "person"),
    h("span", {}, h("b", {}, agent), ` ${verb} `, action && h("code", {}, action.name)),
    action?.capabilities?.map((name) => h("span", { class: "chip" }, name)),
    h("span", { class: "spacer" }),
    h("small", { class: "muted" }, expires_at ? `expires ${moment(expires_at)}` : moment(created_at)),
    linked && h("a", { href: href("runs", "task", task_id.split("~")[0]) }, "Open run"),
  );
  return h("section", { class: "request card warn" }, header, ...subject(request), live && controls);
}

/** @param {Request} request */
function subject({ prompt = "", action, idempotency_key }) {
  if (!action) return [prose(prompt)];
  const previews = (action.artifacts ?? []).flatMap(({ name, parts }) => [
    name && h("h3", {}, name),
    ...showParts(parts, exactly),
  ]);
  const advice = "It was cut short, and may or may not have had its effect. Find out, then settle it. Its key is ";
  return [
    idempotency_key && h("p", { class: "muted" }, advice, h("code", {}, idempotency_key)),
    ...(previews.length ? [...previews, folded("Arguments", () => action.payload)] : [exactly(action.payload)]),
  ];
}

/** @param {string} label */
const field = (label) => h("input", { placeholder: label, "aria-label": label });

/** @param {Answer} answer */
function approval(answer) {
  const reason = field("Reason (optional)");
  /** @param {string} verdict */
  const decide = (verdict) => () => answer(verdict, { reason: reason.value || undefined });
  return [
    reason,
    button("Deny", decide("deny")),
    button("Approve", decide("approve"), { icon: "check", tone: "primary" }),
  ];
}

/** @param {Answer} answer */
function question(answer) {
  const text = field("Your reply");
  const reply = button("Reply", () => (text.value ? answer("reply", { value: text.value }) : text.focus()), {
    tone: "primary",
  });
  text.addEventListener("keydown", ({ key, isComposing }) => key === "Enter" && !isComposing && reply.click());
  return [text, reply];
}

/** @param {Answer} answer */
function outcome(answer) {
  const result = field("Its result, as JSON");
  function value() {
    try {
      return parseJson(result.value);
    } catch {
      throw new Error('Give its result as JSON: "text" in quotes, a number, an object, or null for none.');
    }
  }
  return [
    result,
    button("It ran", () => answer("result", { value: value() })),
    button("Run it again", () => answer("retry")),
    button("Fail it", () => answer("fail")),
  ];
}
