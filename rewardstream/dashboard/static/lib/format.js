// Numbers and names as people read them.

export function number(value, digits = 3) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size >= 1e12 || (size && size < 0.001)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
  return size >= 10 ** digits ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(digits)));
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (typeof seconds !== "number") return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

export const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}${/[.?]$/.test(text) ? "" : "."}`;

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export const batchTitle = (name) =>
  name
    .replace(/^train-/, "step ")
    .replace(/^eval-/, "evaluation at step ")
    .replace(/^offline\/eval-0*(?=\d)/, "checkpoint ")
    .replace(/^baselines\//, "baseline ");
