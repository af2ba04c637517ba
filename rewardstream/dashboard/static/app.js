// Keeping the page up to date, and switching between its parts.
import { byId, get, html } from "./dom.js";
import { showSteps } from "./groups.js";
import { showCurves, showStatus, showVerdict } from "./overview.js";

const PAGES = ["overview", "groups", "failures"];
let id = null, lines = [], lastTrouble = "";

function showPage() {
  const wanted = PAGES.find((page) => location.hash === `#${page}`) ?? PAGES[0];
  for (const page of PAGES) {
    byId(`${page}-page`).hidden = page !== wanted;
    document.querySelector(`nav a[href="#${page}"]`).setAttribute("aria-current", page === wanted);
  }
}

function showFailures(failures) {
  const card = ({ error, count, step, id: sample, traceback }) => html("article", {},
    html("h2", {}, error, html("small", {}, `${count} × · last at step ${step}, ${sample}`)),
    traceback !== null && html("pre", {}, traceback));
  byId("failure-count").textContent = failures.reduce((sum, { count }) => sum + count, 0) || "";
  byId("failures-page").replaceChildren(...(failures.length ? failures.map(card) : [html("p", { class: "empty" }, "No sample has failed.")]));
}

async function refresh() {
  try {
    const state = await get("api/state", { id: id ?? "", since: lines.length }), trouble = await get("api/trouble");
    const isNew = state.id !== id, changed = JSON.stringify(trouble) !== lastTrouble;
    [id, lines, lastTrouble] = [state.id, [...lines.slice(0, state.since), ...state.lines], JSON.stringify(trouble)];
    showStatus(state.status, lines);
    showSteps(state.steps, isNew);
    if (isNew || changed || state.lines.length) showCurves(lines, trouble.shadows);
    if (changed) showFailures(trouble.failures);
  } catch (error) {
    showVerdict(`this page is out of date: ${error.message}`, true);
  }
  setTimeout(refresh, document.hidden ? 15000 : 2000);
}

addEventListener("hashchange", showPage);
showPage();
refresh();
