// The panel that says whether the model to ship is worth it: its baselines, where it errs, and what it forgot.

import { addressParams, updateAddress } from "../address.js";
import { emptyNote, h, labelledSelect, render, section, table } from "../dom.js";
import { formatCount, formatNumber, formatScore, formatValue } from "../format.js";
import { confusionsSection, coverageSection, labelsSection } from "./classifier.js";

/** `currentResults` returns what the server's `results` route last said of the run. */
export function resultsPanel(run, currentResults) {
  const element = h("div");
  const tools = h("div.tools");
  const choice = { eval: addressParams().get("of"), labelFilter: "" };

  function choose(changes) {
    Object.assign(choice, changes);
    updateAddress({ of: choice.eval });
    refresh();
  }

  function refresh() {
    const { version, verdicts, classifiers, drift } = currentResults();
    const classifier = classifiers.find((each) => each.eval === choice.eval) ?? classifiers[0];
    const names = classifiers.map((each) => each.eval);
    const onchange = (event) => choose({ eval: event.target.value });
    render(
      tools,
      [names, classifier?.eval],
      () => names.length > 1 && labelledSelect("Labels of", names, classifier.eval, onchange),
    );
    render(element, [version, choice], () => [
      !verdicts.length && !classifier && !drift.length && emptyNote("No result yet."),
      h("div.halves", verdicts.map(baselinesSection), classifier?.coverage && coverageSection(classifier)),
      classifier &&
        h(
          "div.halves",
          classifier.confusions && confusionsSection(run, classifier),
          labelsSection(run, classifier, choice.labelFilter, (labelFilter) => choose({ labelFilter })),
        ),
      drift.map(driftSection),
    ]);
  }

  return { element, tools, refresh };
}

/** Return a table of the model and its baselines, with their intervals drawn on one scale. */
function baselinesSection({ eval: name, metric, score, baselines, sentence }, index) {
  const entries = [{ title: "this model", score, isModel: true }, ...baselines];
  const ends = entries.flatMap(({ score }) => [score.low ?? score.value, score.high ?? score.value]);
  const from = Math.min(0, ...ends);
  const span = Math.max(1, ...ends) - from;
  const percent = (amount) => `${(100 * amount) / span}%`;
  const rows = entries.map(({ title, score, isModel }) => {
    const low = score.low ?? score.value;
    const range = h("span.range", { style: { left: percent(low - from), width: percent((score.high ?? low) - low) } });
    const point = h("span.point", { style: { left: percent(score.value - from) } });
    return [
      h("td.breaks", h(isModel ? "b" : "span", title)),
      formatScore(score.value, score),
      h("td.scale", h(isModel ? "div.interval.own" : "div.interval", range, point)),
    ];
  });
  const headings = [`On ${formatCount(score.rows, "row")}`, `${metric} (95% interval)`, h("th.scale")];
  // The first verdict's sentence is at the top of the page.
  return section(`Baselines: ${name}`, [table(headings, rows), index > 0 && h("p.caption", sentence)]);
}

function driftSection({ eval: name, step, metrics, spread, rows }) {
  const figure = (metric) => formatScore(metrics[metric], spread[metric]);
  const summary =
    `In the starting model's answers to general questions, the share of tokens that step ${formatNumber(step)} ` +
    `would still choose is ${figure("same_token")}. The KL divergence is ${figure("kl")} nats a token.`;
  const text = (value) => h("td.third", h("div.answer", formatValue(value)));
  const cells = rows.map((row) => [row.input, row.before, row.prediction].map(text));
  return section(`Before and after training: ${name}`, [
    table(["Question", "Before", "After"], cells),
    h("p.caption", summary),
  ]);
}
