// What has stopped the run, and all its failures by cause.
import { link } from "../lib/address.js";
import { get } from "../lib/api.js";
import { html } from "../lib/dom.js";
import { batchTitle, counted, number } from "../lib/format.js";
import { runOf } from "../lib/runs.js";
import { empty } from "../parts/controls.js";
import { chip } from "../parts/scores.js";

export async function render(address) {
  const { stop, index } = runOf(address),
    { causes, fatal_causes: fatal, stopped_batch: batch } = await get("failures");
  const isFatal = ({ cause, pool, outcome }) => !pool && outcome === "failed" && fatal.includes(cause);
  const totals = [
    index?.failed > 0 && `${counted(index.failed, "sample")} failed`,
    index?.shadow_failed > 0 && `${counted(index.shadow_failed, "shadow score")} failed`,
  ];
  return [
    stop &&
      html(
        "article",
        { key: "stop", id: "stop" },
        html(
          "h2",
          {},
          "Why the run has stopped",
          fatal.length > 0 &&
            html("a", { href: link("samples", { batch, outcome: "failed" }) }, `The failures of ${batchTitle(batch)}`),
        ),
        html("pre", {}, stop),
      ),
    totals.some(Boolean) &&
      html("h2", { key: "total", id: "total", class: "bar" }, totals.filter(Boolean).join(", and ")),
    causes.toSorted((a, b) => isFatal(b) - isFatal(a)).map((cause) => card(cause, isFatal(cause))),
    !stop &&
      !causes.length &&
      empty(index?.progress < 1 ? "No failure has been found so far." : "No sample has failed."),
  ];
}

function card({ cause, outcome, pool, count, first, last, wordings, example }, isFatal) {
  const filter = pool ? { pool, shadow_cause: cause } : { cause, outcome };
  return html(
    "article",
    { key: [pool, outcome, cause].join(), class: "failure" },
    html("h2", {}, wordings > 1 ? cause : (example.error?.split("\n")[0] ?? cause)),
    html(
      "div",
      { class: "facts" },
      html("a", { class: "count", href: pool !== "" && link("samples", filter) }, counted(count, "sample")),
      html(
        "span",
        { class: "faint" },
        first === last ? `at step ${first}` : `from step ${first} to ${last}`,
        wordings > 1 && `, with ${number(wordings)} different messages`,
      ),
      isFatal && chip("", "stopped the run", { class: "below" }),
      pool && chip("shadow pool", pool, { class: "shadow" }),
      outcome === "crashed" && chip("rewarded with", "on_error"),
      example.id &&
        html("a", { href: link("sample", { batch: example.batch, id: example.id }) }, `The first: ${example.id}`),
    ),
    (wordings > 1 || example.error?.includes("\n")) && html("p", { class: "warning" }, example.error),
    example.traceback && html("pre", {}, example.traceback),
  );
}
