// The sections about a classifier: its accuracy against coverage, its confusions, and each label's scores.

import { link } from "../address.js";
import { emptyNote, h, scoreCell, section, svg, table } from "../dom.js";
import { formatCount, formatNumber, formatPercent, formatScore } from "../format.js";

const MAX_MATRIX_LABELS = 14;
const MAX_LISTED_LABELS = 10;
const QUOTED_COVERAGE = 0.7;
const PLOT = { width: 560, height: 190, left: 42, right: 20, top: 10, bottom: 24 };

/** Return a link to the rows of a classifier's eval that have these values. */
const rowsLink = (run, { eval: name, step }, values) => link({ run, tab: "Answers", eval: name, step, ...values });

/** Return a label that may break after its underscores, as it would at spaces. */
const breakable = (label) => label.split(/(?<=_)/).map((part) => [part, h("wbr")]);

export function coverageSection({ eval: name, coverage, metrics, spread, calibration_rows: calibrationRows }) {
  const point = coverage.find((each) => (each.validation_coverage ?? each.coverage) >= QUOTED_COVERAGE);
  const calibration = calibrationRows
    ? `Confidence was calibrated on ${formatCount(calibrationRows, "validation row")}`
    : "Confidence was not calibrated";
  const error = formatScore(metrics.calibration_error, spread.calibration_error);
  const caption = `${describePoint(point)} ${calibration}, and its error is ${error}.`;
  return section(`Accuracy against coverage: ${name}`, [coveragePlot(coverage), h("p.caption", caption)]);
}

function describePoint(point) {
  const kept = `The surest ${formatPercent(point.coverage)} (${formatCount(point.rows, "row")}`;
  const chosen = "validation_coverage" in point ? ", chosen on the validation rows" : "";
  const threshold = `confidence from ${point.min_confidence.toFixed(3)}${chosen}`;
  return `${kept}, ${threshold}) have accuracy ${formatScore(point.accuracy, point)}.`;
}

