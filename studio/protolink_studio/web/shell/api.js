/** A refusal from the server, or no answer at all. */
export class ApiError extends Error {
  /** @param {string} message @param {any} [body] */
  constructor(message, body = {}) {
    super(message);
    this.body = body;
  }

  /** Whether the bus or the server was away. A proxy's refusal has no code. */
  get isOutage() {
    return [undefined, "bus_unavailable"].includes(this.body.code);
  }
}

/**
 * GET a path under /api/, or POST to it if there is a body.
 * @param {string} path @param {unknown} [body] @param {AbortSignal} [signal] @param {(text: string) => any} [parse]
 * @returns {Promise<any>}
 */
export async function api(path, body, signal, parse = JSON.parse) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`/api/${path}`, { signal, ...(body === undefined ? {} : post) }).catch((error) => {
    throw signal?.aborted ? error : new ApiError("The server does not answer. Is it still running?");
  });
  if (response.ok) return parse(await response.text());
  const refusal = await response.json().catch(() => ({}));
  throw new ApiError(refusal.error ?? `The server answered ${response.status} ${response.statusText}.`, refusal);
}
