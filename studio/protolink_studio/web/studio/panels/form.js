// Forms drawn from the catalog's schemas.
import { button } from "../../ui/components.js";
import { h } from "../../ui/dom.js";
import { parseTyped, rounded } from "../model/json.js";
import { applies, choices, isObject, plain } from "../model/schema.js";
import { mayHoldSecret, withoutSecrets } from "../model/secrets.js";

/** @import { Schema, Unsaved, Values } from "../model/types.js" */

/**
 * @typedef {object} Form
 * @property {Schema} schema
 * @property {Values} given What the blueprint has.
 * @property {Values} values The same with defaults, which decide the fields that apply.
 * @property {string[]} path Where `given` stands inside its node or edge, or in the blueprint.
 * @property {(path: string[], value: unknown, redraw: boolean) => void} set Undefined brings back the default.
 * @property {Unsaved[]} unsaved The text of its fields that the blueprint does not have.
 * @property {(path: string[], typed: Omit<Unsaved, "owner" | "field"> | null) => void} hold Keep such text, or discard it.
 * @property {Record<string, Record<string, string>>} [options] Values and their captions, for fields that choose.
 */

/** The groups that are unfolded stay so from one node to the next. @type {Set<string>} */
const unfolded = new Set();
let lastId = 0;

/** @param {Form} form @param {string[]} [keys] @returns {HTMLElement[]} */
export function drawForm(form, keys = Object.keys(form.schema.properties ?? {})) {
  const fields = keys.map((key) => ({ key, field: plain(form.schema.properties?.[key] ?? {}, form.schema) }));
  const shown = fields.filter(({ field }) => field["x-widget"] !== "hidden" && applies(field, form.values));
  const groups = [...Map.groupBy(shown, ({ field }) => field["x-group"] ?? "")];
  const place = (/** @type {string} */ group) => (group === "" ? 0 : group === "Network" ? 2 : 1);
  return groups
    .sort(([a], [b]) => place(a) - place(b))
    .flatMap(([group, members]) => {
      const drawn = members.flatMap(({ key, field }) => drawField(form, key, field));
      if (!group) return drawn;
      const details = h(
        "details",
        { open: unfolded.has(group) },
        h("summary", {}, group),
        h("div", { class: "stack" }, drawn),
      );
      details.addEventListener("toggle", () => (details.open ? unfolded.add(group) : unfolded.delete(group)));
      return [details];
    });
}

/** @param {Form} form @param {string} key @param {Schema} field @returns {HTMLElement[]} */
function drawField(form, key, field) {
  const path = [...form.path, key];
  const given = form.given[key];
  if (field.properties && field["x-widget"] !== "json") {
    return drawForm({ ...form, schema: field, given: isObject(given) ? given : {}, path });
  }
  const id = `field-${++lastId}`;
  const { control, read, redraw = false } = widget(form, key, field);
  const error = h("small", { class: "field-error", id: `${id}-error`, "aria-live": "polite" });
  control.id = id;
  control.setAttribute("aria-describedby", error.id);
  const held = form.unsaved.find((each) => each.field === path.join("."));
  if (held && "value" in control) control.value = held.text;
  control.addEventListener("input", () => save(form, path, control, read, redraw));
  const discard = button("Discard this text", () => form.hold(path, null));
  discard.classList.add("discard");
  const title = field.title ?? key;
  const parts =
    field.type === "boolean"
      ? [h("label", { class: "row" }, control, title)]
      : [field.items?.enum ? h("legend", {}, title) : h("label", { for: id }, title), control];
  const help = field.description && h("small", {}, field.description);
  return [
    h(
      field.items?.enum ? "fieldset" : "div",
      { class: "field", "data-field": path.join(".") },
      parts,
      help,
      error,
      discard,
    ),
  ];
}

/**
 * Put what a control holds into the blueprint. What cannot go there is held, so that it outlasts the form.
 * @param {Form} form @param {string[]} path @param {HTMLElement} control @param {() => unknown} read @param {boolean} redraw
 */
