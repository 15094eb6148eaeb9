import { parseJson } from "../ui/json.js";
import { parseInOrder } from "../ui/ordered.js";

/**
 * What the server, or the static file, put in the page.
 * @typedef {object} Boot
 * @property {boolean} served False in the static file, where there is no API.
 * @property {string[]} features Which of validate, generate, run, mesh and archive the server offers.
 * @property {any} snapshot The mesh as it was when the static file was written.
 * @property {unknown} document The blueprint that the editor was asked to open.
 * @property {import("../studio/model/types.js").Catalog} catalog
 */

const text = document.getElementById("boot")?.textContent ?? "";
/** @type {Boot} */
export const boot = JSON.parse(text);
if (boot.snapshot) boot.snapshot = parseJson(text).snapshot;
if (boot.document) boot.document = parseInOrder(text).document;
