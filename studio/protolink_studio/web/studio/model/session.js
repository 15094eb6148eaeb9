import { api } from "../../shell/api.js";
import { boot } from "../../shell/boot.js";

/** @import { Store } from "./store.js" */
/** @import { Blueprint, Generated, Problem, Report, Status } from "./types.js" */

const MAX_LOG_LINES = 2000;

/** All of a blueprint but its layout. @param {Blueprint} blueprint */
const content = (blueprint) =>
  JSON.stringify({ ...blueprint, nodes: blueprint.nodes.map(({ x, y, ...rest }) => rest) });

/** What the server says of the blueprint and of the project that runs. Fires "report", "code" and "status". */
export class Session extends EventTarget {
  /** @type {Report | null} */ report = null;
  /** @type {Status} */ status = { state: "idle", run_id: null, exit_code: null, logs: [], cursor: 0 };
  offline = false;
  #store;
  #checked = "";
  #document;
  /** @type {{code: Generated, content: string} | undefined} */ #generated;
  /** The run that was made from a document of this page. @type {{id: string | null, document: number, content: string} | undefined} */
  #ran;
  #checkTimer = 0;
  #pollTimer = 0;

  /** @param {Store} store */
  constructor(store) {
    super();
    this.#store = store;
    this.#document = store.document;
    if (!boot.served) return;
    store.addEventListener("change", () => {
      if (this.#document !== store.document) [this.#document, this.report, this.#checked] = [store.document, null, ""];
      this.#checkSoon(200);
    });
    this.#checkSoon(0);
    if (boot.features.includes("run")) this.#poll();
  }

  /** The Python of what is on the canvas, and never that of an earlier state. */
  get code() {
    const { blueprint, unsaved } = this.#store;
    return this.#generated?.content === content(blueprint) && !unsaved.length ? this.#generated.code : null;
  }

  get running() {
    return ["running", "stopping"].includes(this.status.state);
  }

  /** Whether the project that runs is the one on the canvas, edited since or not. */
  get runsThis() {
    return this.running && this.#ran?.id === this.status.run_id && this.#ran.document === this.#store.document;
  }

  /** Whether the blueprint has been edited since the running project was made from it. */
  get editedSinceRun() {
    return this.runsThis && this.#ran?.content !== content(this.#store.blueprint);
  }

  /** Each node's name in the running project, by its id. */
  get names() {
    return (this.runsThis && this.status.project?.names) || {};
  }

  /** The fields whose text is not in the blueprint, as errors. @returns {Problem[]} */
  get unsaved() {
    const { blueprint, unsaved } = this.#store;
    return unsaved.map(({ owner, field, message }) => {
      const [node, edge] = ["node", "edge"].map((type) => (owner?.type === type ? owner.id : null));
      const label = blueprint.nodes.find(({ id }) => id === node)?.label ?? edge;
      return {
        message: `Not saved. ${message}`,
        path: owner ? "" : field,
        field: owner ? field : "",
        node,
        edge,
        label,
      };
    });
  }

  /** Errors first. */
  get findings() {
    const { problems = [], warnings = [] } = this.report ?? {};
    return [
      ...[...this.unsaved, ...problems].map((each) => ({ ...each, error: true })),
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
      this.#recognise();
      this.dispatchEvent(new Event("report"));
    }
    return report;
  }

  async generate(blueprint = this.#store.blueprint) {
    this.#keep(await api("studio/generate", { blueprint }), blueprint);
  }

  /** @param {Blueprint} blueprint */
  async run(blueprint) {
    const { document } = this.#store;
    const { generated, status } = await api("studio/run", { blueprint });
    this.#ran = { id: status.run_id, document, content: content(blueprint) };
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
    this.#generated = { code, content: content(blueprint) };
    this.dispatchEvent(new Event("code"));
  }

  /** After a reload, or in another tab, the digest shows that what runs is what is drawn. */
  #recognise() {
    const { project, run_id: id } = this.status;
    const { document, blueprint } = this.#store;
    if (project && project.digest === this.report?.digest && this.#checked === content(blueprint))
      this.#ran = { id, document, content: this.#checked };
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
      this.#recognise();
      this.dispatchEvent(new Event("status"));
    }
    clearTimeout(this.#pollTimer);
    this.#pollTimer = setTimeout(() => this.#poll(), this.running ? 400 : 4000);
  }
}
