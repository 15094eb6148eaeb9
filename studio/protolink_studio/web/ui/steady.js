// A click counts only on a button that has stood still, since one that has just come was not what the user aimed at.

/** In milliseconds: longer than the gap in a double click. */
const HOLD = 600;
/** In pixels. */
const SLACK = 4;

/** @typedef {{seen: number[], laidOut: number[], since: number}} Place In the window, and with no scrolling. */

/** @type {WeakMap<Element, Place>} */
const places = new WeakMap();
const changes = new MutationObserver(() => review());
let timer = 0;
/** @type {Element | undefined} */
let pressed;

/**
 * Make a button refuse the pointer for a moment after it appears or moves. The keyboard is not affected.
 * @param {HTMLButtonElement} button
 */
export function steady(button) {
  button.dataset.steady = "";
  button.ariaDisabled = "true";
  changes.observe(document.body, { childList: true, subtree: true });
  timer ||= setInterval(review, 100);
  return button;
}

/**
 * A button below streaming text would never stand still. While it drifts, it waits after others' clicks instead.
 * @param {HTMLButtonElement} button @param {boolean} drifts
 */
export function letDrift(button, drifts) {
  button.dataset.steady = drifts ? "drifts" : "";
}

/** Start the wait again, as when a dialog uncovers the page. @param {string} [selector] */
export function unsettle(selector = "[data-steady]") {
  for (const button of document.querySelectorAll(selector)) places.delete(button);
  review();
}

/** Follow new content. Unlike the user's own scrolling, that counts as a move. @param {Element} scroller */
export function scrollToEnd(scroller) {
  scroller.scrollTop = scroller.scrollHeight;
  review(true);
}

function review(pageScrolled = false) {
  const buttons = /** @type {HTMLElement[]} */ ([...document.querySelectorAll("[data-steady]")]);
  const now = performance.now();
  const held = buttons.map((button) => {
    const [before, place] = [places.get(button), measure(button, now)];
    if (!button.offsetWidth) places.delete(button);
    else {
      if (before && (button.dataset.steady === "drifts" || !hasMoved(before, place, pageScrolled)))
        place.since = before.since;
      places.set(button, place);
    }
    return now - place.since < HOLD;
  });
  // After all are measured, so that the page is laid out once.
  for (const [index, button] of buttons.entries()) button.ariaDisabled = held[index] ? "true" : null;
  if (buttons.length) return;
  changes.disconnect();
  clearInterval(timer);
  timer = 0;
}

/** @param {Element} element @param {number} since @returns {Place} */
function measure(element, since) {
  const { x, y } = element.getBoundingClientRect();
  const laidOut = [x, y];
  for (let outer = element.parentElement; outer; outer = outer.parentElement) {
    laidOut[0] += outer.scrollLeft;
    laidOut[1] += outer.scrollTop;
  }
  return { seen: [x, y], laidOut, since };
}

/** @param {Place} before @param {Place} after @param {boolean} pageScrolled */
function hasMoved(before, after, pageScrolled) {
  /** @param {"seen" | "laidOut"} way */
  const differs = (way) => Math.hypot(after[way][0] - before[way][0], after[way][1] - before[way][1]) > SLACK;
  return differs("seen") && (pageScrolled || differs("laidOut"));
}

/** @param {Event} event */
const buttonOf = ({ target }) => (target instanceof Element && target.closest("[data-steady]")) || undefined;

/** @param {Element} button */
function isStill(button) {
  review();
  return !button.ariaDisabled;
}

/** @param {PointerEvent} event */
function onPress(event) {
  const button = buttonOf(event);
  pressed = button && isStill(button) ? button : undefined;
}

/** `detail` counts the clicks in a row, and is 0 for a key. @param {MouseEvent} event */
function onClick(event) {
  const button = buttonOf(event);
  if (!button || !event.detail) return;
  if (event.detail > 1 || button !== pressed || !isStill(button)) event.stopPropagation();
  else unsettle('[data-steady="drifts"]');
}

addEventListener("pointerdown", onPress, { capture: true });
addEventListener("click", onClick, { capture: true });
