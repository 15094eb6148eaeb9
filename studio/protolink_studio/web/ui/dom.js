// Elements are built, never parsed, so text stays text. The page's policy refuses innerHTML outright.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[]} Child */

/**
 * An HTML element. Attributes named `on…` are listeners, and false or missing ones are left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Record<string, unknown>} [attributes] @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return fill(set(document.createElement(tag), attributes), ...children);
}

/**
 * The same for SVG.
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag @param {Record<string, unknown>} [attributes] @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return fill(set(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes), ...children);
}

/** Replace an element's children. @template {Element} E @param {E} element @param {Child[]} children */
export function fill(element, ...children) {
  const shown = children.flat().filter((child) => child || child === 0);
  element.replaceChildren(...shown.map((child) => (child instanceof Node ? child : String(child))));
  return element;
}

/** @template {Element} E @param {E} element @param {Record<string, unknown>} attributes */
function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), /** @type {EventListener} */ (value));
    else element.setAttribute(name, value === true ? "" : String(value));
  }
  return element;
}

/** Hand the browser a file. @param {string} filename @param {BlobPart} content */
export function download(filename, content) {
  const url = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href: url, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(url), 10_000);
}

/** @type {WeakMap<Element, Map<string, {element: Element, version: string}>>} */
const lists = new WeakMap();

/**
 * Show a list that changes. An item whose version is the same keeps its element, and so its focus and typed text.
 * @template Item
 * @param {Element} parent @param {Item[]} items @param {(item: Item) => string} key @param {(item: Item) => Element} draw
 * @param {(item: Item) => string} [versionOf]
 */
export function sync(parent, items, key, draw, versionOf = JSON.stringify) {
  const [before, after] = [lists.get(parent) ?? new Map(), new Map()];
  let refocus;
  for (const item of items) {
    const [known, version] = [before.get(key(item)), versionOf(item)];
    const element = known?.version === version ? known.element : draw(item);
    if (known && element !== known.element && known.element.contains(document.activeElement)) {
      const place = focusable(known.element).indexOf(/** @type {HTMLElement} */ (document.activeElement));
      refocus = focusable(element)[place];
    }
    after.set(key(item), { element, version });
  }
  const kept = new Set([...after.values()].map(({ element }) => element));
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const element of kept) {
    if (element === next) next = element.nextElementSibling;
    else parent.insertBefore(element, next);
  }
  lists.set(parent, after);
  refocus?.focus({ preventScroll: true });
}

/** @param {Element} element */
function focusable(element) {
  return /** @type {HTMLElement[]} */ ([element, ...element.querySelectorAll("a, button, summary, [tabindex]")]);
}

/** Set custom properties. The page's policy refuses `style` attributes. @template {HTMLElement | SVGElement} E @param {E} element @param {Record<string, string | number>} values */
export function styled(element, values) {
  for (const [name, value] of Object.entries(values)) element.style.setProperty(`--${name}`, String(value));
  return element;
}
