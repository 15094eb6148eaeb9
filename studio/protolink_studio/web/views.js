/**
 * The views, in the order of the navigation. The first is the home page.
 * @type {import("./shell/router.js").View[]}
 */
export const VIEWS = [{ name: "studio", title: "Studio", load: () => import("./studio/view.js") }];
