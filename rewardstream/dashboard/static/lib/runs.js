// What the page knows of each run: its summary, which is polled, and its metrics, which are read as they grow.
import { abandonRequests, get, getText } from "./api.js";

const POLL_PATIENCE_MS = 6000;
const metricsByRun = new Map();

export const runs = [];

export const runOf = (address) => runs.find((run) => run.name === address.run) ?? runs[0];

// With one run, its name stays out of the addresses.
export const nameInAddress = (run) => (runs.length > 1 ? run.name : null);

export async function pollRuns() {
  try {
    runs.splice(0, Infinity, ...(await get("runs", {}, POLL_PATIENCE_MS)));
  } catch (error) {
    abandonRequests();
    throw error;
  }
}

// Returns a map from each metric's key to its steps `x` and its values `y`.
export async function metricsOf(run) {
  const { file, size } = run.metrics ?? { size: 0 };
  let known = metricsByRun.get(run.name);
  if (!known || known.file !== file) metricsByRun.set(run.name, (known = { file, offset: 0, series: new Map() }));
  while (known.offset < size) {
    const offset = known.offset,
      text = await getText("metrics", { run: run.name, offset });
    if (!text) break;
    if (offset !== known.offset) continue; // Another view has read these lines meanwhile.
    for (const line of text.split("\n")) if (line.trim()) addLine(known.series, JSON.parse(line.trim()));
    known.offset += new Blob([text]).size;
  }
  return known.series;
}

function addLine(series, line) {
  for (const [key, value] of Object.entries(line)) {
    if (key === "step" || typeof value !== "number") continue;
    if (!series.has(key)) series.set(key, { x: [], y: [] });
    series.get(key).x.push(line.step);
    series.get(key).y.push(value);
  }
}
