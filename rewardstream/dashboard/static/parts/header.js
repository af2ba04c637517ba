// What stands above every view: the run, the navigation, and whatever the reader must know about the run or the server.
import { go, link } from "../lib/address.js";
import { html } from "../lib/dom.js";
import { number, sentence } from "../lib/format.js";
import { nameInAddress, runOf, runs } from "../lib/runs.js";
import { menu } from "./controls.js";

const TABS = {
  overview: "Overview",
  samples: "Samples",
  groups: "Groups",
  failures: "Failures",
  shadow: "Shadow",
  settings: "Settings",
};
const SHOW_ALL_RUNS = ["overview", "settings", "prompt"];

export const stepOf = (run) => run.status?.step ?? run.metrics?.step ?? null;

export function title(address) {
  const run = runOf(address);
  return [run && stepOf(run), run?.name, TABS[address.view] ?? address.id, "rewardstream"]
    .filter((part) => part || part === 0)
    .join(" · ");
}

export function header(address) {
  const run = runOf(address),
    brand = html("span", { class: "brand" }, "rewardstream ");
  if (!run) return html("h1", {}, brand);
  const isComparing = runs.length > 1 && SHOW_ALL_RUNS.includes(address.view),
    step = stepOf(run),
    steps = run.status?.steps;
  // A search stays when the run changes, so that it can be compared. One sample or group does not.
  const kept = { ...address, page: null, open: null, group: null };
  const onchange = ({ target }) =>
    go(link(address.view === "sample" ? "samples" : address.view, { ...kept, run: target.value }));
  const name =
    runs.length === 1
      ? run.name
      : isComparing
        ? `${runs.length} runs`
        : menu(
            { "aria-label": "Run", onchange },
            runs.map((each) => each.name),
            run.name,
          );
  const failed = run.index ? run.index.failed + run.index.shadow_failed : 0;
  const tab = ([view, text]) =>
    html(
      "a",
      { key: view, href: link(view, { run: nameInAddress(run) }), "aria-current": view === address.view && "page" },
      text,
      view === "failures" && failed > 0 && html("b", { id: "failure-count" }, number(failed)),
    );
  return [
    html("h1", {}, brand, name),
    !isComparing && step !== null && html("span", { id: "place" }, `step ${step}${steps ? ` of ${steps}` : ""}`),
    !isComparing && steps > 0 && html("progress", { value: step ?? 0, max: steps }),
    html(
      "nav",
      {},
      Object.entries(TABS)
        .filter(([view]) => view !== "shadow" || run.index?.pools.length)
        .map(tab),
    ),
  ];
}

export function notices(address, outage) {
  const notice = (key, kind, ...text) => html("p", { key, class: `notice ${kind}` }, text);
  if (outage) {
    const since = outage.since.toLocaleTimeString();
    return notice(
      "outage",
      "bad",
      `${outage.message} This page has been out of date since ${since}, and keeps trying.`,
    );
  }
  return (SHOW_ALL_RUNS.includes(address.view) ? runs : [runOf(address)]).filter(Boolean).map((run) => {
    const own = (key, kind, ...text) =>
      notice(`${run.name} ${key}`, kind, runs.length > 1 && html("b", {}, `${run.name}: `), text);
    const { status, stop, index } = run,
      isAtRest = status && !status.stages.length && status.phase !== "done";
    return [
      stop &&
        own(
          "stop",
          "bad",
          `An error has stopped the run: ${stop.split("\n")[0].slice(0, 300)} `,
          address.view !== "failures" &&
            html("a", { href: link("failures", { run: nameInAddress(run) }) }, "See the cause"),
        ),
      !stop &&
        address.view !== "overview" &&
        (isAtRest || status?.verdict.match(/^(no .* is at work|work is paused)/)) &&
        own("rest", "slow", sentence(status.verdict)),
      run.problems.map((problem) => own(problem, "bad", sentence(problem))),
      index?.progress < 1 &&
        own(
          "index",
          "slow",
          `The samples are being indexed, newest first: ${Math.floor(100 * index.progress)}% so far.`,
        ),
    ];
  });
}
