// A list of samples, in which one can be opened in place.
import { changed, link } from "../lib/address.js";
import { get } from "../lib/api.js";
import { html } from "../lib/dom.js";
import { batchTitle, counted, number } from "../lib/format.js";
import { conversations } from "./conversation.js";
import { chip, errors, notes, rewardChip, rowValues } from "./scores.js";
import { marked } from "./text.js";

const keyOf = ({ batch, id }) => `${batch}:${id}`;

// `filter` has the parameters that selected the samples. The address's `open` names the sample to show in full.
export async function sampleList(samples, filter, open) {
  const chosen = samples.find((sample) => keyOf(sample) === open);
  const whole = chosen && (await get("sample", { batch: chosen.batch, id: chosen.id }));
  return html(
    "ol",
    { class: "sample-list" },
    samples.map((sample) => item(sample, filter, sample === chosen && whole)),
  );
}

function item(sample, filter, whole) {
  const search = filter.q;
  return html(
    "li",
    { key: keyOf(sample), class: whole && "chosen" },
    heading(sample, filter),
    html(
      "a",
      {
        class: "excerpt choice",
        href: changed({ open: whole ? null : keyOf(sample) }),
        "aria-expanded": String(Boolean(whole)),
        "aria-current": whole && "true",
      },
      whole ? html("small", {}, "▲ Fold") : excerpt(sample, search),
    ),
    whole &&
      html(
        "div",
        { key: "whole" },
        conversations(whole, { search }),
        errors(whole, { search }),
        rowValues(whole, search),
        notes(whole, search),
        html("p", { class: "facts links" }, sampleLinks(whole)),
      ),
  );
}

function heading(sample, { q: search, sort = "", pool }) {
  const { id, batch, group, turns, branches, token_count: tokens, stop_reason: stop } = sample;
  const isSortedByOther = sort === "staleness" || sort.startsWith("metrics/");
  const facts = [
    sample.data_source,
    tokens !== null && counted(tokens, "token"),
    turns > 1 && `${turns} turns`,
    branches > 1 && `${branches} branches`,
    stop && stop !== "end" && `stopped by ${stop}`,
  ];
  return html(
    "div",
    { class: "facts" },
    html("a", { class: "id", href: link("sample", { batch, id, q: search }) }, id),
    html(
      "span",
      { class: "faint spacer" },
      html("a", { class: "faint", href: link("groups", { batch, group }), title: "Show its group" }, batchTitle(batch)),
      facts.filter(Boolean).map((fact) => ` · ${fact}`),
    ),
    html(
      "span",
      { class: "facts" },
      Object.entries(sample.rewards).map(([name, value]) => chip(name, number(value))),
      isSortedByOther && chip(sort, number(sample.sorted_by)),
      pool && chip(`shadow ${pool}`, number(sample.shadow), { class: "shadow" }),
      sort === "gap" && chip("gap", number(sample.gap)),
      rewardChip(sample.outcome, sample.reward),
    ),
  );
}

const excerpt = (sample, search) => [
  html("span", { class: "question" }, sample.question),
  html(
    "span",
    { class: "reply" },
    sample.excerpt ? marked(sample.excerpt, search) : html("i", { class: "faint" }, "(no text)"),
  ),
  html("span", { class: "warning" }, sample.error),
];

export const sampleLinks = ({ batch, group, prompt_key: key }) => [
  html("a", { href: link("groups", { batch, group }) }, "Its group"),
  key && html("a", { href: link("prompt", { key }) }, "This prompt over training"),
];
