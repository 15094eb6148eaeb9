import { composer } from "../../chat/composer.js";
import { chatTurn } from "../../chat/turn.js";
import { poll, read, write } from "../../mesh/data.js";
import { canChat } from "../../mesh/page.js";
import { iconButton } from "../../ui/components.js";
import { fill, h, sync } from "../../ui/dom.js";
import { lightUp } from "../canvas/activity.js";
import { bounds } from "../canvas/geometry.js";

/** @import { Registered } from "../../mesh/types.js" */
/** @import { Editor } from "../editor.js" */

/** While the project runs: a box to send it a prompt, whose way through the nodes lights them up. @param {Editor} editor */
export function promptPanel(editor) {
  const { session, store } = editor;
  let [running, turn] = [new AbortController(), new AbortController()];
  const target = h("select", { "aria-label": "Send to" });
  const reply = h("div", { class: "canvas-reply", hidden: true });
  const starting = h("p", { class: "muted busy" }, "Waiting for an agent or a flow that takes prompts");
  const edited = h("p", { class: "muted", role: "status" }, "Your edits take effect after Stop and Run.");
  const other = h("p", { class: "muted", role: "status" });
  /** The run that the box sends to. @type {string | null} */
  let served = null;
  const box = composer(
    "Send a prompt",
    async (prompt, id) => {
      await write("chat", { agent: target.value, prompt, id });
      dismiss();
      turn = new AbortController();
      const drawn = chatTurn(id, turn.signal, (draw, { tree }) => {
        draw();
        if (tree) lightUp(editor, tree);
      });
      fill(reply, iconButton("close", "Dismiss the answer", dismiss), drawn).hidden = false;
    },
    () => "canvas",
    target,
  );
  const panel = h("div", { class: "canvas-prompt", hidden: true }, reply, edited, other, starting, box.element);
  new ResizeObserver(() => {
    if (reply.offsetHeight) editor.canvas.viewport.keepClear(bounds(store.blueprint.nodes), panel.offsetHeight + 16);
  }).observe(panel);

  function dismiss() {
    turn.abort();
    fill(reply).hidden = true;
    editor.clearHighlights();
  }

  /** The project's flows, then its agents, as far as they are up. */
  async function listTargets() {
    /** @type {Registered[]} */
    const registered = await read("agents");
    const up = new Set(registered.filter(({ card }) => card.replicas && canChat(card)).map(({ card }) => card.name));
    if (!session.runsThis) return;
    const { names } = session;
    const nodes = ["flow", "agent"].flatMap((kind) => store.blueprint.nodes.filter((node) => node.kind === kind));
    const targets = nodes.map(({ id, label }) => [label, names[id]]).filter(([, name]) => up.has(name));
    const chosen = target.selectedIndex > 0 && target.value;
    sync(
      target,
      targets,
      ([, name]) => name,
      ([label, name]) => new Option(label, name),
    );
    target.value = chosen && up.has(chosen) ? chosen : targets[0]?.[1];
    [starting.hidden, box.element.hidden] = [targets.length > 0 || session.editedSinceRun, !targets.length];
  }

  function update() {
    const { status, runsThis } = session;
    panel.hidden = !session.running;
    [edited.hidden, other.hidden] = [!session.editedSinceRun, runsThis];
    const notice = `${status.project?.name} is running, but not from this canvas. Stop it, and then Run.`;
    if (other.textContent !== notice) other.textContent = notice;
    const run = runsThis ? status.run_id : null;
    if (run === served) return;
    served = run;
    running.abort();
    dismiss();
    [running, starting.hidden, box.element.hidden] = [new AbortController(), !run, true];
    if (run) poll(running.signal, 1000, listTargets);
  }
  starting.hidden = box.element.hidden = true;
  store.addEventListener("change", update);
  for (const event of ["report", "code", "status"]) session.addEventListener(event, update);
  return panel;
}
