// The stages and the curves of a run, or of several runs together.
import { HEADLINE, MEANS, samplesBehind, USUAL } from "../charts/catalogue.js";
import { curves } from "../charts/curves.js";
import { changed, link } from "../lib/address.js";
import { get } from "../lib/api.js";
import { html } from "../lib/dom.js";
import { batchTitle } from "../lib/format.js";
import { metricsOf, nameInAddress, runs } from "../lib/runs.js";
import { chartControls, empty, zoomable } from "../parts/controls.js";
import { differences, evaluationTable } from "../parts/comparison.js";
import { stages } from "../parts/stages.js";

export const followsStatus = true,
  startsWithCharts = true;

export async function render(address) {
  const shown = await Promise.all(
    runs.map(async (run) => {
      const [metrics, settings] = await Promise.all([metricsOf(run), get("settings", { run: run.name })]);
      return { run, metrics, ...settings };
    }),
  );
  const keys = [...new Set(shown.flatMap(({ metrics }) => [...metrics.keys()]))],
    options = zoomable(address);
  const others = keys.filter((key) => !isAmong([...HEADLINE, ...USUAL], key));
  // With several runs each key has a chart, so only the means get large ones.
  const [large, small] = runs.length > 1 ? [MEANS, [...HEADLINE, ...USUAL]] : [HEADLINE, USUAL];
  const notLarge = keys.filter((key) => !isAmong(large, key));
  const charts = (kinds, among, more) =>
    kinds.flatMap(([title, pattern]) => {
      const own = among.filter((key) => pattern.test(key));
      if (runs.length > 1) return own.map((key) => chartOfRuns(key, shown, { ...options, ...more }));
      const series = own.map((key) => seriesOf(shown[0], key, key.match(pattern).slice(1).find(Boolean) ?? key));
      return own.length
        ? [curves(title, [...series, ...own.flatMap((key) => baselinesOf(shown, key))], { ...options, ...more })]
        : [];
    });
  return [
    shown.map(({ run, metrics }) => stages(run, metrics)),
    runs.length > 1 && differences(shown),
    keys.length ? chartControls(address) : empty("The curves start with the first step or evaluation."),
    html("section", { key: "headline", id: "headline", class: "charts large" }, charts(large, keys, { large: true })),
    evaluationTable(shown),
    html("section", { key: "usual", class: "charts" }, charts(small, notLarge)),
    others.length > 0 &&
      html(
        "p",
        { key: "more", class: "bar" },
        html(
          "a",
          { href: changed({ all: address.all ? null : true }) },
          `${address.all ? "Hide" : "Show"} the ${others.length} other metrics`,
        ),
      ),
    address.all &&
      html(
        "section",
        { key: "others", class: "charts" },
        others.map((key) => chartOfRuns(key, shown, options)),
      ),
  ];
}

const isAmong = (kinds, key) => kinds.some(([, pattern]) => pattern.test(key));

const seriesOf = ({ run, metrics }, key, name) => ({
  name,
  ...metrics.get(key),
  link: (step) => link("samples", { run: nameInAddress(run), ...samplesBehind(key, step) }),
});

// A run has the same colour in every chart.
function chartOfRuns(key, shown, options) {
  const series = shown.flatMap((each, style) =>
    each.metrics.has(key) ? [{ ...seriesOf(each, key, each.run.name), style }] : [],
  );
  return curves(
    key,
    [...series, ...baselinesOf(shown, key).map((each, place) => ({ ...each, style: shown.length + place }))],
    options,
  );
}

function baselinesOf(shown, key) {
  const levels = shown.flatMap(({ run, evaluations }) =>
    evaluations
      .filter(
        ({ batch, metrics }) =>
          key === "eval/mean" && batch.startsWith("baselines/") && typeof metrics[key] === "number",
      )
      .map(({ batch, metrics }) => ({
        name: batchTitle(batch),
        level: metrics[key],
        link: () => link("samples", { run: nameInAddress(run), batch, sort: "reward" }),
      })),
  );
  return [...new Map(levels.map((each) => [`${each.name} ${each.level}`, each])).values()];
}
