// What a sample has earned: its rewards, its errors, and the values that its rewards saw.
import { link } from "../lib/address.js";
import { html } from "../lib/dom.js";
import { counted, number } from "../lib/format.js";
import { folded, marked, titled } from "./text.js";

export const chip = (name, value, attributes = {}) =>
  html(
    attributes.href ? "a" : "span",
    { ...attributes, class: `chip ${attributes.class ?? ""}` },
    name,
    name && " ",
    html("b", {}, value),
  );

// `mean` is the group's mean, if the sample is to be compared with it.
export function rewardChip(outcome, reward, mean = null) {
  if (reward === null) return chip("", outcome, { class: outcome === "skipped" ? "total" : "total below" });
  return chip("reward", number(reward), {
    class: `total ${mean === null || reward === mean ? "" : reward > mean ? "above" : "below"}`,
  });
}

export function scoreChips(sample, { mean, run } = {}) {
  const { batch, outcome, score, token_count: tokens, stop_reason: stop } = sample;
  const inBatch = (filter) => ({ href: link("samples", { ...(run && { run }), batch, ...filter }) });
  return [
    rewardChip(outcome, score.reward, mean),
    Object.entries(score.rewards).map(([name, value]) =>
      chip(name, number(value), inBatch({ sort: `reward/${name}` })),
    ),
    Object.values(sample.shadows).map(({ pool, reward, status }) =>
      chip(`shadow ${pool}`, reward === null ? status : number(reward), {
        class: "shadow",
        ...inBatch({ pool, sort: "gap" }),
      }),
    ),
    tokens !== null && html("a", { class: "faint", ...inBatch({ sort: "tokens" }) }, counted(tokens, "token")),
    stop && stop !== "end" && html("a", { class: "faint", ...inBatch({ stop }) }, `stopped by ${stop}`),
  ];
}

export function errors(sample, { search, unfold } = {}) {
  const error = (text, traceback) =>
    text &&
    html(
      "div",
      { class: "error" },
      html("p", { class: "warning" }, marked(text, search)),
      traceback && folded("traceback", traceback, { shortest: unfold ? Infinity : 0 }),
    );
  return [
    error(sample.score.error, sample.traceback),
    Object.values(sample.shadows).map((shadow) =>
      error(shadow.error && `In the shadow pool ${shadow.pool}: ${shadow.error}`, shadow.traceback),
    ),
    error(sample.warning),
  ];
}

export const rowValues = (sample, search) => [
  titled("ground truth", sample.ground_truth, { search, shortest: 300 }),
  titled("other columns", sample.extra, { search }),
];

export const notes = (sample, search) => [
  titled("evidence", sample.evidence, { search }),
  titled("metrics", sample.score.metrics, { search }),
  Object.values(sample.shadows).map(({ pool, metrics }) => titled(`metrics of the shadow pool ${pool}`, metrics)),
];
