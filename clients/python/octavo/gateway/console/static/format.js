// Formats numbers and times for people. A figure that is not known is a dash.

export const UNKNOWN = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const TIME_UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
];
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

const ifKnown = (format) => (value) => (Number.isFinite(value) ? format(value) : UNKNOWN);

export const count = ifKnown((value) => whole.format(value));
export const compact = ifKnown((value) => short.format(value));
export const percent = ifKnown((share) => `${whole.format(100 * share)}%`);
export const duration = ifKnown((seconds) =>
  seconds < 1 ? `${short.format(1000 * seconds)} ms` : `${short.format(seconds)} s`,
);

export function bytes(size) {
  const power = size ? Math.floor(Math.log2(size) / 10) : 0;
  return `${Number((size / 1024 ** power).toFixed(1))} ${BYTE_UNITS[power]}`;
}

/** Says how long ago a time was, given in seconds since 1970. */
export function ago(time) {
  if (!time) return UNKNOWN;
  const seconds = Date.now() / 1000 - time;
  const [unit, length] = TIME_UNITS.find(([, length]) => seconds >= length) ?? [];
  return unit ? relative.format(-Math.floor(seconds / length), unit) : "just now";
}

export const digest = (text) => text.slice(0, 8);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (items, valueOf) => items.reduce((total, it) => total + valueOf(it), 0);
