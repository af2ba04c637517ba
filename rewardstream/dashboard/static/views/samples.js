// Searching, filtering and sorting all samples of a run.
import { curves } from "../charts/curves.js";
import { changed, queryOf } from "../lib/address.js";
import { get } from "../lib/api.js";
import { html } from "../lib/dom.js";
import { counted, number } from "../lib/format.js";
import { runOf } from "../lib/runs.js";
import { empty, keysHint, pager, zoomable } from "../parts/controls.js";
import { filters } from "../parts/filters.js";
import { sampleList } from "../parts/sample_list.js";

const KINDS = { train: "training", eval: "evaluation" };

// The last answer. It stays while a run goes on, so that the list does not move under the reader.
let held = null;

export async function render(address) {
  const run = runOf(address),
    filter = { ...address, view: null, open: null };
  const question = [queryOf(filter), run.metrics?.file, run.index?.progress].join();
  if (held?.question !== question || (!held.found.count && held.version !== run.index?.version)) {
    const [found, choices] = await Promise.all([get("samples", filter), get("choices")]);
    held = { question, version: run.index?.version, found, choices };
  }
  const { found, choices, version } = held,
    page = Number(address.page ?? 1);
  const refresh = () => {
    held = null;
    dispatchEvent(new Event("hashchange"));
  };
  return [
    filters(address, choices, run.index?.pools ?? []),
    charts(address, found, choices.batches),
    html(
      "div",
      { key: "total", class: "bar" },
      html(
        "h2",
        { id: "total" },
        counted(found.count, "sample"),
        found.mean !== null && html("small", {}, `mean reward ${number(found.mean)}`),
      ),
      version !== run.index?.version && html("button", { onclick: refresh }, "Show the new samples"),
      found.count > 0 && keysHint("sample"),
      pager(page, found.page_size, found.count, { open: null }),
    ),
    found.count
      ? await sampleList(found.samples, filter, address.open)
      : empty(choices.batches.length ? "No sample matches." : "The run has stored no samples."),
    html("div", { key: "end", class: "bar" }, pager(page, found.page_size, found.count, { open: null })),
  ];
}

// Shows when in the run the matching samples occur, and how they were rewarded.
function charts(address, found, batches) {
  const total = batches.reduce((sum, { size }) => sum + size, 0);
  if (address.batch || !found.count || found.count === total) return null;
  const series = (valueOf) =>
    Object.entries(KINDS).flatMap(([kind, name]) => {
      const own = batches.filter((batch) => batch.kind === kind && batch.size);
      const link = (step) =>
        changed({ batch: `${kind}-${step}`, first: null, last: null, kind: null, page: null, open: null });
      const y = own.map((batch) => valueOf(found.by_batch[batch.name] ?? [0, null], batch));
      return own.some((batch) => found.by_batch[batch.name]) ? [{ name, link, x: own.map(({ step }) => step), y }] : [];
    });
  const options = zoomable(address, { page: null, open: null });
  return html(
    "section",
    { key: "charts", class: "charts large" },
    curves(
      "Share of the samples that match",
      series(([count], { size }) => count / size),
      options,
    ),
    curves(
      "Mean reward of the matches",
      series(([, mean]) => mean),
      options,
    ),
  );
}
