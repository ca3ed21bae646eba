// The page that shows several runs side by side.

import { link } from "../address.js";
import { getData } from "../api.js";
import { colorSwatch, emptyNote, h, render, statePill, table } from "../dom.js";
import { flattenSettings, formatCount, formatDuration, formatNumber, formatScore, formatValue } from "../format.js";
import { COLORS, curvesPanel } from "../panels/curves.js";

export function comparePage(requestedIds, poll) {
  const ids = requestedIds.slice(0, COLORS.length);
  const curves = curvesPanel(poll);
  const notices = h("div");
  const verdicts = h("div");
  const differenceByRun = new Map();
  const summary = h("div.card");
  const legend = h("div.legend");
  const element = h(
    "div",
    h("div.heading", h("h1", "Compare")),
    verdicts,
    notices,
    summary,
    h("div.tabbed.plain", legend, curves.tools),
    curves.element,
  );

  /** Return how a run's score differs from the `first` run's on the same rows, or null if either has no score. */
  async function differenceFrom(first, run) {
    if (!first.status.quoted || !run.status.quoted) return null;
    const version = JSON.stringify([first, run].map(({ id, status }) => [id, status.run_id, status.quoted]));
    if (differenceByRun.get(run.id)?.version !== version) {
      differenceByRun.set(run.id, { version, ...(await getData("difference", { run: first.id, other: run.id })) });
    }
    return { ...differenceByRun.get(run.id), labels: { a: first.label, b: run.label } };
  }

  async function refresh() {
    const answers = await Promise.all(ids.map(statusOrProblem));
    const found = answers.filter((answer) => answer.status);
    const areNamesDistinct = new Set(found.map((run) => run.status.name)).size === found.length;
    const runs = found.map((run) => ({ ...run, label: areNamesDistinct ? run.status.name : run.id }));
    const [differences] = await Promise.all([
      Promise.all(runs.slice(1).map((run) => differenceFrom(runs[0], run))),
      curves.refresh(runs),
    ]);
    render(verdicts, differences, () => differences.map((difference) => difference && verdictLine(difference)));
    const problems = answers
      .filter((answer) => answer.problem)
      .map(({ id, problem }) => `${id} is left out. ${problem}`);
    const warnings = [...problems, ...incomparableEvals(runs.map((run) => run.status))];
    render(notices, warnings, () => warnings.map((text) => h("pre.notice.stopped", text)));
    const labels = runs.map((run) => run.label);
    render(legend, labels, () => runs.map(runLink));
    const versions = runs.map(({ id, status }) => [id, status.updated, status.state, status.settings.budget]);
    summary.hidden = !runs.length;
    render(summary, versions, () => summaryTable(runs));
  }

  return { title: "Compare", element, refresh, close: curves.close };
}

/** Return a run's `id` with its `status`, or with the `problem` if the run is missing or cannot be read. */
async function statusOrProblem(id) {
  try {
    return { id, status: await getData("status", { run: id }) };
  } catch (error) {
    if (![404, 409].includes(error.status)) throw error;
    return { id, problem: error.message };
  }
}

/** Return a sentence that says which of two runs is better, that their rows cannot tell, or why they do not pair. */
function verdictLine({ problem, labels, metric, rows, difference, low, high, wins, losses, better }) {
  if (problem) {
    const advice = ["To compare them fairly, run ", h("code", "outlast diff"), "."];
    return h("p.verdict", `${labels.a} and ${labels.b} are not compared row by row here. ${problem} `, advice);
  }
  const outcome = better
    ? `${labels[better]} is better than ${labels[better === "a" ? "b" : "a"]}.`
    : `${formatCount(rows, "row")} cannot tell ${labels.a} from ${labels.b}.`;
  const change = `${difference > 0 ? "+" : ""}${formatScore(difference, { low, high })}`;
  const details =
    ` ${labels.b} wins ${formatNumber(wins)} and loses ${formatNumber(losses)} of the ${formatCount(rows, "row")} ` +
    `that both held out, and its ${metric} differs by ${change}.`;
  return h(better ? "p.verdict.completed" : "p.verdict.stopped", h("b", outcome), details);
}

/** Return the names of the evals that several of the runs have, with other rows, tokens or settings behind them. */
function differingEvals(statuses) {
  const hashes = sideBySide(statuses.map((status) => new Map(Object.entries(status.eval_hashes))));
  return hashes.filter(([, ...values]) => new Set(values.filter(Boolean)).size > 1).map(([name]) => name);
}

function incomparableEvals(statuses) {
  const names = differingEvals(statuses);
  if (!names.length) return [];
  const evals = `${names.length > 1 ? "evals" : "eval"} ${names.join(", ")}`;
  return [`These runs differ in the rows, prompts or settings of the ${evals}. That alone can move those scores.`];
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
  return [
    table(["", ...runs.map(runLink)], rows),
    runs.length > 1 && !differing.length && emptyNote("None but the name."),
  ];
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
      const model = result.step ? `step ${formatNumber(result.step)}` : "starting model";
      const rows = result.spread[metric]?.rows;
      const step = h("small", rows ? `${formatCount(rows, "row")}, ${model}` : model);
      cells.set(`${result.name}/${metric}`, h("span", formatScore(value, result.spread[metric]), step));
    }
  }
  return cells;
}

/** Return a row for each input or setting, other than the name, that is not the same in all the runs. */
function differenceRows(statuses) {
  const evalNames = differingEvals(statuses);
  const evalDescriptions = ({ eval_hashes: hashes }) =>
    evalNames.map((name) => [`what evals.${name} scores`, hashes[name] && `hash ${hashes[name].slice(0, 8)}`]);
  const maps = statuses.map(
    (status) => new Map([...inputDescriptions(status), ...evalDescriptions(status), ...settingTexts(status)]),
  );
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
