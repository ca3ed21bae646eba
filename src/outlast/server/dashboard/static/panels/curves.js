// The panel with a chart for each metric, of one run or of several. All the charts zoom together.

import { addressParams, integerParam, updateAddress } from "../address.js";
import { getData } from "../api.js";
import { Chart } from "../chart.js";
import { emptyNote, h, render } from "../dom.js";
import { formatCount, formatNumber } from "../format.js";

export const COLORS = ["#4a7bf7", "#f08a24", "#1fae86", "#d6549c", "#9a6cf0", "#c9a400", "#25b0d3", "#e5534b"];
const SPEEDS = ["tokens/s", "steps/s"];
const FIRST_CHARTS = ["reward", "loss", "lr", ...SPEEDS, "grad_norm"];
const COUNTERS = ["tokens", "examples", "epoch", "skipped"];
const LAYER_PREFIX = "grad_norm/";
const LAYERS_CHART = "grad_norm by layer";
const NEVER_SMOOTHED = ["lr", LAYERS_CHART, ...COUNTERS];

export function curvesPanel(poll) {
  const chartByMetric = new Map();
  const curvesByRun = new Map();
  let runs = [];
  let zoom = null; // the first and last step that are shown, or null for all

  const oninput = () => {
    updateAddress({ smoothing: smoothingSlider.value });
    draw();
  };
  const value = addressParams().get("smoothing") ?? 0.015;
  const smoothingSlider = h("input", { type: "range", min: 0, max: 0.05, step: 0.005, value, oninput });
  const resetButton = h("button", { hidden: true, onclick: () => onZoom(null) });
  const hint = h("span.quiet", "Drag on a chart to zoom");
  const tools = h("div.tools", { hidden: true }, hint, resetButton, h("label.quiet", "Smoothing", smoothingSlider));
  const grid = h("div.charts");
  const note = h("div");
  const darkMode = matchMedia("(prefers-color-scheme: dark)");
  darkMode.onchange = draw;

  const from = integerParam("from");
  const to = integerParam("to");
  setZoom(to > from ? [from ?? 0, to] : null);

  function setZoom(range) {
    zoom = range;
    resetButton.hidden = !range;
    hint.hidden = Boolean(range);
    resetButton.textContent = range ? `Steps ${formatNumber(range[0])} to ${formatNumber(range[1])} ✕` : "";
  }

  /** Zoom every chart at once with the points that are here, and then fetch the range in more detail. */
  function onZoom(range) {
    setZoom(range);
    updateAddress({ from: range ? range[0] : null, to: range ? range[1] : null });
    draw();
    poll();
  }

  /** Fetch the curves of the runs that have changed, and draw them. Each run has an `id`, a `label` and a `status`. */
  async function refresh(shownRuns) {
    const range = zoom ? { start: zoom[0], end: zoom[1] } : {};
    let hasChanged = shownRuns.length !== runs.length;
    const withCurves = async (run) => {
      const version = JSON.stringify([run.status.run_id, run.status.updated, range]);
      if (curvesByRun.get(run.id)?.version !== version) {
        const curves = await getData("curves", { run: run.id, ...range });
        curvesByRun.set(run.id, { version, ...curves });
        hasChanged = true;
      }
      return { ...run, ...curvesByRun.get(run.id) };
    };
    runs = await Promise.all(shownRuns.map(withCurves));
    if (hasChanged) draw();
  }

  /** Return a metric's chart, after making it if it is new and moving it to its position in the grid. */
  function chartAt(metric, position) {
    if (!chartByMetric.has(metric)) chartByMetric.set(metric, new Chart(metric, onZoom));
    const chart = chartByMetric.get(metric);
    if (grid.children[position] !== chart.element) grid.insertBefore(chart.element, grid.children[position] ?? null);
    return chart;
  }

  function draw() {
    const linesByMetric = groupLinesByMetric(runs);
    const isOneRun = runs.length === 1;
    const range = zoom ?? fullRange([...linesByMetric.values()].flat());
    const restarts = isOneRun ? runs[0].status.attempts.slice(1).map((attempt) => attempt.resumes) : [];
    for (const [metric, chart] of chartByMetric) {
      if (linesByMetric.has(metric)) continue;
      chartByMetric.delete(metric);
      chart.close();
    }
    [...linesByMetric].forEach(([metric, lines], position) => {
      const isSpeed = SPEEDS.includes(metric);
      const showsLatest = isOneRun && !zoom && !isSpeed && metric !== LAYERS_CHART;
      chartAt(metric, position).show({
        lines,
        range,
        restarts,
        latest: showsLatest ? lastValue(lines[0]) : "",
        hasLegend: isOneRun && metric === "loss" && lines.length > 1,
        harmonic: isSpeed,
        smoothing: NEVER_SMOOTHED.includes(metric) ? 0 : smoothingSlider.valueAsNumber,
      });
    });
    tools.hidden = !linesByMetric.size;
    const leftOut = Math.max(0, ...runs.map((run) => run.left_out));
    render(note, [linesByMetric.size, leftOut], () => [
      !linesByMetric.size && emptyNote("No metrics yet."),
      leftOut > 0 && emptyNote(`${formatCount(leftOut, "more metric")} not drawn. The CSV has them all.`),
    ]);
  }

  function close() {
    darkMode.onchange = null;
    chartByMetric.forEach((chart) => chart.close());
  }

  return { element: h("div", grid, note), tools, refresh, close };
}

