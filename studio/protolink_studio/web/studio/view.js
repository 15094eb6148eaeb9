import { Editor, showNotes } from "./editor.js";
import { handleKey } from "./keys.js";
import { openStore } from "./model/opening.js";

const { store, keeper, notes } = openStore();

/** One editor for the life of the page, so that its history survives a visit to another view. */
const editor = new Editor(store, keeper);
let opened = false;

/** @type {import("../shell/router.js").Mount} */
export function mount(root, { signal }) {
  root.append(editor.element);
  addEventListener("keydown", (event) => handleKey(editor, event), { signal });
  if (opened) return;
  opened = true;
  editor.canvas.fit();
  if (notes.length) showNotes(notes);
}
