// Loading Plotly. It is large, so a view without charts does not load it.
//
// Plotly reads some HTML tags in names and titles. So it is given only numbers, and the page writes all text itself.
import { html } from "../lib/dom.js";

let loading = null;

// Resolves to null if the server does not answer. The next call then tries again.
export function loadPlotly() {
  loading ??= new Promise((resolve) => {
    const onerror = () => {
      loading = null;
      resolve(null);
    };
    document.head.append(html("script", { src: "plotly.js", onload: () => resolve(window.Plotly), onerror }));
  });
  return loading;
}

export const COLOURS = [
  "#3b6fe8",
  "#14a06a",
  "#e0821a",
  "#9d57e0",
  "#dc4657",
  "#17a2ba",
  "#a8951c",
  "#d95fb0",
  "#7d8799",
  "#8c6248",
];

export const OPTIONS = { displayModeBar: false, doubleClick: false, showTips: false };

export function layoutOf({ width, height, left, xaxis, yaxis, dragmode }) {
  const axis = {
    gridcolor: "rgba(128, 138, 155, 0.2)",
    zeroline: false,
    exponentformat: "e",
    minexponent: 5,
    showexponent: "all",
    ticklabelstandoff: 4,
  };
  return {
    width,
    height,
    dragmode,
    margin: { l: left, r: 14, t: 8, b: 22 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#7d8799" },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    showlegend: false,
    hovermode: false,
    xaxis: { ...axis, tickangle: 0, ...xaxis },
    yaxis: { ...axis, fixedrange: true, nticks: 6, ...yaxis },
  };
}
