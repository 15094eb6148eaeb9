const { rawJSON } = /** @type {any} */ (JSON);

/** JSON whose long integers keep their digits, so that an approver sees the number that will be used. @param {string} text */
export function parseJson(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  /** @param {string} _ @param {unknown} value @param {{source?: string}} [context] */
  const exact = (_, value, context) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source ?? "")
      ? rawJSON(context?.source)
      : value;
  return JSON.parse(text, exact);
}
