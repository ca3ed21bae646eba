// The charts of one run or of several, zoomed together.

import { address, remember, whole } from "./address.js";
import { get } from "./api.js";
import { Chart } from "./chart.js";
import { empty, fill, h } from "./dom.js";
import { count, number } from "./text.js";

export const COLORS = ["#4a7bf7", "#f08a24", "#1fae86", "#d6549c", "#9a6cf0", "#c9a400", "#25b0d3", "#e5534b"];
const SPEEDS = ["tokens/s", "steps/s"];
const FIRST = ["reward", "loss", "lr", ...SPEEDS, "grad_norm"];
const COUNTERS = ["tokens", "examples", "epoch", "skipped"];
const BY_LAYER = "grad_norm by layer";

export function curvesPanel(poll) {
  const [charts, fetched] = [new Map(), new Map()];
  let [runs, zoom] = [[], null];
  const oninput = () => (remember({ smoothing: smoothing.value }), draw());
  const value = address().get("smoothing") ?? 0.015;
  const smoothing = h("input", { type: "range", min: 0, max: 0.05, step: 0.005, value, oninput });
  const reset = h("button", { hidden: true, onclick: () => onZoom(null) });
  const [grid, note] = [h("div.charts"), h("div")];
  const hint = h("span.quiet", "Drag on a chart to zoom");
  const tools = h("div.tools", { hidden: true }, hint, reset, h("label.quiet", "Smoothing", smoothing));
  const dark = matchMedia("(prefers-color-scheme: dark)");
  dark.onchange = draw;

  setZoom(whole("to") > whole("from") ? [whole("from") ?? 0, whole("to")] : null);

  function setZoom(range) {
    [zoom, reset.hidden, hint.hidden] = [range, !range, Boolean(range)];
    reset.textContent = range ? `Steps ${number(range[0])} to ${number(range[1])} ✕` : "";
  }

  function onZoom(range) {
    setZoom(range);
    remember({ from: range && range[0], to: range && range[1] });
    draw();
    poll();
  }

  /** `shown` holds each run's `id`, `label` and `status`. */
  async function refresh(shown) {
    const range = zoom ? { start: zoom[0], end: zoom[1] } : {};
    let changed = false;
    const curvesOf = async ({ id, status }) => {
      const version = JSON.stringify([status.run_id, status.updated, range]);
      if (fetched.get(id)?.version !== version) {
        fetched.set(id, { version, ...(await get("curves", { run: id, ...range })) });
        changed = true;
      }
      return fetched.get(id);
    };
    runs = await Promise.all(shown.map(async (run) => ({ ...run, ...(await curvesOf(run)) })));
    if (changed) draw();
  }

  function draw() {
    const metrics = linesByMetric(runs);
    const alone = runs.length === 1;
    const lines = [...metrics.values()].flat();
    const ends = lines.flatMap(({ steps, not_finite = [] }) =>
      [steps, not_finite].flatMap((each) => each.slice(0, 1).concat(each.slice(-1))),
    );
    const range = zoom ?? [Math.max(0, Math.min(...ends) - 1), Math.max(1, ...ends)];
    const restarts = alone ? runs[0].status.attempts.slice(1).map((attempt) => attempt.resumes) : [];
    for (const [name, chart] of charts) if (!metrics.has(name)) (charts.delete(name), chart.close());
    [...metrics].forEach(([name, lines], place) => {
      if (!charts.has(name)) charts.set(name, new Chart(name, onZoom));
      const chart = charts.get(name);
      if (grid.children[place] !== chart.element) grid.insertBefore(chart.element, grid.children[place] ?? null);
      const exact = ["lr", BY_LAYER, ...COUNTERS].includes(name);
      const latest = alone && !zoom && ![BY_LAYER, ...SPEEDS].includes(name) ? lastValue(lines[0]) : "";
      const legend = alone && name === "loss" && lines.length > 1;
      const harmonic = SPEEDS.includes(name);
      chart.show({ lines, range, restarts, latest, legend, harmonic, smoothing: exact ? 0 : smoothing.valueAsNumber });
    });
    tools.hidden = !metrics.size;
    const leftOut = Math.max(0, ...runs.map((run) => run.left_out));
    fill(note, [metrics.size, leftOut], () => [
      !metrics.size && empty("No metrics yet."),
      leftOut > 0 && empty(`${count(leftOut, "more metric")} not drawn. The CSV has them all.`),
    ]);
  }

  function close() {
    dark.onchange = null;
    charts.forEach((chart) => chart.close());
  }

  return { element: h("div", grid, note), tools, refresh, close };
}

const lastValue = ({ steps, values, not_finite }) =>
  not_finite?.at(-1) > (steps.at(-1) ?? -1) ? "NaN" : number(values.at(-1));

/** In the order of the page: the usual training metrics, evals, other metrics, and counters. */
function linesByMetric(runs) {
  const metrics = new Map();
  const add = (name, line) =>
    (line.steps.length || line.not_finite?.length) && metrics.set(name, [...(metrics.get(name) ?? []), line]);
  const alone = runs.length === 1;
  runs.forEach(({ label, series, status }, index) => {
    const layers = Object.keys(series).filter((name) => name.startsWith("grad_norm/"));
    for (const [name, points] of Object.entries(series)) {
      if (name === "skipped" && !points.values.some(Boolean)) continue;
      if (!layers.includes(name)) add(name, { label: alone ? name : label, color: COLORS[index], ...points });
      else if (alone) add(BY_LAYER, { label: name.slice(10), color: shade(layers, name), ...points });
    }
    for (const [name, points] of evalSeries(status)) {
      add(name, { label: alone ? name : label, color: COLORS[alone ? 1 : index], ...points });
      const beside = alone && name === "val/loss" && metrics.get("loss")?.[0];
      if (beside) ((beside.label = "train"), add("loss", { label: "val", color: COLORS[1], ...points }));
    }
  });
  const rank = ([name, lines]) => {
    if (FIRST.includes(name)) return FIRST.indexOf(name);
    return FIRST.length + (COUNTERS.includes(name) ? 2 : lines[0].errors ? 0 : 1);
  };
  return new Map([...metrics].sort((a, b) => rank(a) - rank(b)));
}

function evalSeries({ evals, settings }) {
  const series = new Map();
  for (const name of Object.keys(settings.evals))
    for (const result of evals.filter((each) => each.name === name))
      for (const [metric, value] of Object.entries(result.metrics)) {
        const points = series.get(`${name}/${metric}`) ?? { steps: [], values: [], errors: [], not_finite: [] };
        series.set(`${name}/${metric}`, points);
        if (value === null) points.not_finite.push(result.step);
        if (typeof value !== "number") continue;
        points.steps.push(result.step);
        points.values.push(value);
        points.errors.push(result.spread[metric]?.stderr);
      }
  return series;
}

/** From blue for the first layer to orange for the last. */
function shade(layers, name) {
  const share = layers.indexOf(name) / Math.max(1, layers.length - 1);
  const channel = (from, to) =>
    Math.round(from + (to - from) * share)
      .toString(16)
      .padStart(2, "0");
  return `#${channel(74, 240)}${channel(123, 138)}${channel(247, 36)}`;
}