/** Return the curve, in a band of its 95% interval. Pointing at a point gives its figures. */
function coveragePlot(points) {
  const { width, height, left, right, top, bottom } = PLOT;
  const floor = Math.min(0.8, Math.floor(5 * Math.min(...points.map((point) => point.low))) / 5);
  const x = (coverage) => left + coverage * (width - left - right);
  const y = (accuracy) => top + ((1 - accuracy) / (1 - floor)) * (height - top - bottom);
  const along = (field) => points.map((point) => `${x(point.coverage)},${y(point[field])}`);
  const quarters = [0, 0.25, 0.5, 0.75, 1];
  const accuracyAxis = quarters.map((share) => {
    const accuracy = floor + share * (1 - floor);
    return [
      svg("line", { x1: x(0), x2: x(1), y1: y(accuracy), y2: y(accuracy) }),
      svg("text", { x: left - 6, y: y(accuracy) + 4, "text-anchor": "end" }, accuracy.toFixed(2)),
    ];
  });
  const coverageAxis = quarters.map((share) =>
    svg("text", { x: x(share), y: height - 6, "text-anchor": "middle" }, formatPercent(share)),
  );
  const marks = points.map((point) =>
    svg("circle", { cx: x(point.coverage), cy: y(point.accuracy), r: 4 }, svg("title", {}, describePoint(point))),
  );
  return svg(
    "svg",
    { class: "coverage", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Accuracy against coverage" },
    accuracyAxis,
    coverageAxis,
    svg("polygon", { points: [...along("high"), ...along("low").reverse()].join(" ") }),
    svg("polyline", { points: along("accuracy").join(" ") }),
    marks,
  );
}

/** Return all labels by name if they fit in the matrix, or else those of the commonest mistakes. */
function matrixLabels(confusions) {
  const labelsOf = (cells) =>
    [...new Set(cells.flatMap((cell) => [cell.answer, cell.prediction]))].filter((label) => label != null);
  const all = labelsOf(confusions);
  if (all.length <= MAX_MATRIX_LABELS) return { labels: all.sort(), total: all.length };
  const mistakes = confusions.filter((cell) => cell.answer !== cell.prediction);
  return { labels: labelsOf(mistakes).slice(0, MAX_MATRIX_LABELS), total: all.length };
}

export function confusionsSection(run, classifier) {
  const title = `Confusions: ${classifier.eval}`;
  const { labels, total } = matrixLabels(classifier.confusions);
  if (!labels.length) return section(title, emptyNote("Every prediction is right."));
  const cellsByAnswer = Map.groupBy(classifier.confusions, (cell) => cell.answer);
  const sum = (cells) => cells.reduce((rows, cell) => rows + cell.rows, 0);
  const elsewhere = (answer) =>
    sum((cellsByAnswer.get(answer) ?? []).filter((cell) => !labels.includes(cell.prediction)));
  const hasOther = labels.some(elsewhere);
  const rows = labels.map((answer, index) => {
    const cells = cellsByAnswer.get(answer) ?? [];
    const countCell = (count, prediction) => {
      if (!count) return h("td.count");
      const values = prediction == null ? { answer, wrong: true } : { answer, prediction };
      const cell = h(
        prediction === answer ? "td.count.right" : "td.count.wrong",
        { title: `${answer} as ${prediction ?? "anything else"}: ${formatCount(count, "row")}` },
        h("a", { href: rowsLink(run, classifier, values) }, formatNumber(count)),
      );
      const tone = prediction === answer ? "--good" : "--bad";
      cell.style.background = `color-mix(in srgb, var(${tone}) ${12 + (45 * count) / sum(cells)}%, var(--card))`;
      return cell;
    };
    return [
      h("td.label", h("span.quiet", `${index + 1}\u00a0`), breakable(answer)),
      ...labels.map((prediction) => countCell(cells.find((cell) => cell.prediction === prediction)?.rows, prediction)),
      ...(hasOther ? [countCell(elsewhere(answer), null)] : []),
    ];
  });
  const headings = labels.map((label, index) => h("th.count", { title: label }, String(index + 1)));
  const part =
    labels.length < total ? `The ${labels.length} of ${formatNumber(total)} labels with the commonest mistakes. ` : "";
  return section(title, [
    h("div.matrix", table(["Right \\ predicted", ...headings, ...(hasOther ? [h("th.count", "other")] : [])], rows)),
    h("p.caption", `${part}Click a number to read its rows.`),
  ]);
}

/** Return a table of the labels that contain `filter`, with the lowest recall first. */
export function labelsSection(run, classifier, filter, onFilter) {
  const matching = classifier.labels.filter(({ label }) => label.toLowerCase().includes(filter.toLowerCase()));
  const mistakes = (classifier.confusions ?? []).filter((cell) => cell.answer !== cell.prediction);
  const rows = matching.slice(0, MAX_LISTED_LABELS).map(({ label, recall, precision }) => {
    const rival = mistakes.find((cell) => cell.answer === label);
    const name = h("a", { href: rowsLink(run, classifier, { answer: label }) }, breakable(label));
    return [
      h("td.label", name, rival && h("small.below", `${rival.rows} as `, breakable(rival.prediction ?? "no label"))),
      formatNumber(recall.rows),
      scoreCell(recall.value, recall),
      precision.rows ? scoreCell(precision.value, precision) : "–",
    ];
  });
  const oninput = (event) => onFilter(event.target.value);
  const shown = `${rows.length} of ${formatCount(classifier.labels.length, "label")}, with the lowest recall first.`;
  return section(`Labels: ${classifier.eval}`, [
    h("p.caption", h("input", { type: "search", placeholder: "Find a label", oninput })),
    table(["Label", "Rows", "Recall", "Precision"], rows),
    h("p.caption", shown),
  ]);
}
