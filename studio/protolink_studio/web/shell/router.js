import { emptyState } from "../ui/components.js";
import { h } from "../ui/dom.js";
import { boot } from "./boot.js";

/**
 * A view's module exports `mount`. `path` is what follows its name in the address, and `signal` aborts on leaving.
 * @typedef {(root: HTMLElement, route: {path: string[], signal: AbortSignal}) => void | Promise<void>} Mount
 * @typedef {{name: import("../ui/icons.js").IconName, title: string, load: () => Promise<{mount: Mount}>}} View
 */

/** A browser resolves "." and "..", even if they are escaped. So a name of only dots gets two more. @param {string} name */
const toSegment = (name) => encodeURIComponent(name).replace(/^\.+$/, "..$&");
/** @param {string} segment */
const fromSegment = (segment) => decodeURIComponent(segment).replace(/^\.\.(\.+)$/, "$1");

/** The address of a view, such as `href("runs", id)`. A static file keeps it after the `#`. @param {string[]} path */
export function href(...path) {
  return `${boot.served ? "" : "#"}/${path.map(toSegment).join("/")}`;
}

/** The address that is open, as `href` gives it, with its query. */
export const here = () => (boot.served ? location.pathname + location.search : location.hash);

/** A view's choices, which it keeps in its address so that Back and a reload find them. */
export const choices = () => new URLSearchParams(here().split("?").slice(1).join("?"));

/** @param {string} address @param {string[][]} pairs Those with an empty value are left out. */
export function withChoices(address, pairs) {
  const query = String(new URLSearchParams(pairs.filter(([, value]) => value)));
  return query ? `${address}?${query}` : address;
}

/** @param {string} address @param {string[][]} pairs */
export const keepChoices = (address, pairs) => history.replaceState(null, "", withChoices(address, pairs));

/** @param {string} address As `href` gives it. */
export function navigate(address) {
  history.pushState(null, "", address);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** @param {View[]} views @param {HTMLElement} outlet @param {(view: View) => void} onChange */
export function startRouter(views, outlet, onChange) {
  let current = new AbortController();

  async function show() {
    current.abort();
    current = new AbortController();
    const { signal } = current;
    const [name, ...path] = here()
      .replace(/^#|\?.*/g, "")
      .split("/")
      .filter(Boolean);
    const view = views.find((each) => each.name === name) ?? views[0];
    const root = h("div", { class: `view view-${view.name}` });
    outlet.replaceChildren(root);
    onChange(view);
    try {
      const { mount } = await view.load();
      if (!signal.aborted) await mount(root, { path: path.map(fromSegment), signal });
    } catch (error) {
      if (!signal.aborted) root.replaceChildren(emptyState("warning", `${view.title} did not open`, String(error)));
    }
  }

  addEventListener("popstate", show);
  document.addEventListener("click", (event) => {
    const address = /** @type {Element} */ (event.target).closest("a:not([download], [target])")?.getAttribute("href");
    const ours = views.some((view) => `${address?.split("?")[0]}/`.startsWith(`${href(view.name)}/`));
    if (!address || !ours || event.metaKey || event.ctrlKey || event.shiftKey) return;
    event.preventDefault();
    navigate(address);
  });
  show();
}
