// Reading the catalog's schemas: defaults, and which fields apply.
import { boot } from "../../shell/boot.js";

/** @import { Blueprint, BlueprintNode, Schema, Values } from "./types.js" */

export const { catalog } = boot;

/** As `slug` in names.py. @param {string} text */
export function slug(text) {
  const name = text
    .replace(/\W+/g, "_")
    .replace(/^_+|_+$/g, "")
    .toLowerCase();
  return (/^\d/.test(name) ? `studio_${name}` : name).slice(0, 80);
}

/** @param {Blueprint} blueprint */
export const projectName = ({ project }) => String(project.name || catalog.project.properties?.name.default);

/** A field's schema without its "or null" and its reference. @param {Schema} field @param {Schema} root @returns {Schema} */
export function plain(field, root) {
  const inner = { ...field.anyOf?.find((option) => option.type !== "null"), ...field };
  return { ...root.$defs?.[inner.$ref?.split("/").pop() ?? ""], ...inner };
}

/** @param {Schema} field @param {Values} values */
export function applies(field, values) {
  return Object.entries(field["x-when"] ?? {}).every(([key, allowed]) => allowed.includes(values[key]));
}

/** @param {Schema} field @param {Values} values @returns {string[] | undefined} */
export function choices(field, values) {
  const [key, options] = field["x-choices"] ?? [];
  return key ? [options?.[values[key]] ?? []].flat() : field.enum;
}

/** A node's config, with its defaults. @param {BlueprintNode} node */
export function settings({ kind, label, config }) {
  /** @type {Values} */
  const values = {};
  for (const [key, field] of Object.entries(catalog.kinds[kind].schema.properties ?? {})) {
    const derived = field["x-derived"]?.replace(/\{(label|slug)\}/, (_, part) =>
      part === "label" ? label : slug(label) || kind,
    );
    const fallback = derived ?? (field["x-choices"] ? choices(field, values)?.[0] : field.default);
    values[key] = config[key] == null || config[key] === "" ? fallback : config[key];
  }
  return values;
}

/** One line that says what a node is set to. @param {BlueprintNode} node */
export function summary(node) {
  const values = settings(node);
  const parts = {
    agent: [values.name],
    llm: [values.provider, values.provider !== "mock" && values.model],
    tool: [values.implementation === "builtin" ? values.builtin : values.name],
    registry: [values.transport],
    flow: [values.flow_type],
    module: [values.module_type, values.implementation],
  };
  return parts[node.kind].filter((part) => part && typeof part === "string").join(" · ");
}

/** @param {unknown} value @returns {value is Values} */
export function isObject(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}
