import { boot } from "../../shell/boot.js";
import { recall, remember } from "../../shell/storage.js";
import { toast } from "../../ui/components.js";
import { adopt } from "./import.js";
import { catalog } from "./schema.js";
import { Store } from "./store.js";

/** A store that opens on the given file, else the draft, else the starter, and keeps the draft from then on. */
export function openStore() {
  const store = new Store(readDraft() ?? structuredClone(catalog.starter));
  /** @type {string[]} */
  let notes = [];
  if (boot.document) {
    // The file wins, and the draft is one undo away.
    try {
      const opened = adopt(boot.document);
      notes = opened.notes;
      if (readDraft()) store.replace(opened.blueprint);
      else store.blueprint = opened.blueprint;
      if (store.canUndo) toast("Opened the file. Undo brings back the draft that this browser had.");
    } catch (error) {
      notes = [`The file did not open. ${/** @type {Error} */ (error).message}`];
    }
  }
  let kept = true;
  store.addEventListener("change", () => {
    const before = kept;
    kept = remember("draft", store.blueprint);
    if (before && !kept) toast("This browser does not keep the draft. Export your work before you leave.", "bad");
  });
  return { store, notes };
}

function readDraft() {
  try {
    return adopt(recall("draft")).blueprint;
  } catch {
    return null;
  }
}
