// Numbers, times and settings as text for people. A missing value is shown as a dash.

const needsExponent = (value) => Math.abs(value) >= 1e15 || (Math.abs(value) < 1e-3 && value !== 0);
const withExponent = (value, decimals) => value.toExponential(decimals).replace(/\.?0+e/, "e");

/** Format a number with about four digits. Any other value is shown as it is. */
export function formatNumber(value) {
  if (value == null) return "–";
  if (typeof value !== "number") return String(value);
  if (needsExponent(value)) return withExponent(value, 2);
  if (Math.abs(value) >= 1000 || Number.isInteger(value)) return Math.round(value).toLocaleString("en-US");
  return value.toPrecision(4);
}

const compactFormat = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
/** Format a large number as in `135M`. */
export const formatCompact = (value) => compactFormat.format(value);

/** Return the labels of an axis, with as few digits as show all its values exactly. */
export function formatTicks(values) {
  const isExact = (value, digits) =>
    value == null || Math.abs(value.toPrecision(digits) - value) <= Math.abs(value) * 1e-9;
  const digits = [3, 4, 5, 6].find((digits) => values.every((value) => isExact(value, digits))) ?? 7;
  return values.map((value) => {
    if (value == null) return "";
    if (needsExponent(value)) return withExponent(value, digits - 1);
    const notation = Math.abs(value) >= 1e4 ? "compact" : "standard";
    return value.toLocaleString("en-US", { notation, maximumSignificantDigits: digits });
  });
}

/** Format seconds as in `12.5s`, `3m 07s` or `2h 30m`. */
export function formatDuration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 59.95) return `${seconds.toFixed(1)}s`;
  const twoDigits = (value) => String(value).padStart(2, "0");
  const wholeSeconds = Math.round(seconds);
  const minutes = Math.floor(wholeSeconds / 60);
  if (minutes < 60) return `${minutes}m ${twoDigits(wholeSeconds % 60)}s`;
  return `${Math.floor(minutes / 60)}h ${twoDigits(minutes % 60)}m`;
}

export function formatBytes(bytes) {
  const inUnit = (scale, unit) => `${Number((bytes / scale).toPrecision(3))} ${unit}`;
  if (bytes >= 1e9) return inUnit(1e9, "GB");
  if (bytes >= 1e6) return inUnit(1e6, "MB");
  return inUnit(1e3, "kB");
}

// Swedish formats are used because they are ISO 8601's, in the browser's own time zone.
const dateFormat = new Intl.DateTimeFormat("sv-SE", { dateStyle: "short" });
const timeFormat = new Intl.DateTimeFormat("sv-SE", { timeStyle: "medium" });
export const formatClock = (unixTime) => timeFormat.format(unixTime * 1000);
export const formatDateTime = (unixTime) =>
  unixTime ? `${dateFormat.format(unixTime * 1000)} ${formatClock(unixTime)}` : "–";

/** Format an amount with its noun, as in `1 run` or `3 runs`. */
export const formatCount = (amount, noun) => `${formatNumber(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export const formatPercent = (share) => `${Math.round(100 * share)}%`;

/** Return a score's `value` and the `range` of its 95% interval as texts, with enough decimals to tell the ends apart. */
export function scoreParts(value, interval) {
  if (typeof value !== "number" || interval?.low == null || interval.high == null)
    return { value: formatNumber(value) };
  const { low, high } = interval;
  const usual = Math.abs(value) < 10 ? 3 : 1;
  const decimals = high > low ? Math.min(Math.max(usual, 1 - Math.floor(Math.log10(high - low))), 6) : usual;
  const isLarge = Math.max(Math.abs(low), Math.abs(high)) >= 1e6;
  const text = (number) => (isLarge ? number.toPrecision(3) : number.toFixed(decimals));
  return { value: text(value), range: `${text(low)} to ${text(high)}` };
}

/** Format a score as the commands do, as in `0.930 (0.886 to 0.958)`, or as a bare number if it has no interval. */
export function formatScore(score, interval) {
  const { value, range } = scoreParts(score, interval);
  return range ? `${value} (${range})` : value;
}

/** Return where a row is, as in `train.csv:41`, without the file's folders. */
export const rowPlace = ({ file, line }) => [file?.split("/").at(-1), line].filter((part) => part != null).join(":");

/** Return a text as it is, and any other value as JSON. */
export const formatValue = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? "–"));

/** Return a tree of settings as pairs of a dotted key and its value. */
export function flattenSettings(tree, prefix = "") {
  return Object.entries(tree).flatMap(([key, value]) => {
    const isSection = value?.constructor === Object && Object.keys(value).length > 0;
    return isSection ? flattenSettings(value, `${prefix}${key}.`) : [[prefix + key, value]];
  });
}

/** Format seconds that may be negative, as a balance may. */
export const formatBalance = (seconds) => (seconds < 0 ? `−${formatDuration(-seconds)}` : formatDuration(seconds));
