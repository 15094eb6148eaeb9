import { exactly, folded, showFailure, showParts, stateBadge, verdictLine } from "../mesh/content.js";
import { prose } from "../mesh/prose.js";
import { took } from "../mesh/unrecorded.js";
import { h } from "../ui/dom.js";
import { count, moment } from "../ui/format.js";
import { icon } from "../ui/icons.js";

/** @import { Span } from "../mesh/tree.js" */
/** @import { Child } from "../ui/dom.js" */

/** @type {Record<string, string>} */
const LIMITS = {
  max_steps: "Steps",
  max_llm_calls: "Model calls",
  max_tool_calls: "Tool calls",
  max_input_tokens: "Input tokens",
  max_output_tokens: "Output tokens",
  max_runtime_seconds: "Seconds",
};

/** @param {string} title @param {Child[]} content */
const section = (title, ...content) => h("section", {}, h("h3", {}, title), ...content);

/** All that is known of one span. @param {Span} span @param {number} now */
export function spanDetail(span, now) {
  const { kind, name, state, start, end, failure, usage } = span;
  const facts = [
    moment(start),
    span.attempt > 1 && `attempt ${span.attempt}`,
    end !== undefined && state !== "note" && took(span) && `took ${took(span)}`,
    usage.llm_calls > 0 && `${count(usage.input_tokens)} tokens in, ${count(usage.output_tokens)} out`,
  ];
  return h(
    "div",
    { class: "span-detail stack", "data-kind": kind },
    h(
      "header",
      { class: "row" },
      h("span", { class: "kind-icon" }, icon(kind)),
      h(
        "div",
        { class: "spacer clip" },
        h("h2", { class: "clip" }, name),
        h("small", { class: "muted" }, facts.filter(Boolean).join(" · ")),
      ),
      state !== "note" && stateBadge(state),
    ),
    failure && showFailure(failure),
    kind === "agent" ? ofTask(span, now) : kind === "llm" ? ofModel(span) : ofStep(span),
    failure?.traceback && folded("Traceback", () => failure.traceback),
    folded(`Events (${span.events.length})`, () => span.events),
  );
}

/** @param {Span} span @param {number} now */
function ofTask(span, now) {
  const { input, artifacts, budget = {}, systemPrompt } = span;
  /** @type {Record<string, number>} */
  const used = { ...span.usage, runtime_seconds: Math.round(((span.end ?? now) - span.start) / 1000) };
  const meters = Object.entries(budget).map(([limit, max]) => {
    const value = used[limit.replace("max_", "")];
    return h(
      "label",
      { class: "meter" },
      LIMITS[limit],
      h("progress", { value, max: max || 1 }),
      `${count(value)} of ${count(max)}`,
    );
  });
  return [
    input && section("Prompt", showParts(input)),
    ...artifacts.map(({ kind = "result", name, parts }) => section(name ?? kind, showParts(parts))),
    meters.length > 0 && section("Budget", meters),
    systemPrompt && folded("System prompt", () => systemPrompt),
  ];
}

/** @param {Span} span */
function ofModel({ text, output }) {
  const calls = output?.message.tool_calls?.map((/** @type {any} */ { name, args }) => exactly({ [name]: args }));
  return [
    output?.problem && h("div", { class: "notice warn" }, output.problem),
    text && section("Reply", prose(text)),
    calls && section("Calls", calls),
  ];
}

/** @param {Span} span */
function ofStep({ kind, input, requested, output, request, state }) {
  if (!request) {
    const given = typeof input === "string" ? h("p", {}, input) : argumentsOf(kind, input);
    const before = requested && section("Before the edit", exactly(requested));
    return [given, before, state === "completed" && output !== undefined && section("Result", exactly(output))];
  }
  const previews = request.action?.artifacts?.flatMap(({ parts }) => showParts(parts, exactly));
  return [
    request.reason && h("p", { class: "notice warn" }, request.reason),
    section(
      request.group ? `Asked of ${request.group}` : "Asked",
      request.action ? (previews ?? exactly(request.action.payload)) : prose(input),
    ),
    output && section("Answer", h("p", {}, verdictLine(output)), "value" in output && exactly(output.value)),
  ];
}

/** @param {Span["kind"]} kind @param {object} [input] */
function argumentsOf(kind, input) {
  if (input && Object.keys(input).length) return section("Arguments", exactly(input));
  const words = input ? "None." : kind === "module" && "Not stored, since this step declares no capabilities.";
  return words && section("Arguments", h("p", { class: "muted" }, words));
}
