import { applies, catalog, settings } from "./schema.js";

/** @import { BlueprintNode, Values } from "./types.js" */

/**
 * After a change of provider or type, move the settings that have lost their meaning to `shelf`, and take back those
 * that have regained it. Gives the titles of those that were moved.
 * @param {BlueprintNode} node @param {Values} before @param {Values} shelf
 */
export function swapLeftovers(node, before, shelf) {
  const fields = Object.entries(catalog.kinds[node.kind].schema.properties ?? {});
  const { config } = node;
  for (const [key, field] of fields) {
    const [parent] = field["x-choices"] ?? [];
    if (!parent || settings(node)[parent] === before[parent]) continue;
    shelf[`${key} ${before[parent]}`] = config[key];
    config[key] = shelf[`${key} ${settings(node)[parent]}`];
  }
  const after = settings(node);
  const moved = [];
  for (const [key, field] of fields) {
    if (applies(field, before) && !applies(field, after)) {
      if (config[key]) moved.push(field.title ?? key);
      [shelf[key], config[key]] = [config[key], undefined];
    } else if (!applies(field, before) && applies(field, after)) config[key] ??= shelf[key];
    if (config[key] === undefined) delete config[key];
  }
  return moved;
}
