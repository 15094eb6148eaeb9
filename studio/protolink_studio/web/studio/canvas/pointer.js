// The mouse, pen or finger on the canvas: select, drag, pan, zoom and connect.
import { reporting } from "../../ui/components.js";
import { byId } from "../model/edits.js";
import { bounds, snap } from "./geometry.js";
import { followPinch, followSpace, followWheel } from "./gestures.js";

/** @import { Canvas } from "./canvas.js" */

/** @param {EventTarget | null} target @param {"node" | "edge"} type */
export function idAt(target, type) {
  return (target instanceof Element && target.closest(`[data-${type}]`)?.getAttribute(`data-${type}`)) || undefined;
}

/** @param {Canvas} canvas */
export function followPointer(canvas) {
  const { element, viewport, store } = canvas;
  const spaceIsHeld = followSpace(element);
  followWheel(viewport);
  followPinch(viewport);
  element.addEventListener("pointerdown", (down) => {
    if (down.button > 1 || !down.isPrimary) return;
    const [node, edge] = down.button === 0 ? [idAt(down.target, "node"), idAt(down.target, "edge")] : [];
    if (spaceIsHeld()) pan(canvas, down, () => {});
    else if (canvas.connecting) reporting(() => canvas.finishEdge(node))();
    else if (node && /** @type {Element} */ (down.target).matches(".port")) dragEdge(canvas, down, node);
    else if (node) dragNode(canvas, down, node);
    else pan(canvas, down, () => store.select(edge ? { type: "edge", id: edge } : null));
  });
  element.addEventListener("pointermove", (event) => canvas.connecting && canvas.stretchEdge(viewport.toWorld(event)));
  element.addEventListener("focusin", ({ target }) => {
    const id = idAt(target, "node");
    if (!id || spaceIsHeld() || !(/** @type {Element} */ (target).matches(":focus-visible"))) return;
    viewport.reveal(bounds([byId(store.blueprint.nodes, id)]));
  });
}

/** @param {Canvas} canvas @param {PointerEvent} down @param {string} id */
function dragNode(canvas, down, id) {
  const { store, viewport } = canvas;
  store.select({ type: "node", id });
  const [start, grip] = [byId(store.blueprint.nodes, id), viewport.toWorld(down)];
  const place = (/** @type {PointerEvent} */ event) => {
    const { x, y } = viewport.toWorld(event);
    return { x: start.x + x - grip.x, y: start.y + y - grip.y };
  };
  /** @type {ReturnType<Canvas["lift"]> | undefined} */
  let lifted;
  track(
    canvas,
    down,
    (event) => {
      lifted ??= canvas.lift(id);
      lifted.moveTo(place(event));
    },
    (up) => {
      if (lifted && up) store.edit((next) => Object.assign(byId(next.nodes, id) ?? {}, snap(place(up))));
      lifted?.drop();
    },
  );
}

/** A drag ends where it is let go. After a mere click on the port, the next click ends it. @param {Canvas} canvas @param {PointerEvent} down @param {string} id */
function dragEdge(canvas, down, id) {
  canvas.startEdge(id);
  track(
    canvas,
    down,
    () => {},
    (up, moved) => {
      const target = up && document.elementFromPoint(up.clientX, up.clientY);
      if (moved || !up) reporting(() => canvas.finishEdge(idAt(target, "node")))();
    },
  );
}

/** @param {Canvas} canvas @param {PointerEvent} down @param {() => void} onClick */
function pan(canvas, down, onClick) {
  let last = down;
  track(
    canvas,
    down,
    (event) => {
      canvas.element.classList.add("panning");
      canvas.viewport.pan(event.clientX - last.clientX, event.clientY - last.clientY);
      last = event;
    },
    (up, moved) => {
      canvas.element.classList.remove("panning");
      if (up && !moved) onClick();
    },
  );
}

/**
 * Follow a press to its end. A tremor is no move. `onEnd` gets null if the gesture was given up.
 * @param {Canvas} canvas @param {PointerEvent} down
 * @param {(event: PointerEvent) => void} onMove @param {(up: PointerEvent | null, moved: boolean) => void} onEnd
 */
function track({ element }, down, onMove, onEnd) {
  const gesture = new AbortController();
  const { signal } = gesture;
  let moved = false;
  const end = (/** @type {PointerEvent | null} */ up) => {
    gesture.abort();
    onEnd(up, moved);
  };
  const move = (/** @type {PointerEvent} */ event) => {
    moved ||= Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) > 3;
    if (moved && event.isPrimary) onMove(event);
  };
  element.setPointerCapture(down.pointerId);
  element.addEventListener("pointermove", move, { signal });
  element.addEventListener("pointerup", end, { signal });
  element.addEventListener("pointercancel", () => end(null), { signal });
  // A second finger makes it a pinch.
  element.addEventListener("pointerdown", ({ isPrimary }) => isPrimary || end(null), { signal });
  addEventListener("keydown", ({ key }) => key === "Escape" && end(null), { signal });
}
