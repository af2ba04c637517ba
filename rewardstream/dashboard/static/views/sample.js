// One sample in full: its rewards, its conversations, and its tokens.
import { changed } from "../lib/address.js";
import { get } from "../lib/api.js";
import { html } from "../lib/dom.js";
import { batchTitle } from "../lib/format.js";
import { empty } from "../parts/controls.js";
import { conversations } from "../parts/conversation.js";
import { sampleLinks } from "../parts/sample_list.js";
import { errors, notes, rowValues, scoreChips } from "../parts/scores.js";
import { tokenText } from "../parts/tokens.js";

const TABS = [
  [undefined, "Conversation"],
  ["values", "Values by token"],
  ["log_probs", "Log-probabilities"],
];

export async function render(address) {
  const sample = await get("sample", address),
    { id, batch } = sample,
    options = { search: address.q, unfold: true };
  const facts = [
    batchTitle(batch),
    sample.data_source,
    sample.policy_version !== null && `policy version ${sample.policy_version}`,
    sample.dropped && "dropped",
  ];
  const tab = ([show, text]) =>
    html("a", { href: changed({ show }), "aria-current": show === address.show && "page" }, text);
  return html(
    "article",
    { key: `${batch} ${id}`, class: "sample" },
    html(
      "div",
      { class: "facts" },
      html("h2", {}, id),
      html("span", { class: "faint spacer" }, facts.filter(Boolean).join(" · ")),
      html("span", { class: "facts links" }, sampleLinks(sample)),
    ),
    html("div", { class: "facts scores" }, scoreChips(sample)),
    html("div", {}, errors(sample, options)),
    html("nav", { class: "tabs" }, TABS.map(tab)),
    html(
      "div",
      { key: address.show ?? "text" },
      address.show ? await tokens(sample, address.show) : conversations(sample, options),
    ),
    rowValues(sample, address.q),
    notes(sample, address.q),
  );
}

async function tokens(sample, by) {
  try {
    const found = await get("tokens", { batch: sample.batch, id: sample.id });
    return found[by]?.length
      ? tokenText(found, by, sample)
      : empty("No reward has given this sample a value for each token.");
  } catch (error) {
    return empty(error.message);
  }
}
