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

function item(sample, { q: search, sort = "", pool }, whole) {
  const { id, batch, group, token_count: tokens, stop_reason: stop } = sample;
  const isSortedByOther = sort === "staleness" || sort.startsWith("metrics/");
  return html(
    "li",
    { key: keyOf(sample), class: whole && "opened" },
    html(
      "div",
      { class: "facts" },
      html("a", { class: "id", href: link("sample", { batch, id, q: search }) }, id),
      html("a", { class: "faint", href: link("groups", { batch, group }), title: "Show its group" }, batchTitle(batch)),
      html(
        "span",
        { class: "faint spacer" },
        [
          sample.data_source,
          tokens !== null && counted(tokens, "token"),
          stop && stop !== "end" && `stopped by ${stop}`,
        ]
          .filter(Boolean)
          .join(" · "),
      ),
      Object.entries(sample.rewards).map(([name, value]) => chip(name, number(value))),
      isSortedByOther && chip(sort, number(sample.sorted_by)),
      pool && chip(`shadow ${pool}`, number(sample.shadow), { class: "shadow" }),
      sort === "gap" && chip("gap", number(sample.gap)),
      rewardChip(sample.outcome, sample.reward),
    ),
    html(
      "a",
      {
        class: "excerpt",
        href: changed({ open: whole ? null : keyOf(sample) }),
        "aria-expanded": String(Boolean(whole)),
      },
      whole
        ? html("small", {}, "Fold")
        : [
            html("span", { class: "question" }, sample.question),
            html(
              "span",
              { class: "reply" },
              sample.excerpt ? marked(sample.excerpt, search) : html("i", { class: "faint" }, "(no text)"),
            ),
            html("span", { class: "warning" }, sample.error),
          ],
    ),
    whole &&
      html(
        "div",
        { key: "whole" },
        conversations(whole, { search }),
        errors(whole, { search }),
        rowValues(whole, search),
        notes(whole, search),
      ),
  );
}
