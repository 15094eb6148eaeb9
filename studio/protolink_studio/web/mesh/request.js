// What a task asks of a person, with the means to answer, and then the answer.

import { href } from "../shell/router.js";
import { button } from "../ui/components.js";
import { fill, h, styled } from "../ui/dom.js";
import { asText, moment } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { parseJson } from "../ui/json.js";
import { steady } from "../ui/steady.js";
import { keepUnsent, recallUnsent } from "../ui/unsent.js";
import { showArguments, showPreview } from "./action.js";
import { folded, verdictLine } from "./content.js";
import { live, read, write } from "./data.js";
import { argumentFields } from "./edit.js";
import { prose } from "./prose.js";

/** @import { Decision, Request } from "./types.js" */
/** @typedef {(verdict: string, more?: {reason?: string, value?: unknown}) => Promise<void>} Answer */

/** @type {Record<string, string>} */
const TONES = { approve: "good", edit: "info", reply: "good", result: "good", retry: "info", deny: "bad", fail: "bad" };

/** An answered card keeps its place and its size, so that the next one does not slide under the pointer. */
export class RequestCard {
  isAnswered = false;
  #isSending = false;
  #isAsking = false;
  #controls = h("fieldset", { class: "row" });
  #group = h("span", { class: "group row" });

  /** @param {Request} request @param {() => void} onAnswer @param {boolean} [linked] */
  constructor(request, onAnswer, linked = false) {
    this.id = request.id;
    this.onAnswer = onAnswer;
    this.#controls.append(...{ approval, question, outcome }[request.kind](this.#answer, request));
    const input = /** @type {HTMLInputElement} */ (this.#controls.querySelector("input"));
    input.value = recallUnsent(this.id) ?? "";
    input.addEventListener("input", () => keepUnsent(this.id, input.value));
    this.showGroup(request);
    const parts = [heading(request, linked, this.#group), ...subject(request), live && this.#controls];
    this.element = h("section", { class: "request card warn" }, ...parts);
  }

  /** Whose turn it is, which changes with time. @param {Request} request */
  showGroup({ group, escalations: [next] = [] }) {
    const then = next && `then ${next.group}, ${moment(next.at)}`;
    this.#group.hidden = !(group || then);
    fill(
      this.#group,
      group && h("span", { class: "chip" }, `for ${group}`),
      then && h("small", { class: "muted" }, then),
    );
  }

  /** @param {boolean} isOpen @param {Decision} [decision] If the caller knows it. */
  update(isOpen, decision) {
    if (this.isAnswered) return;
    if (decision) return this.#close(decision);
    this.#controls.disabled = this.#isSending || !isOpen;
    if (!isOpen && !this.#isSending) this.#findOut();
  }

  /** @type {Answer} */
  #answer = async (verdict, more) => {
    this.#isSending = this.#controls.disabled = true;
    try {
      await write("answer", { id: this.id, verdict, ...more });
      this.#close({ verdict, ...more, decided_by: "dashboard", decided_at: new Date().toISOString() });
    } catch (error) {
      this.#controls.disabled = false;
      this.#findOut(); // another answer may have come first, or only the reply was lost
      throw error;
    } finally {
      this.#isSending = false;
      this.onAnswer();
    }
  };

  async #findOut() {
    if (this.#isAsking) return;
    this.#isAsking = true;
    const decision = await read("verdict", { id: this.id }).catch(() => null); // the next update asks again
    this.#isAsking = false;
    if (decision) this.#close(decision);
  }

  /** @param {Decision} decision */
  #close(decision) {
    if (this.isAnswered) return;
    this.isAnswered = true;
    keepUnsent(this.id);
    const { verdict, value } = decision;
    const tone = TONES[verdict];
    const words = h("span", {}, verdictLine(decision), value !== undefined && [": ", h("b", {}, asText(value))]);
    const line = h("div", { class: "verdict row", role: "status" });
    styled(fill(line, icon(tone && tone !== "bad" ? "check" : "close"), words), {
      height: this.#controls.getBoundingClientRect().height,
    });
    this.#controls.remove();
    this.element.append(line);
    this.element.className = `request card answered ${tone ?? ""}`;
  }
}

/** @param {Request} request @param {boolean} linked @param {HTMLElement} group */
function heading({ kind, agent, tenant, action, created_at, expires_at, task_id }, linked, group) {
  const verb = { approval: "asks to run", question: "has a question", outcome: "cannot tell what became of" }[kind];
  return h(
    "header",
    { class: "row" },
    icon(kind === "outcome" ? "warning" : "person"),
    h("span", {}, h("b", {}, agent), ` ${verb} `, action && h("code", {}, action.name)),
    action?.capabilities?.map((name) => h("span", { class: "chip" }, name)),
    tenant && h("span", { class: "chip" }, `tenant ${tenant}`),
    group,
    h("span", { class: "spacer" }),
    h("small", { class: "muted" }, expires_at ? `expires ${moment(expires_at)}` : moment(created_at)),
    linked && h("a", { href: href("runs", "task", task_id.split("~")[0]) }, "Open run"),
  );
}

/** @param {Request} request */
function subject({ prompt = "", action, idempotency_key, reason, output_schema }) {
  const why = reason && h("p", { class: "notice warn" }, reason);
  if (!action) return [why, prose(prompt), output_schema && folded("The reply must fit", () => output_schema)];
  const previews = (action.artifacts ?? []).flatMap(({ name, parts }) => [
    name && h("h3", {}, name),
    ...showPreview(parts),
  ]);
  const advice = "It was cut short, and may or may not have had its effect. Find out, then settle it. Its key is ";
  return [
    why,
    idempotency_key && h("p", { class: "muted" }, advice, h("code", {}, idempotency_key)),
    ...previews,
    previews.length > 0 && h("h3", {}, "Arguments"),
    showArguments(action.payload),
  ];
}

/** @param {string} label */
const field = (label) => h("input", { placeholder: label, "aria-label": label });

/** @param {Answer} answer @param {Request} request */
function approval(answer, { action, input_schema }) {
  const reason = field("Reason (optional)");
  const fields = input_schema && Object.keys(action?.payload).length > 0 ? argumentFields(action?.payload) : null;
  /** @param {string} verdict @param {unknown} [value] */
  const decide = (verdict, value) => answer(verdict, { reason: reason.value || undefined, value });
  function approve() {
    const changes = fields?.changes() ?? {};
    return Object.keys(changes).length ? decide("edit", changes) : decide("approve");
  }
  // The fields do not close again, or an edit that nobody sees could be sent.
  const edit = button("Edit", () => {
    if (fields) [fields.element.hidden, edit.hidden] = [false, true];
    fields?.element.querySelector("textarea")?.focus();
  });
  return [
    ...(fields ? [fields.element, reason, edit] : [reason]),
    steady(button("Deny", () => decide("deny"))),
    steady(button("Approve", approve, { icon: "check", tone: "primary" })),
  ];
}

/** @param {Answer} answer */
function question(answer) {
  const text = field("Your reply");
  const reply = button("Reply", () => (text.value ? answer("reply", { value: text.value }) : text.focus()), {
    tone: "primary",
  });
  text.addEventListener("keydown", ({ key, isComposing }) => key === "Enter" && !isComposing && reply.click());
  return [text, steady(reply)];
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
    steady(button("It ran", () => answer("result", { value: value() }))),
    steady(button("Run it again", () => answer("retry"))),
    steady(button("Fail it", () => answer("fail"))),
  ];
}
