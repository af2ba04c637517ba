// A sample's sampled tokens, each shaded by its value or by its log-probability.
import { html } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { turnChip, turnValuesOf } from "./turns.js";

const SHADES = 5,
  DARKEST_LOG_PROB = 5;

// `by` is "values" or "log_probs".
export function tokenText(tokens, by, sample) {
  const values = tokens[by];
  const largest =
    by === "values" ? values.reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1 : DARKEST_LOG_PROB;
  const scale =
    by === "values" ? `Green is above 0 and red below, up to ±${number(largest)}.` : "Redder is less likely.";
  const readout = `${scale} Point at a token, or move through the tokens with the arrow keys.`;
  const token = (place) => {
    // With the root, one extreme token does not leave all others blank.
    const shade = Math.min(SHADES, Math.round(SHADES * Math.sqrt(Math.abs(values[place]) / largest))),
      text = tokens.texts[place];
    return html(
      "span",
      { class: `token ${values[place] < 0 ? "minus" : "plus"} shade-${shade}`, "data-place": place },
      text.replaceAll("\n", "↵\n"),
    );
  };
  let start = 0;
  const reply = (length, turn, all) => {
    const first = (start += length) - length;
    return html(
      "div",
      { class: "message assistant" },
      html("small", { class: "role" }, "assistant", all.length > 1 && turnChip(turn, turnValuesOf(sample))),
      html(
        "p",
        {},
        Array.from({ length: Math.min(length, values.length - first) }, (_, place) => token(first + place)),
      ),
    );
  };
  const point = (area, place) => {
    const span = area.querySelector(`[data-place="${place}"]`);
    if (!span) return null;
    area.querySelector(".pointed")?.classList.remove("pointed");
    span.classList.add("pointed");
    area.firstChild.textContent = describe(tokens, Number(place));
    return span;
  };
  const onkeydown = ({ key, currentTarget: area }) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[key],
      place = Number(area.querySelector(".pointed")?.dataset.place ?? -1);
    if (move) point(area, Math.max(0, place + move))?.scrollIntoView({ block: "nearest" });
  };
  const onpointerover = ({ target, currentTarget }) => point(currentTarget, target.dataset.place);
  // With a `spec`, the element keeps its children at an update, and so the token that is pointed at.
  return html(
    "div",
    { key: `${by} ${values.length}`, spec: tokens, class: "tokens", tabindex: 0, onkeydown, onpointerover },
    html("p", { class: "readout", "aria-live": "polite" }, readout),
    (sample.reply_lengths ?? [values.length]).map(reply),
  );
}

function describe({ texts, ids, log_probs: logProbs, values }, place) {
  const value = values.length ? `value ${number(values[place])} · ` : "";
  const chance = `log-probability ${number(logProbs[place])} (${number(100 * Math.exp(logProbs[place]))}%)`;
  return `${JSON.stringify(texts[place])} · ${value}${chance} · id ${ids[place]}`;
}
