// One chart. A line is `{label, color, steps, values}`, with `means` if it was thinned, and `errors` if it is an eval's.
// `not_finite` has the steps at which it was NaN or infinite.

import { address, remember } from "./address.js";
import { fill, h, swatch } from "./dom.js";
import { number, score, ticks } from "./text.js";

const HEIGHT = 196;
const MOST_IN_TIP = 10;
const css = (name) => getComputedStyle(document.body).getPropertyValue(name);

export class Chart {
  /** `onZoom` takes a range of steps, or null for all. */
  constructor(name, onZoom) {
    this.onZoom = onZoom;
    this.latest = h("span.latest");
    this.legend = h("span.legend");
    this.log = address().getAll("log").includes(name);
    const log = h("button.toggle", { ariaPressed: String(this.log), title: "Logarithmic scale" }, "log");
    log.onclick = () => {
      this.log = !this.log;
      log.ariaPressed = String(this.log);
      remember({
        log: [
          ...address()
            .getAll("log")
            .filter((other) => other !== name),
          this.log && name,
        ],
      });
      this.show(this.content);
    };
    this.holder = h("div.plot", { role: "img", ariaLabel: `${name} by step` });
    this.marks = h("div");
    this.tip = h("div.tip", { hidden: true });
    const caption = h("figcaption", h("h3", { title: name }, name), this.latest, this.legend, log);
    this.element = h("figure.card.chart", caption, this.holder, this.tip);
    this.element.dataset.metric = name;
    this.resizes = new ResizeObserver(() => this.holder.clientWidth && this.plot?.setSize(this.size()));
    this.resizes.observe(this.holder);
  }

  size() {
    return { width: this.holder.clientWidth || 400, height: HEIGHT };
  }

  /** `smoothing` is a share of each line's points; `harmonic` is for speeds; `restarts` are steps to mark. */
  show(content) {
    const { lines, smoothing, latest, legend } = (this.content = content);
    const drawn = lines.flatMap((line) => {
      const width = line.errors ? 0 : Math.round(smoothing * line.steps.length);
      const values = line.means ?? line.values;
      const turn = content.harmonic && values.every((value) => value > 0) ? (value) => 1 / value : (value) => value;
      const trend = { ...line, values: smoothed(values.map(turn), width).map(turn) };
      return width ? [{ ...line, faint: true }, trend] : [line];
    });
    const visible = (value) => (this.log && !(value > 0) ? null : value);
    const data = uPlot.join(drawn.map((line) => [line.steps, line.values.map(visible)]));
    const shape = JSON.stringify([this.log, drawn.map((line) => [line.label, line.color, line.faint])]);
    if (shape === this.shape) this.plot.setData(data);
    else {
      this.plot?.destroy();
      [this.shape, this.plot] = [shape, new uPlot(this.options(drawn), data, this.holder)];
      this.plot.over.append(this.marks);
    }
    const [from, to] = content.range;
    const marks = lines.flatMap(({ label, not_finite = [] }) =>
      not_finite.filter((step) => from <= step && step <= to).map((step) => [label, step]),
    );
    fill(this.marks, [marks, from, to], () =>
      marks.map(([label, step]) => {
        const title = `${label} is NaN or infinite at step ${number(step)}`;
        return h("span.nan", { title, style: { left: `${(100 * (step - from)) / (to - from)}%` } }, "✕");
      }),
    );
    this.latest.textContent = latest;
    this.legend.replaceChildren(...(legend ? lines.map((line) => h("span", swatch(line.color), line.label)) : []));
  }

  close() {
    this.resizes.disconnect();
    this.plot?.destroy();
    this.element.remove();
  }

