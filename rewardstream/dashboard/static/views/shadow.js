// Where a shadow reward and the real reward part ways.
import { cells } from "../charts/cells.js";
import { curves } from "../charts/curves.js";
import { changed, go, link } from "../lib/address.js";
import { get } from "../lib/api.js";
import { html } from "../lib/dom.js";
import { counted, number } from "../lib/format.js";
import { runOf } from "../lib/runs.js";
import { empty, keysHint, menu, zoomable } from "../parts/controls.js";
import { sampleList } from "../parts/sample_list.js";

export const startsWithCharts = true;

const SIDES = [
  ["", "The real reward is high, and the shadow reward low"],
  ["asc", "The shadow reward is high, and the real reward low"],
];

// The list stays while one of its samples is open.
let parted = null;

export async function render(address) {
  const pools = runOf(address).index?.pools ?? [],
    pool = address.pool ?? pools[0],
    { first, last, order } = address;
  if (!pool) return empty("The run has no scores from a shadow pool.");
  const filter = { pool, sort: "gap", order, first, last },
    question = link("samples", filter);
  const isHeld = address.open && parted?.question === question;
  const [found, listed] = await Promise.all([get("shadow", { pool }), isHeld ? parted.listed : get("parted", filter)]);
  parted = { question, listed };
  const choose =
    (name) =>
    ({ target }) =>
      go(changed({ [name]: target.value, open: null }));
  return [
    html(
      "div",
      { key: "pool", class: "bar" },
      menu({ "aria-label": "Shadow pool", onchange: choose("pool") }, pools, pool),
      html("a", { href: link("samples", { pool }) }, `${counted(found.count, "sample")} with both rewards`),
      html("span", { class: "faint" }, `Correlation ${number(found.correlation)}`),
      (first || last) && html("a", { href: changed({ first: null, last: null }) }, "All steps"),
    ),
    found.count > 0
      ? charts(found, pool, address)
      : html(
          "p",
          { class: "empty" },
          "No sample has both rewards. ",
          html("a", { href: link("failures") }, "See the failures"),
        ),
    html(
      "div",
      { key: "side", class: "bar" },
      html("h2", {}, "Where they part"),
      menu({ "aria-label": "Side", onchange: choose("order") }, SIDES, order),
      html("a", { href: question }, "Filter these samples"),
      keysHint("sample"),
    ),
    await sampleList(listed, filter, address.open),
  ];
}

function charts({ steps, cells: grid }, pool, address) {
  const options = { ...zoomable(address, { open: null }), large: true },
    x = steps.map(({ step }) => step);
  const series = (name) => ({
    name,
    x,
    y: steps.map((each) => each[name]),
    link: (step) => link("samples", { pool, batch: `train-${step}`, sort: "gap" }),
  });
  const cell = ({ real, shadow, count, id, ...bounds }) => ({
    x: real,
    y: shadow,
    count,
    text: `${id ?? counted(count, "sample")}: real ${number(real)}, shadow ${number(shadow)}`,
    address: id ? link("sample", { id }) : link("samples", { pool, ...bounds }),
  });
  return html(
    "section",
    { key: "charts", class: "charts thirds" },
    curves("Mean rewards, standardised", [series("real"), series("shadow")], options),
    curves("Correlation within a step", [series("correlation")], options),
    cells("All samples", "The real reward across, and the shadow reward up", grid.map(cell)),
  );
}
