// Showing the view that the address names, and keeping it up to date.
//
// A view is a module with `render(address)`, which returns its nodes. A view is rendered again when the run's samples
// change, or at every poll if it has `followsStatus`. If it has `startsWithCharts`, Plotly loads while the data does.
import { loadPlotly } from "./charts/plotly.js";
import { current } from "./lib/address.js";
import { Unreachable } from "./lib/api.js";
import { html, update } from "./lib/dom.js";
import { pollRuns, runs } from "./lib/runs.js";
import { moveOnKey, revealChosen } from "./parts/choices.js";
import { header, notices, title } from "./parts/header.js";
import * as failures from "./views/failures.js";
import * as groups from "./views/groups.js";
import * as overview from "./views/overview.js";
import * as prompt from "./views/prompt.js";
import * as sample from "./views/sample.js";
import * as samples from "./views/samples.js";
import * as settings from "./views/settings.js";
import * as shadow from "./views/shadow.js";

const VIEWS = new Map(Object.entries({ overview, samples, groups, sample, prompt, failures, shadow, settings }));
const POLL_MS = 2000,
  HIDDEN_POLL_MS = 15000;

const main = document.querySelector("main");
const scrolledTo = new Map();
let outage = null,
  rendering = null,
  shown = { hash: null, place: null, choice: null, data: null };

const dataVersion = () => JSON.stringify(runs.map((run) => [run.index, run.stop, run.metrics?.file]));

function showFrame() {
  const address = current();
  if (VIEWS.get(address.view)?.startsWithCharts && !outage) loadPlotly();
  document.title = title(address);
  update(document.querySelector("header"), header(address));
  update(document.getElementById("notices"), notices(address, outage));
}

async function showView() {
  const address = current(),
    hasMoved = location.hash !== shown.hash,
    mine = (rendering = {});
  let data = dataVersion(),
    nodes;
  main.ariaBusy = hasMoved;
  try {
    if (!VIEWS.has(address.view)) throw new Error(`There is no view named ${address.view}.`);
    nodes = await VIEWS.get(address.view).render(address);
  } catch (error) {
    data = null; // The next poll tries again. Until then, what is shown may stay only if it is for this address.
    if (hasMoved || !(error instanceof Unreachable))
      nodes = html("p", { class: "empty", role: "alert" }, error.message);
  }
  if (mine !== rendering) return;
  if (nodes) update(main, html("div", { key: address.view, class: `${address.view}-view` }, nodes));
  const place = [address.view, address.page, address.id].join();
  if (place !== shown.place) scrollTo(0, scrolledTo.get(location.hash) ?? 0);
  const choice = [address.view, address.open, current().group].join();
  if (choice !== shown.choice && (place === shown.place || !scrolledTo.has(location.hash))) revealChosen();
  [shown, rendering, main.ariaBusy] = [{ hash: location.hash, place, choice, data }, null, false];
}

async function poll() {
  try {
    await pollRuns();
    outage = null;
  } catch (error) {
    outage ??= { since: new Date(), message: error.message };
  }
  showFrame();
  const isOutdated = shown.data !== dataVersion() || VIEWS.get(current().view)?.followsStatus;
  if (!outage && !rendering && isOutdated) showView();
  setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
}

history.scrollRestoration = "manual";
addEventListener("scroll", () => location.hash === shown.hash && scrolledTo.set(shown.hash, scrollY));
addEventListener("keydown", moveOnKey);
addEventListener("hashchange", () => {
  showFrame();
  if (runs.length) showView();
});
showFrame();
poll();
