// Users' and models' text, with the matches of a search marked.
import { html } from "../lib/dom.js";
import { asText, number } from "../lib/format.js";

const MOST_MARKS = 500;

const patternOf = (search) => new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");

export const hasMatch = (text, search) => Boolean(search) && patternOf(search).test(text);

export function marked(text, search) {
  if (!search) return text;
  const pieces = text.split(patternOf(search));
  const first = pieces.slice(0, 2 * MOST_MARKS).map((piece, place) => (place % 2 ? html("mark", {}, piece) : piece));
  return [first, pieces.slice(2 * MOST_MARKS).join("")];
}

// A value under a title. It is folded, unless it is short or has a match.
export function folded(title, value, { search, shortest = 0, kind } = {}) {
  if (value === null || value === undefined || (typeof value === "object" && !Object.keys(value).length)) return null;
  const text = asText(value);
  return html(
    "details",
    { key: title, class: kind, open: text.length <= shortest || hasMatch(text, search) },
    html("summary", {}, title, text.length > 1000 && ` · ${number(text.length)} characters`),
    html("pre", {}, marked(text, search)),
  );
}
