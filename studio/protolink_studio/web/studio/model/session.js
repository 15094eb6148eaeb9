import { api } from "../../shell/api.js";
import { boot } from "../../shell/boot.js";

/** @import { Store } from "./store.js" */
/** @import { Blueprint, Generated, Report, Status } from "./types.js" */

const MAX_LOG_LINES = 2000;

/** All of a blueprint but its layout. @param {Blueprint} blueprint */
const content = (blueprint) =>
  JSON.stringify({ ...blueprint, nodes: blueprint.nodes.map(({ x, y, ...rest }) => rest) });

/** What the server says of the blueprint and of the project that runs. Fires "report", "code" and "status". */
export class Session extends EventTarget {
  /** @type {Report | null} */ report = null;
  /** @type {Generated | null} */ code = null;
  /** @type {Status} */ status = { state: "idle", run_id: null, exit_code: null, logs: [], cursor: 0 };
  offline = false;
  #store;
  #checked = "";
  #generated = "";
  /** What this page last ran. @type {{id: string | null, content: string, names: Generated["names"]} | undefined} */ #ran;
  #checkTimer = 0;
  #pollTimer = 0;

  /** @param {Store} store */
  constructor(store) {
    super();
    this.#store = store;
    if (!boot.served) return;
    store.addEventListener("change", () => this.#checkSoon(200));
    this.#checkSoon(0);
    if (boot.features.includes("run")) this.#poll();
  }

  get stale() {
    return this.code !== null && this.#generated !== content(this.#store.blueprint);
  }

  get running() {
    return ["running", "stopping"].includes(this.status.state);
  }

  /** Whether the blueprint has been edited since the running project was made from it. */
  get editedSinceRun() {
    return this.running && this.#ran?.id === this.status.run_id && this.#ran.content !== content(this.#store.blueprint);
  }

  /** Each node's name in the running project, by its id. */
  get names() {
    return (this.#ran?.id === this.status.run_id ? this.#ran.names : this.report?.names) ?? {};
  }

  /** Errors first. */
  get findings() {
    const { problems = [], warnings = [] } = this.report ?? {};
    return [
      ...problems.map((each) => ({ ...each, error: true })),
      ...warnings.map((each) => ({ ...each, error: false })),
    ];
  }

  /** Validate now. @returns {Promise<Report>} */
  async check(blueprint = this.#store.blueprint) {
    const report = await api("studio/validate", { blueprint }).catch((error) => {
      if (error.body?.code !== "too_large") throw error;
      return { valid: false, problems: [{ message: error.message, path: "", field: "" }] };
    });
    if (content(blueprint) === content(this.#store.blueprint)) {
      [this.report, this.#checked, this.offline] = [report, content(blueprint), false];
      this.dispatchEvent(new Event("report"));
    }
    return report;
  }

  async generate(blueprint = this.#store.blueprint) {
    this.#keep(await api("studio/generate", { blueprint }), blueprint);
  }

  /** @param {Blueprint} blueprint */
  async run(blueprint) {
    const { generated, status } = await api("studio/run", { blueprint });
    this.#ran = { id: status.run_id, content: content(blueprint), names: generated.names };
    this.#keep(generated, blueprint);
    await this.#poll();
  }

  async stop() {
    await api("studio/stop", { run_id: this.status.run_id });
    await this.#poll();
  }

  /** @param {number} delay */
  #checkSoon(delay) {
    clearTimeout(this.#checkTimer);
    if (this.#checked === content(this.#store.blueprint)) return;
    const retry = () => {
      this.offline = true;
      this.dispatchEvent(new Event("report"));
      this.#checkSoon(3000);
    };
    this.#checkTimer = setTimeout(() => this.check().catch(retry), delay);
  }

  /** @param {Generated} code @param {Blueprint} blueprint */
  #keep(code, blueprint) {
    [this.code, this.#generated] = [code, content(blueprint)];
    this.dispatchEvent(new Event("code"));
  }

  async #poll() {
    const known = this.status;
    /** @type {Status | null} */
    const news = await api(`studio/status?after=${known.cursor}`).catch(() => null);
    // Of two polls that overlap, only the first to return counts.
    if (
      news &&
      known === this.status &&
      (news.cursor !== known.cursor || news.state !== known.state || news.run_id !== known.run_id)
    ) {
      const earlier = news.run_id === known.run_id ? known.logs : [];
      this.status = { ...news, logs: [...earlier, ...news.logs].slice(-MAX_LOG_LINES) };
      this.dispatchEvent(new Event("status"));
    }
    clearTimeout(this.#pollTimer);
    this.#pollTimer = setTimeout(() => this.#poll(), this.running ? 400 : 4000);
  }
}