/** Return the range of steps that holds every point of the lines, and every step at which one was NaN. */
function fullRange(lines) {
  const firstAndLast = (steps) => [...steps.slice(0, 1), ...steps.slice(-1)];
  const ends = lines.flatMap(({ steps, not_finite = [] }) => [...firstAndLast(steps), ...firstAndLast(not_finite)]);
  return [Math.max(0, Math.min(...ends) - 1), Math.max(1, ...ends)];
}

function lastValue({ steps, values, not_finite }) {
  const endsInNan = not_finite?.at(-1) > (steps.at(-1) ?? -1);
  return endsInNan ? "NaN" : formatNumber(values.at(-1));
}

/**
 * Return the lines of each chart, in the order of the page: the usual training metrics, evals, others, and counters.
 * For a single run, all layers' gradient norms share a chart, and the validation loss is also drawn beside the loss.
 */
function groupLinesByMetric(runs) {
  const linesByMetric = new Map();
  const addLine = (metric, line) => {
    if (line.steps.length || line.not_finite?.length)
      linesByMetric.set(metric, [...(linesByMetric.get(metric) ?? []), line]);
  };
  const isOneRun = runs.length === 1;
  runs.forEach(({ label, series, status }, runIndex) => {
    const layers = Object.keys(series).filter((metric) => metric.startsWith(LAYER_PREFIX));
    for (const [metric, points] of Object.entries(series)) {
      if (metric === "skipped" && !points.values.some(Boolean)) continue;
      if (!layers.includes(metric)) {
        addLine(metric, { label: isOneRun ? metric : label, color: COLORS[runIndex], ...points });
      } else if (isOneRun) {
        addLine(LAYERS_CHART, {
          label: metric.slice(LAYER_PREFIX.length),
          color: layerColor(layers, metric),
          ...points,
        });
      }
    }
    for (const [metric, points] of evalSeries(status)) {
      addLine(metric, { label: isOneRun ? metric : label, color: COLORS[isOneRun ? 1 : runIndex], ...points });
      const trainingLoss = linesByMetric.get("loss")?.[0];
      if (isOneRun && metric === "val/loss" && trainingLoss) {
        trainingLoss.label = "train";
        addLine("loss", { label: "val", color: COLORS[1], ...points });
      }
    }
  });
  return new Map([...linesByMetric].sort((a, b) => chartOrder(...a) - chartOrder(...b)));
}

function chartOrder(metric, lines) {
  if (FIRST_CHARTS.includes(metric)) return FIRST_CHARTS.indexOf(metric);
  if (COUNTERS.includes(metric)) return FIRST_CHARTS.length + 2;
  const isEval = Boolean(lines[0].intervals);
  return FIRST_CHARTS.length + (isEval ? 0 : 1);
}

/** Return the points of each eval's metrics, by `EVAL/METRIC`, with their intervals. Test rows make no curve. */
function evalSeries({ evals, settings }) {
  const series = new Map();
  for (const [evalName, { split }] of Object.entries(settings.evals)) {
    if (split === "test") continue;
    for (const result of evals.filter(({ name }) => name === evalName)) {
      for (const [metric, value] of Object.entries(result.metrics)) {
        const key = `${evalName}/${metric}`;
        if (!series.has(key)) series.set(key, { steps: [], values: [], intervals: [], not_finite: [] });
        const points = series.get(key);
        if (value === null) points.not_finite.push(result.step);
        if (typeof value !== "number") continue;
        points.steps.push(result.step);
        points.values.push(value);
        const spread = result.spread[metric];
        points.intervals.push(spread?.low != null && spread.high != null ? spread : null);
      }
    }
  }
  return series;
}

/** Return a layer's colour, on a scale from blue for the first layer to orange for the last. */
function layerColor(layers, layer) {
  const share = layers.indexOf(layer) / Math.max(1, layers.length - 1);
  const channel = (from, to) =>
    Math.round(from + (to - from) * share)
      .toString(16)
      .padStart(2, "0");
  return `#${channel(74, 240)}${channel(123, 138)}${channel(247, 36)}`;
}
