// Users' and models' text, with the matches of a search marked.
import { html } from "../lib/dom.js";
import { asText, number } from "../lib/format.js";

const MOST_MARKS = 500,
  LONGEST_LINE = 120;

const patternOf = (search) => new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");

export const hasMatch = (text, search) => Boolean(search) && patternOf(search).test(text);

export function marked(text, search) {
  if (!search) return text;
  const pieces = text.split(patternOf(search));
  const first = pieces.slice(0, 2 * MOST_MARKS).map((piece, place) => (place % 2 ? html("mark", {}, piece) : piece));
  return [first, pieces.slice(2 * MOST_MARKS).join("")];
}

// Text whose fenced blocks are set as code. The fences stay, since a reward may depend on them.
export const withCode = (text, search) =>
  text
    .split(/(^[ \t]*```[^]*?(?:^[ \t]*```|$(?![^])))/m)
    .map((piece, place) => (place % 2 ? html("code", {}, marked(piece, search)) : marked(piece, search)));

const isFilled = (value) => typeof value === "object" && value !== null && Object.keys(value).length > 0;
const hasText = (value) => (isFilled(value) ? Object.values(value).some(hasText) : typeof value === "string");
const leavesOf = (value) => (isFilled(value) ? Object.values(value).flatMap(leavesOf) : [asText(value)]);

// An object key by key. As JSON, the code or the reasoning in its values would lose its lines.
export const fields = (values, search) =>
  html(
    "dl",
    { class: "fields" },
    Object.entries(values).map(([key, value]) => [
      html("dt", {}, key),
      html("dd", {}, isFilled(value) && hasText(value) ? fields(value, search) : marked(asText(value), search)),
    ]),
  );

// A value beside its title, or if it needs more than a line, folded under it.
export function titled(title, value, { search, shortest } = {}) {
  if (value === null || value === undefined || (typeof value === "object" && !isFilled(value))) return null;
  const line = asText(value);
  return line.length > LONGEST_LINE || /\n|\\n/.test(line)
    ? folded(title, value, { search, shortest })
    : html("p", { key: title, class: "value" }, html("small", {}, title), " ", html("code", {}, marked(line, search)));
}

// A value under a title. It is folded, unless it has at most `shortest` characters or has a match.
export function folded(title, value, { search, shortest = 0, kind } = {}) {
  const text = leavesOf(value).join("\n");
  return html(
    "details",
    { key: title, class: kind, open: text.length <= shortest || hasMatch(text, search) },
    html("summary", {}, title, text.length > 1000 && ` · ${number(text.length)} characters`),
    isFilled(value) ? fields(value, search) : html("pre", {}, marked(text, search)),
  );
}
