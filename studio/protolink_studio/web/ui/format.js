const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const toSecond = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const toMinute = new Intl.DateTimeFormat([], { timeStyle: "short", hourCycle: "h23" });
const toDay = new Intl.DateTimeFormat([], { month: "short", day: "numeric" });

/** In full up to 99,999. @param {number} value */
export const count = (value) => (value < 1e5 ? value.toLocaleString("en") : compact.format(value));

/** @param {number} amount @param {string} noun */
export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** Two digits, or as many as it takes not to call a part the whole. @param {number} part @param {number} whole */
export function percent(part, whole) {
  let digits = 2;
  const rounded = () => Number(((100 * part) / whole).toPrecision(digits));
  while (part < whole && rounded() === 100) digits++;
  return `${rounded().toLocaleString("en", { maximumSignificantDigits: digits })}%`;
}

/** Cents, or two digits of what is less than one. @param {number} amount @param {string} currency */
export function money(amount, currency) {
  const digits = amount < 1 ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return `${amount.toLocaleString("en", digits)} ${currency}`;
}

/** @param {number} ms */
export function duration(ms) {
  /** @type {[number, string][]} */
  const units = [
    [864e5, "d"],
    [36e5, "h"],
    [6e4, "min"],
    [1e3, "s"],
  ];
  const [size, unit] = units.find(([each]) => ms >= each) ?? [1, "ms"];
  const amount = Math.max(ms, 0) / size;
  return `${Number(amount.toFixed(amount < 10 ? 1 : 0))} ${unit}`;
}

/** The time of day, with the date unless that is today. @param {string | number} when @param {boolean} [seconds] */
export function moment(when, seconds = true) {
  const date = new Date(when);
  const time = (seconds ? toSecond : toMinute).format(date);
  return date.toDateString() === new Date().toDateString() ? time : `${day(when)}, ${time}`;
}

/** Its end has a date if it is on another day than its start. @param {number} from @param {number} to */
export const period = (from, to) =>
  `${moment(from)} to ${day(from) === day(to) ? "" : `${day(to)}, `}${toSecond.format(to)}`;

/** @param {string | number} when */
export const day = (when) => toDay.format(new Date(when));

/** Text as it is, and anything else as JSON. @param {unknown} value @param {number} [indent] */
export const asText = (value, indent) =>
  typeof value === "string" ? value : (JSON.stringify(value, null, indent) ?? "");

/** The start of a value, on one line. @param {unknown} value */
export const gist = (value) => asText(value).slice(0, 200).replace(/\s+/g, " ");
