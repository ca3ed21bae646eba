// One metric's chart, drawn with uPlot.
//
// A line is `{label, color, steps, values}`. It also has `means` if the server downsampled it, `intervals` if it is an
// eval's, and in `not_finite` any steps at which it was NaN or infinite.

import { addressParams, updateAddress } from "./address.js";
import { colorSwatch, h, render } from "./dom.js";
import { formatNumber, formatScore, formatTicks } from "./format.js";

const HEIGHT = 196;
const MAX_TOOLTIP_LINES = 10;
const FAINT_ALPHA = "48";
const WHOLE_STEP_INCREMENTS = [...Array(13).keys()].flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power));

const cssValue = (name) => getComputedStyle(document.body).getPropertyValue(name);

export class Chart {
  /** `onZoom` is called with the range of steps that the user has dragged over, or with null to show all. */
  constructor(metric, onZoom) {
    this.metric = metric;
    this.onZoom = onZoom;
    this.isLogScale = addressParams().getAll("log").includes(metric);
    this.logButton = h("button.toggle", { ariaPressed: String(this.isLogScale), title: "Logarithmic scale" }, "log");
    this.logButton.onclick = () => this.toggleLogScale();
    this.latestValue = h("span.latest");
    this.legend = h("span.legend");
    this.plotHolder = h("div.plot", { role: "img", ariaLabel: `${metric} by step` });
    this.nanMarks = h("div");
    this.tooltip = h("div.tip", { hidden: true });
    const caption = h("figcaption", h("h3", { title: metric }, metric), this.latestValue, this.legend, this.logButton);
    this.element = h("figure.card.chart", caption, this.plotHolder, this.tooltip);
    this.element.dataset.metric = metric;
    this.resizeObserver = new ResizeObserver(() => {
      if (this.plotHolder.clientWidth) this.plot?.setSize(this.size());
    });
    this.resizeObserver.observe(this.plotHolder);
  }

  /**
   * Draw `content.lines` over the steps in `content.range`.
   * `smoothing` is the share of a line's points that its trend averages on each side, by a harmonic mean if `harmonic`.
   * `restarts` are steps to mark, `latest` is a text for the caption, and `hasLegend` names the lines there.
   */
  show(content) {
    this.content = content;
    const drawnLines = content.lines.flatMap((line) => withTrend(line, content.smoothing, content.harmonic));
    const plottable = (value) => (this.isLogScale && !(value > 0) ? null : value);
    const data = uPlot.join(drawnLines.map((line) => [line.steps, line.values.map(plottable)]));
    // uPlot takes new data, but it must be made again for other lines or another scale.
    const setup = JSON.stringify([this.isLogScale, drawnLines.map((line) => [line.label, line.color, line.faint])]);
    if (setup === this.plotSetup) {
      this.plot.setData(data);
    } else {
      this.plot?.destroy();
      this.plot = new uPlot(this.plotOptions(drawnLines), data, this.plotHolder);
      this.plotSetup = setup;
      this.plot.over.append(this.nanMarks);
    }
    this.showNanMarks();
    this.latestValue.textContent = content.latest;
    const legendLines = content.hasLegend ? content.lines : [];
    this.legend.replaceChildren(...legendLines.map((line) => h("span", colorSwatch(line.color), line.label)));
  }

  close() {
    this.resizeObserver.disconnect();
    this.plot?.destroy();
    this.element.remove();
  }

  size() {
    return { width: this.plotHolder.clientWidth || 400, height: HEIGHT };
  }

  toggleLogScale() {
    this.isLogScale = !this.isLogScale;
    this.logButton.ariaPressed = String(this.isLogScale);
    const otherMetrics = addressParams()
      .getAll("log")
      .filter((metric) => metric !== this.metric);
    updateAddress({ log: this.isLogScale ? [...otherMetrics, this.metric] : otherMetrics });
    this.show(this.content);
  }

  /** Put a cross at each step in view where a line's value was NaN or infinite. */
  showNanMarks() {
    const [from, to] = this.content.range;
    const marks = this.content.lines.flatMap(({ label, not_finite = [] }) =>
      not_finite.filter((step) => from <= step && step <= to).map((step) => ({ label, step })),
    );
    render(this.nanMarks, [marks, from, to], () =>
      marks.map(({ label, step }) => {
        const title = `${label} is NaN or infinite at step ${formatNumber(step)}`;
        return h("span.nan", { title, style: { left: `${(100 * (step - from)) / (to - from)}%` } }, "✕");
      }),
    );
  }

