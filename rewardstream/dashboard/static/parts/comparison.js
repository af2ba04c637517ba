// Tables that set runs, checkpoints and baselines side by side.
import { samplesBehind } from "../charts/catalogue.js";
import { COLOURS } from "../charts/plotly.js";
import { link } from "../lib/address.js";
import { html } from "../lib/dom.js";
import { asText, batchTitle, number } from "../lib/format.js";
import { nameInAddress, runs } from "../lib/runs.js";

const NAME_THE_RUN = ["run", "output"];

export const settingText = (value) => (value === undefined ? "–" : asText(value));

export const table = (key, heading, columns, rows) =>
  html(
    "article",
    { key, class: "scrolls" },
    html("h2", {}, heading),
    html(
      "table",
      {},
      html(
        "thead",
        {},
        html(
          "tr",
          {},
          columns.map((column) => html("th", {}, column)),
        ),
      ),
      html(
        "tbody",
        {},
        rows.map(([name, ...cells]) =>
          html(
            "tr",
            {},
            html("th", {}, name),
            cells.map((cell) => html("td", {}, cell)),
          ),
        ),
      ),
    ),
  );

export const settingKeys = (shown) => [...new Set(shown.flatMap(({ settings }) => Object.keys(settings)))];

export const settingsTable = (heading, shown, keys) =>
  table(
    heading,
    heading,
    [
      "",
      ...shown.map(({ run }, place) => html("span", { class: `swatch colour-${place % COLOURS.length}` }, run.name)),
    ],
    keys.map((key) => [key, ...shown.map(({ settings }) => settingText(settings[key]))]),
  );

// A run of release 0.1 has recorded only some settings. The others are unknown, which is no difference.
export function differences(shown) {
  const values = (key) =>
    shown.filter((each) => each.is_whole || key in each.settings).map(({ settings }) => settingText(settings[key]));
  const keys = settingKeys(shown).filter((key) => !NAME_THE_RUN.includes(key) && new Set(values(key)).size > 1);
  return keys.length
    ? settingsTable("Settings that differ", shown, keys)
    : html("p", { class: "bar faint" }, "No recorded setting differs between the runs.");
}

// Sets the results of the command `eval` beside each run's own last evaluation.
export function evaluationTable(shown) {
  if (!shown.some(({ evaluations }) => evaluations.length)) return null;
  const rows = shown.flatMap(({ run, metrics, evaluations }) => {
    const step = metrics.get("eval/mean")?.x.at(-1);
    const last = [...metrics].filter(([, { x }]) => x.at(-1) === step).map(([key, { y }]) => [key, y.at(-1)]);
    return [
      ...evaluations,
      ...(step === undefined ? [] : [{ batch: `eval-${step}`, metrics: Object.fromEntries(last) }]),
    ].map((each) => ({ run, ...each }));
  });
  const keys = [...new Set(rows.flatMap(({ metrics }) => Object.keys(metrics)))].filter((key) =>
    /^eval\/([^/]*|source\/.*\/mean|response\/tokens)$/.test(key),
  );
  const cells = ({ run, batch, metrics }) =>
    keys.map((key) =>
      html(
        "a",
        { href: link("samples", { run: nameInAddress(run), ...samplesBehind(key), batch }) },
        number(metrics[key]),
      ),
    );
  return table(
    "evaluations",
    "Evaluations",
    ["", ...keys.map((key) => key.slice("eval/".length))],
    rows.map((row) => [`${runs.length > 1 ? `${row.run.name}: ` : ""}${batchTitle(row.batch)}`, ...cells(row)]),
  );
}
