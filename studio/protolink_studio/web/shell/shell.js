import { iconButton } from "../ui/components.js";
import { h } from "../ui/dom.js";
import { icon } from "../ui/icons.js";
import { busStatus } from "./bus.js";
import { href, startRouter } from "./router.js";
import { recall, remember } from "./storage.js";

/** Draw the navigation, and show the view that the address names. @param {import("./router.js").View[]} views */
export function startShell(views) {
  const links = views.map((view) => h("a", { class: "rail-link", href: href(view.name) }, icon(view.name), view.title));
  const brand = h("div", { class: "brand", title: "Protolink Bus" }, icon("logo"));
  const [outlet, { light, banner }] = [h("main"), busStatus()];
  const rail = h("nav", { class: "rail", "aria-label": "Views" }, brand, links, light, themeSwitch());
  document.body.append(rail, banner, outlet);
  startRouter(views, outlet, (view) => {
    document.title = `${view.title} · Protolink Bus`;
    for (const [index, link] of links.entries()) link.ariaCurrent = views[index] === view ? "page" : null;
  });
}

/** The system's theme holds until somebody chooses. */
function themeSwitch() {
  const { dataset } = document.documentElement;
  dataset.theme = recall("theme") ?? "system";
  return iconButton("theme", "Switch between light and dark", () => {
    const dark =
      dataset.theme === "system" ? matchMedia("(prefers-color-scheme: dark)").matches : dataset.theme === "dark";
    dataset.theme = dark ? "light" : "dark";
    remember("theme", dataset.theme);
  });
}