  plotOptions(drawnLines) {
    const axis = {
      stroke: () => cssValue("--quiet"),
      font: `11px ${cssValue("font-family")}`,
      grid: { stroke: () => cssValue("--grid"), width: 1 },
      ticks: { show: false },
      values: (_, values) => formatTicks(values),
    };
    const series = drawnLines.map((line) => ({
      stroke: line.faint ? line.color + FAINT_ALPHA : line.color,
      width: line.faint || drawnLines.length > 16 ? 1 : 1.75,
      spanGaps: true,
      points: { show: Boolean(line.intervals) || line.steps.length < 3, size: 6, fill: line.color },
    }));
    const longestLabel = (labels) => Math.max(3, ...(labels ?? []).map((label) => label.length));
    return {
      ...this.size(),
      padding: [8, 18, 0, 0],
      pxAlign: false,
      legend: { show: false },
      scales: {
        x: { time: false, range: () => this.content.range },
        y: { distr: this.isLogScale ? 3 : 1, range: (_, lowest, highest) => this.valueRange(lowest, highest) },
      },
      axes: [
        { ...axis, size: 24, incrs: WHOLE_STEP_INCREMENTS, space: 64, grid: { show: false } },
        { ...axis, size: (_, labels) => 14 + 6.5 * longestLabel(labels), space: 32 },
      ],
      series: [{}, ...series],
      cursor: {
        y: false,
        points: { show: false },
        drag: { setScale: false, dist: 4 },
        sync: { key: "steps", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
        bind: { dblclick: () => () => this.onZoom(null) },
      },
      hooks: {
        setSelect: [(plot) => this.zoomToSelection(plot)],
        setCursor: [(plot) => this.updateTooltip(plot)],
        draw: [(plot) => this.drawRestartsAndErrorBars(plot)],
      },
    };
  }

  /** Return the vertical axis's range: from the lowest to the highest value, with the error bars in view. */
  valueRange(lowestValue, highestValue) {
    const [from, to] = this.content.range;
    const barEnds = [];
    for (const { intervals = [], steps } of this.content.lines) {
      intervals.forEach((interval, index) => {
        if (interval && from <= steps[index] && steps[index] <= to) barEnds.push(interval.low, interval.high);
      });
    }
    const plottableEnds = barEnds.filter((end) => !this.isLogScale || end > 0);
    const low = Math.min(lowestValue, ...plottableEnds);
    const high = Math.max(highestValue, ...plottableEnds);
    // By default, uPlot would reach to the next power of ten on a log scale, and draw a line of zeros from 0 to 100.
    if (this.isLogScale) return low > 0 ? uPlot.rangeLog(low, high, 10, false) : [1, 10];
    return low || high ? uPlot.rangeNum(low, high, 0.1, true) : [0, 1];
  }

  zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (width < 4) return;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    const firstStep = Math.max(0, Math.floor(plot.posToVal(left, "x")));
    const lastStep = Math.ceil(plot.posToVal(left + width, "x"));
    this.onZoom([firstStep, lastStep]);
  }

  /** Show each line's point nearest to the cursor, with its own step: evals and downsampled lines skip most steps. */
  updateTooltip(plot) {
    this.tooltip.hidden = !(plot.cursor.left >= 0 && plot.over.matches(":hover"));
    if (this.tooltip.hidden) return;
    const cursorStep = plot.posToVal(plot.cursor.left, "x");
    const points = this.content.lines
      .filter((line) => line.steps.length)
      .map((line) => ({ line, index: indexOfNearest(line.steps, cursorStep) }));
    if (points.length > MAX_TOOLTIP_LINES) points.sort((a, b) => b.line.values[b.index] - a.line.values[a.index]);
    const cells = points
      .slice(0, MAX_TOOLTIP_LINES)
      .flatMap(({ line, index }) => [
        h("span", colorSwatch(line.color), line.label),
        h("b", formatScore(line.values[index], line.intervals?.[index])),
        h("span.quiet", `step ${formatNumber(line.steps[index])}`),
      ]);
    this.tooltip.replaceChildren(...cells);
    this.tooltip.classList.toggle("left", plot.cursor.left > plot.over.clientWidth / 2);
  }

  /** Draw a dashed line at each restart, and a bar over the 95% interval of each eval's point. */
  drawRestartsAndErrorBars(plot) {
    const { ctx, bbox } = plot;
    const drawVertical = (color, dashes, step, fromY, toY) => {
      const x = Math.round(plot.valToPos(step, "x", true)) + 0.5;
      ctx.strokeStyle = color;
      ctx.setLineDash(dashes.map((length) => length * devicePixelRatio));
      ctx.beginPath();
      ctx.moveTo(x, fromY);
      ctx.lineTo(x, toY);
      ctx.stroke();
    };
    ctx.save();
    ctx.beginPath();
    const margin = 3 * devicePixelRatio; // This leaves room for the bars of the first and the last step.
    ctx.rect(bbox.left - margin, bbox.top, bbox.width + 2 * margin, bbox.height);
    ctx.clip();
    ctx.lineWidth = devicePixelRatio;
    for (const step of this.content.restarts) {
      drawVertical(cssValue("--quiet"), [3, 4], step, bbox.top, bbox.top + bbox.height);
    }
    const yOf = (value) => plot.valToPos(value, "y", true);
    for (const { intervals = [], steps, color } of this.content.lines) {
      intervals.forEach((interval, index) => {
        if (interval) drawVertical(color, [], steps[index], yOf(interval.low), yOf(interval.high));
      });
    }
    ctx.restore();
  }
}

/** Return what to draw for a line: the line alone, or if it is to be smoothed, a faint copy and its trend. */
function withTrend(line, smoothing, harmonic) {
  const reach = line.intervals ? 0 : Math.round(smoothing * line.steps.length);
  if (!reach) return [line];
  const values = line.means ?? line.values;
  const invert = (numbers) => numbers.map((number) => 1 / number);
  const isHarmonic = harmonic && values.every((value) => value > 0);
  const trend = isHarmonic ? invert(movingMean(invert(values), reach)) : movingMean(values, reach);
  return [
    { ...line, faint: true },
    { ...line, values: trend },
  ];
}

/** Return each value's mean with `reach` values on each side, or fewer at the start, where curves are steep. */
function movingMean(values, reach) {
  const sums = [0];
  for (const value of values) sums.push(sums.at(-1) + value);
  return values.map((_, index) => {
    const reachHere = Math.min(reach, index);
    const from = index - reachHere;
    const to = Math.min(values.length, index + reachHere + 1);
    return (sums[to] - sums[from]) / (to - from);
  });
}

/** Return the index of the step nearest to `target`, among rising steps. */
function indexOfNearest(steps, target) {
  const next = steps.findIndex((step) => step >= target);
  if (next < 0) return steps.length - 1;
  const isPreviousNearer = next > 0 && target - steps[next - 1] < steps[next] - target;
  return isPreviousNearer ? next - 1 : next;
}
