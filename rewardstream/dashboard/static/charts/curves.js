// A chart of curves over the steps. Every point is drawn, so no spike is lost.
import { html } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { Chart, closest } from "./chart.js";
import { COLOURS } from "./plotly.js";

const DASHES = ["solid", "dash", "dot", "dashdot"];
const MOST_MARKED_POINTS = 30;

// Each of `series` has a `name`, and either the steps `x` and the values `y`, or one `level` for all steps. It may have
// `link(step)`, the address of its samples, and `style`, a number that chooses its colour. The options are `first` and
// `last`, the steps to show; `smooth`, the number of points in a running mean; and `zoom(from, to)`, called on a drag.
export const curves = (title, series, options = {}) =>
  html("curve-chart", { key: title, class: options.large && "large", spec: { title, series, ...options } });

class CurveChart extends Chart {
  #hidden = new Set();
  #series = [];
  #digits = 3;

  prepare() {
    const { series, first, last, smooth } = this.spec;
    const isShown = (step) => step >= Number(first ?? -Infinity) && step <= Number(last ?? Infinity);
    this.#series = series.map(({ x = [], y = [], ...rest }, index) => ({
      style: index,
      ...rest,
      values: new Map(
        x.map((step, place) => [step, y[place]]).filter(([step, value]) => isShown(step) && value !== null),
      ),
    }));
    const steps = new Set(this.#series.flatMap(({ values }) => [...values.keys()]));
    this.stops = [...steps].sort((a, b) => a - b).map((step) => ({ key: step, x: step }));
    const shown = this.#visible().flatMap(({ values }) => [...values.values()]);
    this.#digits = digitsToTellApart(shown);
    return JSON.stringify([
      series.map(({ name, level }) => [name, level]),
      [...this.#hidden],
      first,
      last,
      smooth,
      steps.size,
      shown,
    ]);
  }

  figure() {
    const [from, to] = [this.stops[0]?.x ?? 0, this.stops.at(-1)?.x ?? 0],
      margin = Math.max(0.2, (to - from) / 100);
    const range = [from - margin, to + margin];
    const traces = this.#visible().flatMap(({ values, level, style }) => {
      const line = {
        color: COLOURS[style % COLOURS.length],
        dash: DASHES[Math.floor(style / COLOURS.length) % DASHES.length],
        width: 1.8,
      };
      if (level !== undefined) return [{ x: range, y: [level, level], mode: "lines", line: { ...line, dash: "dot" } }];
      const [x, y] = [[...values.keys()], [...values.values()]],
        size = Number(this.spec.smooth);
      const raw = { x, y, line, mode: x.length > MOST_MARKED_POINTS ? "lines" : "lines+markers", marker: { size: 5 } };
      return size > 1 && x.length > size
        ? [
            { ...raw, opacity: 0.22 },
            { x, y: runningMean(y, size), line, mode: "lines" },
          ]
        : [raw];
    });
    const xaxis = { range, showgrid: false, tickformat: ",d", ...(to - from < 8 && { dtick: 1 }) };
    const dragmode = this.spec.zoom && matchMedia("(hover: hover)").matches ? "zoom" : false;
    return { traces, xaxis, dragmode, left: 28 + 7 * this.#digits };
  }

  nearest(point) {
    return closest(this.stops, (stop) => Math.abs(this.pixelsOf(stop.x, 0).x - point.x));
  }

  caption() {
    const entry = (series) => {
      const step = this.at?.x ?? [...series.values.keys()].at(-1),
        value = series.level ?? series.values.get(step);
      const toggle = () => {
        if (!this.#hidden.delete(series.name)) this.#hidden.add(series.name);
        this.refresh();
      };
      const colour = `colour-${series.style % COLOURS.length}${series.level !== undefined || series.style >= COLOURS.length ? " dashed" : ""}`;
      return html(
        "li",
        {},
        html(
          "button",
          { class: colour, onclick: toggle, "aria-pressed": String(!this.#hidden.has(series.name)) },
          series.name,
        ),
        " ",
        html("a", { href: value !== undefined && series.link?.(step) }, number(value, this.#digits)),
      );
    };
    return [
      html("h2", {}, this.spec.title, html("small", {}, this.at && `step ${this.at.x}`)),
      html("ul", { class: "legend" }, this.#series.map(entry)),
    ];
  }

  target(point) {
    const valueOf = (series) => series.level ?? series.values.get(this.at.x);
    const here = this.#visible().filter((series) => valueOf(series) !== undefined);
    const series = point ? closest(here, (each) => Math.abs(this.pixelsOf(0, valueOf(each)).y - point.y)) : here[0];
    return series?.link?.(this.at.x);
  }

  #visible() {
    return this.#series.filter(({ name }) => !this.#hidden.has(name));
  }
}

function digitsToTellApart(values) {
  const [low, high] = [
    values.reduce((a, b) => Math.min(a, b), Infinity),
    values.reduce((a, b) => Math.max(a, b), -Infinity),
  ];
  return high > low ? Math.max(3, Math.min(12, 2 + Math.ceil(Math.log10(Math.max(-low, high) / (high - low))))) : 3;
}

function runningMean(values, size) {
  let sum = 0;
  return values.map((value, place) => (sum += value - (values[place - size] ?? 0)) / Math.min(size, place + 1));
}

customElements.define("curve-chart", CurveChart);
