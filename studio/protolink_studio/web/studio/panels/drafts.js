import { badge, button, confirm, iconButton, openDialog, table } from "../../ui/components.js";
import { fill, h } from "../../ui/dom.js";
import { deleteDraft, holdsWork, listDrafts } from "../model/drafts.js";
import { projectName } from "../model/schema.js";

/** @import { Editor } from "../editor.js" */
/** @import { Draft } from "../model/drafts.js" */

/** The drafts that this browser keeps, to open or delete. @param {Editor} editor */
export function showDrafts(editor) {
  const body = h("div", { class: "dialog-body stack drafts" });
  const dialog = openDialog("Drafts", body);

  /** @param {Draft} draft */
  function row(draft) {
    const { id, at, blueprint } = draft;
    const open = () => {
      dialog.close();
      editor.openDraft(draft);
    };
    const remove = async () => {
      if (await confirm("Delete this draft?", `${projectName(blueprint)} goes for good.`, "Delete", "danger"))
        deleteDraft(id);
      draw();
    };
    const labels = blueprint.nodes.map(({ label }) => label).join(", ");
    return [
      h(
        "span",
        { class: "node-text" },
        h("b", { class: "clip" }, projectName(blueprint)),
        h("small", { class: "clip", title: labels }, labels),
      ),
      new Date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
      id === editor.keeper.current
        ? badge("On the canvas")
        : h("span", { class: "row" }, button("Open", open), iconButton("trash", "Delete the draft", remove)),
    ];
  }

  function draw() {
    const rows = listDrafts().filter(holdsWork).map(row);
    const about = "This browser keeps each blueprint that you edit or import, until you delete it here.";
    fill(body, h("p", { class: "muted" }, about), rows.length > 0 && table(["Project", "Changed", ""], rows));
  }
  draw();
}
