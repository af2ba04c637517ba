// A sample's rewards by turn. The turns are in the order of time, across branches.
import { html } from "../lib/dom.js";
import { number } from "../lib/format.js";

// The weighted values of the rewards, or else what the environment gave. Null if the sample has neither.
export const turnValuesOf = (sample) => sample.per_turn ?? sample.turn_rewards;

export const turnChip = (turn, values) =>
  html("span", { class: "chip turn" }, `turn ${turn + 1}`, values && [" ", html("b", {}, number(values[turn]))]);

export function turnTable({ per_turn: weighted, turn_rewards: given, reply_lengths: lengths }) {
  const rows = [
    ["reward", weighted],
    ["from the environment", given],
    ["tokens", lengths],
  ].filter(([, values]) => values);
  return (
    (weighted || given) &&
    html(
      "div",
      { class: "scrolls" },
      html(
        "table",
        { class: "turns" },
        html(
          "tr",
          {},
          html("th", {}, "turn"),
          rows[0][1].map((_, turn) => html("th", {}, turn + 1)),
        ),
        rows.map(([name, values]) =>
          html(
            "tr",
            {},
            html("th", {}, name),
            values.map((value) => html("td", {}, number(value))),
          ),
        ),
      ),
    )
  );
}
