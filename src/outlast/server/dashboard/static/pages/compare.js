// The page that shows several runs side by side.

import { link } from "../address.js";
import { getData } from "../api.js";
import { colorSwatch, emptyNote, h, render, statePill, table } from "../dom.js";
import { flattenSettings, formatCount, formatDuration, formatNumber, formatScore, formatValue } from "../format.js";
import { COLORS, curvesPanel } from "../panels/curves.js";

export function comparePage(requestedIds, poll) {
  const ids = requestedIds.slice(0, COLORS.length);
  const curves = curvesPanel(poll);
  const summary = h("div.card");
  const legend = h("div.legend");
  const element = h(
    "div",
    h("div.heading", h("h1", "Compare")),
    summary,
    h("div.tabbed.plain", legend, curves.tools),
    curves.element,
  );

  async function refresh() {
    const statuses = await Promise.all(ids.map((run) => getData("status", { run })));
    const areNamesDistinct = new Set(statuses.map((status) => status.name)).size === ids.length;
    const labels = areNamesDistinct ? statuses.map((status) => status.name) : ids;
    const runs = ids.map((id, index) => ({ id, label: labels[index], status: statuses[index] }));
    await curves.refresh(runs);
    render(legend, labels, () => runs.map(runLink));
    const versions = statuses.map((status) => [status.updated, status.state]);
    render(summary, versions, () => summaryTable(runs));
  }

  return { title: "Compare", element, refresh, close: curves.close };
}

const runLink = ({ id, label }, index) => h("a", { href: link({ run: id }) }, colorSwatch(COLORS[index]), label);

/** Return a table with a column for each run: its progress, its scores, and the settings in which the runs differ. */
function summaryTable(runs) {
  const statuses = runs.map((run) => run.status);
  const row = (label, cellOf) => [label, ...statuses.map(cellOf)];
  const differing = differenceRows(statuses);
  const rows = [
    row("State", (status) => statePill(status.state)),
    row("Step", (status) => formatNumber(status.reached_step)),
    row("Training time", (status) => formatDuration(status.used_seconds)),
    ...sideBySide(statuses.map(scoreCells)).map((cells) => cells.map((cell) => cell ?? "–")),
    [h("td.group", { colSpan: runs.length + 1 }, "Data and settings that differ")],
    ...differing,
  ];
  return [table(["", ...runs.map(runLink)], rows), !differing.length && emptyNote("None but the name.")];
}

/** Return a row for each key that is in any of the maps: the key, and then its value in each map. */
function sideBySide(maps) {
  const keys = new Set(maps.flatMap((map) => [...map.keys()]));
  return [...keys].map((key) => [key, ...maps.map((map) => map.get(key))]);
}

/** Return a cell for each of a run's scores, by `EVAL/METRIC`: the score at its best step, or else the latest one. */
function scoreCells({ evals, best }) {
  const cells = new Map();
  const resultsAtBestStep = evals.filter((result) => result.step === best?.step);
  for (const result of [...evals, ...resultsAtBestStep]) {
    for (const [metric, value] of Object.entries(result.metrics)) {
      const step = h("small", `step ${formatNumber(result.step)}`);
      cells.set(`${result.name}/${metric}`, h("span", formatScore(value, result.spread[metric]), step));
    }
  }
  return cells;
}

/** Return a row for each input or setting, other than the name, that is not the same in all the runs. */
function differenceRows(statuses) {
  const maps = statuses.map((status) => new Map([...inputDescriptions(status), ...settingTexts(status)]));
  return sideBySide(maps)
    .filter(([key, ...values]) => key !== "name" && new Set(values.map((value) => value ?? null)).size > 1)
    .map(([key, ...values]) => [h("code.setting", key), ...values.map((value) => h("td.wraps", value ?? "–"))]);
}

/** Return pairs of a label and the hash of each of a run's inputs. One path can hold other rows for each run. */
function inputDescriptions({ content, facts }) {
  return Object.entries(content).map(([key, hash]) => {
    const hasSize = key === "data.train" && facts.tokens;
    const size = hasSize ? `${formatCount(facts.examples, "example")}, ${formatCount(facts.tokens, "token")}, ` : "";
    return [`content of ${key}`, `${size}hash ${hash.slice(0, 8)}`];
  });
}

/** Return pairs of a dotted key and its value as text, for each of a run's settings. */
function settingTexts({ settings, run }) {
  return flattenSettings(settings).map(([key, value]) => {
    if (value == null) return [key, null];
    // On a server, each run has its uploads in a folder of its own, which is no difference.
    const text = run ? formatValue(value).replace(new RegExp(`[^"]*/${run}/`, "g"), "") : formatValue(value);
    return [key, text];
  });
}
