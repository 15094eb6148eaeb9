import { boot } from "../../shell/boot.js";
import { toast } from "../../ui/components.js";
import { DraftKeeper, holdsWork, lastOfTab, listDrafts, upgradeDraft } from "./drafts.js";
import { adopt } from "./import.js";
import { catalog } from "./schema.js";
import { Store } from "./store.js";

/**
 * A store that opens on what this tab had before a reload, else on the given file, else on the newest draft, else on
 * the starter. Of a file and a draft, the one that does not show is one undo away.
 */
export function openStore() {
  const notes = upgradeDraft();
  const [drafts, tab, given] = [listDrafts(), lastOfTab(), JSON.stringify(boot.document)];
  const own = drafts.find(({ id }) => id === tab.id);
  const draft = own ?? drafts[0];
  const file = openFile(notes);
  const differ = file && draft && JSON.stringify(file) !== JSON.stringify(draft.blueprint);
  const reloaded = own && tab.file === given;

  const store = new Store();
  const keeper = new DraftKeeper(store, given);
  if (file && differ && reloaded) store.open(file);
  if (draft) {
    store.open(draft.blueprint, draft.unsaved);
    keeper.link(draft);
  } else store.open(file ?? adopt(catalog.starter).blueprint);
  if (file && differ && !reloaded) store.open(file);
  keeper.start();

  if (differ && reloaded) toast("This is the tab's draft. Undo shows the file as it was given.");
  else if (differ) toast("Opened the file. Undo brings back the draft that this browser had.");
  else if (!own && drafts.slice(1).some(holdsWork)) toast("This is the newest draft. The others are under Drafts.");
  return { store, keeper, notes };
}

/** @param {string[]} notes */
function openFile(notes) {
  if (!boot.document) return null;
  try {
    const opened = adopt(boot.document);
    notes.push(...opened.notes);
    return opened.blueprint;
  } catch (error) {
    notes.push(`The file did not open. ${/** @type {Error} */ (error).message}`);
    return null;
  }
}
