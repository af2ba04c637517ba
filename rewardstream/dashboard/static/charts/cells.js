// A scatter plot of many samples. Samples that lie close together form one cell, whose dot grows with their number.
import { html } from "../lib/dom.js";
import { Chart, closest } from "./chart.js";
import { COLOURS } from "./plotly.js";

// Each cell has `x`, `y`, `count`, a `text` that describes it, and the `address` of its samples.
export const cells = (title, note, list) =>
  html("cell-chart", { key: title, class: "large", spec: { title, note, cells: list } });

class CellChart extends Chart {
  prepare() {
    // A cell's mean moves as samples arrive, so the cursor stays with the nearest cell.
    const before = this.at;
    this.stops = this.spec.cells.map((cell, key) => ({ ...cell, key }));
    this.at = before && closest(this.stops, ({ x, y }) => Math.hypot(x - before.x, y - before.y));
    return JSON.stringify(this.stops.map(({ x, y, count }) => [x, y, count]));
  }

  figure() {
    const column = (name) => this.stops.map((cell) => cell[name]),
      most = Math.max(...column("count"));
    const marker = {
      color: COLOURS[0],
      opacity: 0.55,
      size: column("count").map((count) => 6 + 18 * Math.sqrt(count / most)),
    };
    return {
      traces: [{ x: column("x"), y: column("y"), mode: "markers", marker }],
      xaxis: { fixedrange: true },
      dragmode: false,
      left: 49,
    };
  }

  nearest(point) {
    return closest(this.stops, (cell) => {
      const { x, y } = this.pixelsOf(cell.x, cell.y);
      return Math.hypot(x - point.x, y - point.y);
    });
  }

  caption() {
    return [html("h2", {}, this.spec.title), html("p", { class: "legend" }, this.at?.text ?? this.spec.note)];
  }

  target() {
    return this.at.address;
  }
}

customElements.define("cell-chart", CellChart);
