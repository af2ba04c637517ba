// A sample's conversations: messages with their thoughts and tool calls, and the branches of a rollout.
import { html } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { fields, folded, hasMatch, marked, withCode } from "./text.js";
import { turnChip, turnTable, turnValuesOf } from "./turns.js";

const LONGEST_OPEN_THOUGHT = 1200,
  LONGEST_OPEN_SYSTEM_PROMPT = 400;

// Returns how many messages all of the conversations start with. The last message of each is never counted.
function sharedStart(conversations) {
  const textOf = ({ role, parts }) => JSON.stringify([role, parts]),
    [first] = conversations;
  const isShared = (place) =>
    conversations.every((each) => place < each.length - 1 && textOf(each[place]) === textOf(first[place]));
  let count = 0;
  while (first && isShared(count)) count++;
  return count;
}

// Returns the messages that all of these samples start with, up to the first that the policy wrote.
export function sharedPrompt(samples) {
  const played = samples.filter(({ branches }) => branches.length).map(({ branches }) => branches.at(-1));
  const shared = played[0]?.slice(0, sharedStart(played)) ?? [],
    firstReply = shared.findIndex((each) => each.is_reply);
  return firstReply < 0 ? shared : shared.slice(0, firstReply);
}

export const messages = (list, options = {}) => list.map((each) => message(each, options));

// `skip` is the number of messages at the start that are shown elsewhere. `unfold` opens every thought and branch.
export function conversations(sample, { skip = 0, search, unfold } = {}) {
  const options = { search, unfold, turnValues: turnValuesOf(sample) },
    { branches } = sample;
  if (!branches.length) return html("p", { class: "faint" }, "The run has not stored this sample's conversation.");
  const last = messages(branches.at(-1).slice(skip), options);
  // With branches, the archive does not say which reply was which turn, so only the table has the turns' rewards.
  const turns = (unfold || branches.at(-1).every(({ turn }) => turn === undefined)) && turnTable(sample);
  if (branches.length === 1) return [turns, last];
  const branch = (own, place) => {
    const shared = place ? sharedStart([branches[place - 1], own]) : 0,
      rest = own.slice(shared);
    const isFound = rest.some(({ parts }) => parts.some(({ text }) => hasMatch(text, search)));
    return html(
      "details",
      { key: place, class: "branch", open: unfold || isFound },
      html(
        "summary",
        {},
        `Branch ${place + 1} of ${branches.length} · ${counted(rest.length, "message")}`,
        shared > 0 && ` after the first ${shared} of branch ${place}`,
      ),
      messages(rest, options),
    );
  };
  return [
    turns,
    branches.slice(0, -1).map(branch),
    html(
      "details",
      { key: "last", class: "branch", open: true },
      html("summary", {}, `Branch ${branches.length} of ${branches.length} · with the last reply`),
      last,
    ),
  ];
}

function message({ role, name, parts, turn }, { search, unfold, turnValues }) {
  const part = ({ kind, text }) => {
    if (kind === "call") return call(text, search);
    if (kind === "thought")
      return folded("thought", text, { search, kind, shortest: unfold ? Infinity : LONGEST_OPEN_THOUGHT });
    if (role === "system" && text.length > LONGEST_OPEN_SYSTEM_PROMPT) return folded("system prompt", text, { search });
    return html("p", {}, withCode(text, search));
  };
  return html(
    "div",
    { class: `message ${["assistant", "tool"].includes(role) ? role : "other"}` },
    html("small", { class: "role" }, role, name && ` · ${name}`, turn !== undefined && turnChip(turn, turnValues)),
    parts.length ? parts.map(part) : html("p", { class: "faint" }, "(no text)"),
  );
}

// A call in JSON is shown argument by argument, so that code in an argument keeps its lines.
function call(text, search) {
  const { name, arguments: given } = parsed(text) ?? {},
    values = typeof given === "string" ? parsed(given) : given;
  if (typeof name !== "string" || typeof values !== "object" || !values)
    return html("pre", { class: "call" }, marked(text, search));
  return html("div", { class: "call" }, html("b", {}, marked(name, search)), fields(values, search));
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
