// Moving about the canvas with a wheel, a trackpad, two fingers or the space bar.

/** @import { Viewport } from "./viewport.js" */

/** A trackpad's pinch arrives as the wheel with Ctrl. @param {Viewport} viewport */
export function followWheel(viewport) {
  const turn = (/** @type {WheelEvent} */ event) => {
    event.preventDefault();
    const scale = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 32;
    const [dx, dy] = [event.deltaX * scale, event.deltaY * scale];
    if (event.ctrlKey || event.metaKey) viewport.zoomBy(2 ** Math.max(-0.25, Math.min(0.25, -dy / 70)), event);
    else if (event.shiftKey && !dx) viewport.pan(-dy, 0);
    else viewport.pan(-dx, -dy);
  };
  viewport.frame.addEventListener("wheel", turn, { passive: false });
}

/** @param {Viewport} viewport */
export function followPinch(viewport) {
  /** @type {{clientX: number, clientY: number, span: number} | undefined} */
  let last;
  const follow = (/** @type {TouchEvent} */ { touches: [a, b] }) => {
    const now = b && {
      clientX: (a.clientX + b.clientX) / 2,
      clientY: (a.clientY + b.clientY) / 2,
      span: Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY) || 1,
    };
    if (last && now) {
      viewport.pan(now.clientX - last.clientX, now.clientY - last.clientY);
      viewport.zoomBy(now.span / last.span, now);
    }
    last = now;
  };
  for (const type of /** @type {const} */ (["touchstart", "touchmove", "touchend", "touchcancel"]))
    viewport.frame.addEventListener(type, follow, { passive: true });
}

/** Gives a way to ask whether Space is held. In a field, it only types. @param {HTMLElement} frame */
export function followSpace(frame) {
  const hold = (/** @type {boolean} */ held) => frame.classList.toggle("grabbing", held);
  addEventListener("keydown", ({ key, target }) => {
    if (key === " " && !(target instanceof Element && target.matches("input, select, textarea"))) hold(true);
  });
  addEventListener("keyup", ({ key }) => key === " " && hold(false));
  addEventListener("blur", () => hold(false));
  return () => frame.classList.contains("grabbing");
}