function save(form, path, control, read, redraw) {
  const [key, at, text] = [path[path.length - 1], ["nodes", 0, ...path], "value" in control ? `${control.value}` : ""];
  /** @type {string[]} */
  const secrets = [];
  try {
    const value = read();
    const clean = withoutSecrets({ [key]: value ?? null }, at.slice(0, -1), secrets)[key];
    if (!secrets.length) return form.set(path, value, redraw);
    // What was saved while a secret was being typed may be the start of it. Of a long text, the rest is worth saving.
    const worthSaving = control.matches("textarea") && Object.keys(clean ?? {}).length > 0;
    form.set(path, worthSaving ? clean : form.given[key], false);
    if (key.endsWith("_env")) throw new Error("Give the name of an environment variable, not its value.");
    throw new Error(`Secrets stay out of blueprints, and this has one: ${secrets[0]}.`);
  } catch (problem) {
    const { message } = /** @type {Error} */ (problem);
    form.hold(path, { text, message, secret: secrets.length > 0 || mayHoldSecret(text, at) });
  }
}

/** @param {string} text */
function readJson(text) {
  const value = text.trim() ? parseTyped(text) : undefined;
  if (rounded(value).length) throw new Error("A browser keeps only 15 digits of a number.");
  return value;
}

/** @param {Element | null} control @param {Element} slot @param {string} message */
export function showError(control, slot, message) {
  slot.textContent = message;
  control?.setAttribute("aria-invalid", String(Boolean(message)));
}

/**
 * The control that suits a field, and how to read it. `redraw` says that other fields may depend on it.
 * @param {Form} form @param {string} key @param {Schema} field
 * @returns {{control: HTMLElement, read: () => unknown, redraw?: boolean}}
 */
function widget(form, key, field) {
  const given = form.given[key];
  const current = given == null || given === "" ? (form.values[key] ?? field.default) : given;
  const listed = choices(field, form.values);
  const options = form.options?.[key] ?? (listed && Object.fromEntries(listed.map((option) => [option, option])));
  if (options) {
    const all = Object.entries({ ...options, [current ?? ""]: options[current ?? ""] ?? current });
    const control = h(
      "select",
      {},
      all.map(([value, text]) => h("option", { value, selected: value === (current ?? "") }, text)),
    );
    return { control, read: () => control.value || undefined, redraw: true };
  }
  if (field.type === "boolean") {
    const control = h("input", { type: "checkbox", checked: current === true });
    return { control, read: () => control.checked };
  }
  if (field.type === "integer" || field.type === "number") {
    const limits = { min: field.minimum, max: field.maximum, step: field.type === "integer" ? 1 : "any" };
    const control = h("input", { type: "number", value: given, placeholder: field.default, ...limits });
    const read = () => {
      if (control.validity.badInput) throw new Error("This is not a number.");
      return control.value === "" ? undefined : control.valueAsNumber;
    };
    return { control, read };
  }
  if (field.items?.enum) {
    const ticked = Array.isArray(current) ? current : [];
    const boxes = field.items.enum.map((value) =>
      h("input", { type: "checkbox", value, checked: ticked.includes(value) }),
    );
    const control = h(
      "div",
      { class: "row wrap" },
      boxes.map((box) => h("label", { class: "row" }, box, box.value)),
    );
    return { control, read: () => boxes.filter((box) => box.checked).map((box) => box.value) };
  }
  if (field.type === "string") {
    const attributes = { placeholder: field["x-derived"] ? form.values[key] : field.default, autocomplete: "off" };
    const control =
      field["x-widget"] === "text" ? h("textarea", attributes) : h("input", { ...attributes, spellcheck: "false" });
    control.value = given ?? "";
    return { control, read: () => (key.endsWith("_env") ? control.value.trim() : control.value) || undefined };
  }
  // Items with line breaks of their own would be split by the form with one a line.
  const oneLine = (/** @type {unknown} */ item) => typeof item === "string" && !/[\r\n]/.test(item);
  if (field.items?.type === "string" && Array.isArray(current) && current.every(oneLine)) {
    const control = h("textarea", { placeholder: field.default?.join("\n") || "One a line" }, (given || []).join("\n"));
    const lines = () =>
      control.value
        .split("\n")
        .map((line) => line.trim())
        .filter(Boolean);
    return { control, read: () => (lines().length ? lines() : undefined) };
  }
  const attributes = {
    class: "mono",
    spellcheck: "false",
    placeholder: field.default ? JSON.stringify(field.default) : "JSON",
  };
  const control = h("textarea", attributes, given == null ? "" : JSON.stringify(given, null, 2));
  return { control, read: () => readJson(control.value) };
}
