import { poll, read } from "../mesh/data.js";
import { dismissOutage } from "../ui/components.js";
import { fill, h } from "../ui/dom.js";
import { moment } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { boot } from "./boot.js";

/** A light for the rail, and a banner for as long as what the page shows is not live. */
export function busStatus() {
  const light = h("div", { class: "bus-light" }, "No bus");
  const banner = h("div", { class: "bus-banner notice", role: "status" });
  let shown = "";

  /** @param {string} word @param {string} tone @param {string} text @param {any} [bus] */
  function show(word, tone, text, bus) {
    if (shown === word + text) return;
    shown = word + text;
    fill(light, word).className = `bus-light ${tone}`;
    light.title = bus ? [bus.url, bus.namespace].filter(Boolean).join(" · ") : "";
    fill(banner, text && [icon(tone === "bad" ? "warning" : "clock"), text]).className = `bus-banner notice ${tone}`;
  }

  if (boot.snapshot?.status) {
    const { status, taken_at, runs, has_older_runs } = boot.snapshot;
    const held = has_older_runs ? ` It holds only the newest ${runs.length} runs.` : "";
    const text = `A snapshot of ${status.url}, taken at ${moment(taken_at)}. It does not change.${held}`;
    show("Snapshot", "info", text, status);
  } else if (boot.features.includes("mesh")) {
    const stale = "What you see may be out of date. Trying again…";
    poll(new AbortController().signal, 1000, async () => {
      const bus = await read("status").catch((error) => ({ problem: error.message }));
      if (bus.connected) dismissOutage();
      if (bus.connected) show("Live", "good", "", bus);
      else show("Offline", "bad", `${bus.problem} ${stale}`, bus);
    });
  }
  return { light, banner };
}
