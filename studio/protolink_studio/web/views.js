/**
 * The views, in the order of the navigation. The first is the home page.
 * @type {import("./shell/router.js").View[]}
 */
export const VIEWS = [
  { name: "registry", title: "Registry", load: () => import("./registry/view.js") },
  { name: "runs", title: "Runs", load: () => import("./runs/view.js") },
  { name: "telemetry", title: "Telemetry", load: () => import("./telemetry/view.js") },
  { name: "chat", title: "Chat", load: () => import("./chat/view.js") },
  { name: "studio", title: "Studio", load: () => import("./studio/view.js") },
];
