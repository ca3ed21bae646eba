// Numbers, times and settings, for people.

export function number(value) {
  if (typeof value !== "number") return value == null ? "–" : String(value);
  const size = Math.abs(value);
  if (size >= 1e15 || (size < 1e-3 && size > 0)) return value.toExponential(2).replace(/\.?0+e/, "e");
  if (size >= 1000 || Number.isInteger(value)) return Math.round(value).toLocaleString("en-US");
  return value.toPrecision(4);
}

const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
export const short = (value) => compact.format(value);

/** Axis labels, with enough digits to tell neighbours apart. */
export function ticks(values) {
  const label = (value, digits) => {
    const size = Math.abs(value);
    if (size >= 1e15 || (size < 1e-3 && size > 0)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
    const notation = size >= 1e4 ? "compact" : "standard";
    return value.toLocaleString("en-US", { notation, maximumSignificantDigits: digits });
  };
  const exact = (digits) => values.every((v) => v == null || Math.abs(v.toPrecision(digits) - v) <= Math.abs(v) * 1e-9);
  const digits = [3, 4, 5, 6].find(exact) ?? 7;
  return values.map((value) => (value == null ? "" : label(value, digits)));
}

export function span(seconds) {
  if (seconds == null) return "–";
  if (seconds < 59.95) return `${seconds.toFixed(1)}s`;
  const whole = Math.round(seconds);
  const [large, small, units] = whole < 3600 ? [whole / 60, whole % 60, "ms"] : [whole / 3600, (whole / 60) % 60, "hm"];
  return `${Math.floor(large)}${units[0]} ${String(Math.floor(small)).padStart(2, "0")}${units[1]}`;
}

export function size(bytes) {
  const [scale, unit] = bytes >= 1e9 ? [1e9, "GB"] : bytes >= 1e6 ? [1e6, "MB"] : [1e3, "kB"];
  return `${+(bytes / scale).toPrecision(3)} ${unit}`;
}

const day = new Intl.DateTimeFormat("sv-SE", { dateStyle: "short" });
const hour = new Intl.DateTimeFormat("sv-SE", { timeStyle: "medium" });
export const clock = (time) => hour.format(time * 1000);
export const moment = (time) => (time ? `${day.format(time * 1000)} ${clock(time)}` : "–");
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export function score(value, spread) {
  return number(value) + (spread?.stderr ? ` ± ${+spread.stderr.toPrecision(2)}` : "");
}

export const valueText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? "–"));

/** A tree of settings as pairs of dotted key and value. */
export function flat(tree, prefix = "") {
  return Object.entries(tree).flatMap(([key, value]) =>
    value?.constructor === Object && Object.keys(value).length
      ? flat(value, `${prefix}${key}.`)
      : [[prefix + key, value]],
  );
}