  options(drawn) {
    const axis = {
      stroke: () => css("--quiet"),
      font: `11px ${css("font-family")}`,
      grid: { stroke: () => css("--grid"), width: 1 },
      ticks: { show: false },
      values: (_, values) => ticks(values),
    };
    const wholeSteps = [...Array(13).keys()].flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power));
    const series = drawn.map((line) => ({
      stroke: line.color + (line.faint ? "48" : ""),
      width: line.faint || drawn.length > 16 ? 1 : 1.75,
      spanGaps: true,
      points: { show: Boolean(line.errors) || line.steps.length < 3, size: 6, fill: line.color },
    }));
    const widest = (labels) => Math.max(3, ...(labels ?? []).map((label) => label.length));
    return {
      ...this.size(),
      padding: [8, 18, 0, 0],
      pxAlign: false,
      legend: { show: false },
      scales: {
        x: { time: false, range: () => this.content.range },
        y: { distr: this.log ? 3 : 1, range: (_, ...ends) => (this.log ? snug : padded)(...this.withErrors(...ends)) },
      },
      axes: [
        { ...axis, size: 24, incrs: wholeSteps, space: 64, grid: { show: false } },
        { ...axis, size: (_, labels) => 14 + 6.5 * widest(labels), space: 32 },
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
        setSelect: [(plot) => this.zoom(plot)],
        setCursor: [(plot) => this.point(plot)],
        draw: [(plot) => this.annotate(plot)],
      },
    };
  }

  /** The lowest and highest value, with the error bars that are in view. */
  withErrors(low, high) {
    const { lines, range } = this.content;
    const ends = lines.flatMap(({ errors = [], values, steps }) =>
      errors.flatMap((error, at) =>
        error && range[0] <= steps[at] && steps[at] <= range[1] ? [values[at] - error, values[at] + error] : [],
      ),
    );
    const shown = ends.filter((end) => !this.log || end > 0);
    return [Math.min(low, ...shown), Math.max(high, ...shown)];
  }

  zoom(plot) {
    const { left, width } = plot.select;
    if (width < 4) return;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    this.onZoom([Math.max(0, Math.floor(plot.posToVal(left, "x"))), Math.ceil(plot.posToVal(left + width, "x"))]);
  }

  /** Each line's nearest point, with its own step: evals and thinned lines have none at most steps. */
  point(plot) {
    this.tip.hidden = !(plot.cursor.left >= 0 && plot.over.matches(":hover"));
    if (this.tip.hidden) return;
    const step = plot.posToVal(plot.cursor.left, "x");
    const points = this.content.lines
      .filter((line) => line.steps.length)
      .map((line) => ({ line, at: nearest(line.steps, step) }));
    if (points.length > MOST_IN_TIP) points.sort((a, b) => b.line.values[b.at] - a.line.values[a.at]);
    const rows = points
      .slice(0, MOST_IN_TIP)
      .map(({ line, at }) => [
        h("span", swatch(line.color), line.label),
        h("b", score(line.values[at], { stderr: line.errors?.[at] })),
        h("span.quiet", `step ${number(line.steps[at])}`),
      ]);
    this.tip.replaceChildren(...rows.flat());
    this.tip.classList.toggle("left", plot.cursor.left > plot.over.clientWidth / 2);
  }

  /** A dashed line at each restart, and each eval's standard error. */
  annotate(plot) {
    const { ctx, bbox } = plot;
    const stroke = (color, dash, step, from, to) => {
      const x = Math.round(plot.valToPos(step, "x", true)) + 0.5;
      ctx.strokeStyle = color;
      ctx.setLineDash(dash.map((length) => length * devicePixelRatio));
      ctx.beginPath();
      ctx.moveTo(x, from);
      ctx.lineTo(x, to);
      ctx.stroke();
    };
    ctx.save();
    ctx.beginPath();
    const margin = 3 * devicePixelRatio; // for the bars of the first and the last step
    ctx.rect(bbox.left - margin, bbox.top, bbox.width + 2 * margin, bbox.height);
    ctx.clip();
    ctx.lineWidth = devicePixelRatio;
    for (const step of this.content.restarts) stroke(css("--quiet"), [3, 4], step, bbox.top, bbox.top + bbox.height);
    for (const { errors, values, steps, color } of this.content.lines)
      errors?.forEach((error, at) => {
        const ends = [-error, error].map((offset) => plot.valToPos(values[at] + offset, "y", true));
        if (error) stroke(color, [], steps[at], ...ends);
      });
    ctx.restore();
  }
}

/** uPlot's own range, but for a line of zeros, which it would draw from 0 to 100. */
const padded = (low, high) => (low || high ? uPlot.rangeNum(low, high, 0.1, true) : [0, 1]);
/** uPlot's own would reach to the next power of ten. */
const snug = (low, high) => (low > 0 ? uPlot.rangeLog(low, high, 10, false) : [1, 10]);

/** A centred mean, which does not lag. It narrows towards the start, where curves are steep. */
function smoothed(values, width) {
  if (!width) return values;
  const sums = [0];
  for (const value of values) sums.push(sums.at(-1) + value);
  return values.map((_, at) => {
    const reach = Math.min(width, at);
    const [from, to] = [at - reach, Math.min(values.length, at + reach + 1)];
    return (sums[to] - sums[from]) / (to - from);
  });
}

function nearest(steps, step) {
  const after = steps.findIndex((each) => each >= step);
  if (after < 0) return steps.length - 1;
  return after > 0 && step - steps[after - 1] < steps[after] - step ? after - 1 : after;
}
