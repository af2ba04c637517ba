// A run's verdict, and the stages of its pipeline.
import { link } from "../lib/address.js";
import { html } from "../lib/dom.js";
import { counted, duration, number, sentence } from "../lib/format.js";
import { nameInAddress, runs } from "../lib/runs.js";
import { stepOf } from "./header.js";

const STEPS_FOR_THE_PACE = 10;
const NEEDS_NO_ACTION =
  /^(the run is done|the stages are in balance|scoring keeps up|it is too early|the trainer is loading)/;

export function stages(run, metrics) {
  const { status } = run;
  if (!status) return null;
  const shown = status.phase === "done" ? [] : status.stages.filter((stage) => stage.name !== "producing");
  const most = Math.max(1, ...shown.map((stage) => stage.backlog));
  const isWell = NEEDS_NO_ACTION.test(status.verdict);
  return html(
    "section",
    { key: run.name, "aria-label": `The stages of ${run.name}` },
    !run.stop &&
      html(
        "p",
        { class: `notice verdict ${isWell ? "good" : "slow"}` },
        runs.length > 1 && html("b", {}, `${run.name}: `),
        sentence(status.verdict),
        status.dead > 0 && ` Dead entries: ${number(status.dead)}. \`rewardstream dead list\` shows them.`,
        html("small", {}, outlook(run, metrics)),
      ),
    shown.length > 0 &&
      html(
        "div",
        { class: "pipeline" },
        shown.map((stage) => card(run, stage, most)),
      ),
  );
}

function outlook(run, metrics) {
  const recent = metrics.get("time/step")?.y.slice(-STEPS_FOR_THE_PACE) ?? [];
  const left = ((run.status.steps - stepOf(run)) * recent.reduce((sum, seconds) => sum + seconds, 0)) / recent.length;
  return left > 0 && ["train", "eval"].includes(run.status.phase) && `${duration(left)} left`;
}

function card(run, stage, most) {
  const { bottleneck } = run.status;
  const isSlow = bottleneck?.stage === stage.name && (bottleneck.pool ?? "") === stage.pool;
  const ranks = stage.workers[0]?.ranks;
  const facts = {
    "samples/s": number(stage.rate),
    capacity: number(stage.capacity),
    latency: duration(stage.latency_seconds),
    oldest: duration(stage.oldest_seconds),
    failed: html(
      "a",
      { href: stage.failed > 0 && link("failures", { run: nameInAddress(run) }) },
      number(stage.failed),
    ),
  };
  return html(
    "article",
    { key: stage.title, class: isSlow ? "stage slow" : "stage" },
    html(
      "h2",
      {},
      stage.title + (stage.shadow ? ", shadow" : ""),
      html(
        "small",
        { title: stage.workers.map((worker) => worker.name).join("\n") },
        ranks > 1 ? counted(ranks, "rank") : counted(stage.workers.length, "worker"),
      ),
    ),
    html(
      "p",
      { class: "backlog" },
      html("b", {}, number(stage.backlog)),
      stage.name === "generating" ? " prompts" : " samples",
    ),
    html("progress", { value: stage.backlog, max: most }),
    html(
      "dl",
      {},
      Object.entries(facts).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
    ),
    stage.outdated.length > 0 && html("p", { class: "warning" }, `Old rewards on ${stage.outdated.join(", ")}`),
  );
}
