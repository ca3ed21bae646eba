// The panels that are only tables of a run's status or events: scores, exports, settings and events.

import { emptyNote, h, render, scoreCell, section, statePill, table } from "../dom.js";
import { flattenSettings, formatBytes, formatDateTime, formatNumber, formatScore, formatValue } from "../format.js";
import { downloadExportButton } from "../team.js";
import { isFault } from "../timeline.js";

const MAX_EVENTS = 2000;
const MAX_RESULTS = 500;

/** Return a panel that shows `build(status)`, and is rebuilt only when one of these fields changes. */
function statusPanel(fields, build) {
  const element = h("div");
  const refresh = (status) => {
    const data = fields.map((field) => status[field]);
    render(element, data, () => build(status));
  };
  return { element, refresh };
}

export function scoresPanel() {
  return statusPanel(["evals", "best"], ({ evals, best }) => {
    if (!evals.length) return emptyNote("No evals yet.");
    const resultsByEval = Map.groupBy(evals, (result) => result.name);
    return [...resultsByEval].map(([name, results]) => section(name, resultsTable(results.toReversed(), best)));
  });
}

/** Return a table of one eval's results, with a column for each metric. */
function resultsTable(results, best) {
  const metrics = [...new Set(results.flatMap((result) => Object.keys(result.metrics)))];
  const rowsOf = (result) => result.spread?.[metrics[0]]?.rows;
  const hasRows = results.some(rowsOf);
  const rows = results.slice(0, MAX_RESULTS).map((result) => {
    return [
      h("span", formatNumber(result.step), result.step === best?.step && h("span.tag", "best")),
      h("span", statePill(result.state), result.message && h("pre.bad", result.message)),
      ...(hasRows ? [formatNumber(rowsOf(result))] : []),
      ...metrics.map((metric) => scoreCell(result.metrics[metric], result.spread?.[metric])),
    ];
  });
  const steps = results.map((result) => result.step);
  return [
    table(["Step", "State", ...(hasRows ? ["Rows"] : []), ...metrics], rows, steps),
    results.length > MAX_RESULTS && emptyNote("The CSV has the older results."),
  ];
}

export function exportsPanel() {
  return statusPanel(["exports", "checkpoints", "damaged", "best", "freed", "run"], (status) => [
    section("Exports", exportsTable(status)),
    status.exports.some((exported) => Object.keys(exported.metrics).length) &&
      section("The exports' own scores", exportScoresTable(status)),
    section("Checkpoints", checkpointsTable(status)),
  ]);
}

/** Return a table of a run's exports. On a team's server each has a button to download it, in place of its path. */
function exportsTable({ exports, run: serverRunId }) {
  if (!exports.length) return emptyNote("No exports yet.");
  const rows = exports.map((exported) => [
    h("span.name", exported.name, !serverRunId && h("code.path", exported.path)),
    ...(serverRunId ? [downloadExportButton(serverRunId, exported.name)] : []),
    exported.format,
    formatNumber(exported.step),
    formatBytes(exported.size),
  ]);
  return table(["Name", ...(serverRunId ? [""] : []), "Format", "Step", "Size"], rows);
}

/** Return a table with a column for each export, and under it the exports' notes, such as the verdicts of gates. */
function exportScoresTable({ exports }) {
  const metrics = [...new Set(exports.flatMap((exported) => Object.keys(exported.metrics)))];
  const rows = metrics.map((metric) => [
    metric,
    formatNumber(exports.map((exported) => exported.spread[metric]?.rows).find(Boolean)),
    ...exports.map((exported) => formatScore(exported.metrics[metric], exported.spread[metric])),
  ]);
  const notes = [...new Set(exports.flatMap((exported) => exported.notes))];
  return [
    table(["Metric", "Rows", ...exports.map((exported) => exported.name)], rows),
    notes.map((note) => h("p.caption", note)),
  ];
}

/** Return a table of the checkpoints that are kept, newest first, and then of those that were found damaged. */
function checkpointsTable({ checkpoints, damaged, best, freed }) {
  if (!checkpoints.length && !damaged.length) return emptyNote(freed ? "They have been freed." : "None yet.");
  const keptRows = checkpoints.toReversed().map(({ step, milestone, name, size, path }) => {
    const labels = [step === best?.step && "best", milestone && "milestone", name].filter(Boolean);
    const tags = labels.map((label) => h("span.tag", label));
    return [h("span", formatNumber(step), tags), formatBytes(size), h("code.path", path)];
  });
  const damagedRows = damaged.map(({ step, path }) => [
    formatNumber(step),
    h("span.bad", "damaged"),
    h("code.path", path),
  ]);
  return table(["Step", "Size", "Folder"], [...keptRows, ...damagedRows]);
}

export function settingsPanel() {
  return statusPanel(["settings", "facts"], ({ settings, facts }) =>
    h("div.halves", section("Settings", keysTable(settings)), section("Found while running", keysTable(facts))),
  );
}

/** Return a table of the dotted keys in a tree and their values, without those that are null. */
function keysTable(tree) {
  const rows = flattenSettings(tree)
    .filter(([, value]) => value !== null)
    .map(([key, value]) => [h("code", key), h("td.wraps", formatValue(value))]);
  return table(["Key", "Value"], rows);
}

export function eventsPanel() {
  const element = h("div.card");
  const refresh = (status, events) =>
    render(element, [status.run_id, events.length], () => [
      events.length ? eventsTable(events.slice(-MAX_EVENTS)) : emptyNote("No events."),
      events.length > MAX_EVENTS && emptyNote("For the older ones, run ", h("code", "outlast events"), "."),
    ]);
  return { element, refresh };
}

function eventsTable(events) {
  const newestFirst = events.toSorted((a, b) => b.happened - a.happened || b.number - a.number);
  const rows = newestFirst.map((event) => [
    h("td.quiet", formatDateTime(event.happened)),
    h(isFault(event) ? "td.wraps.wide.bad" : "td.wraps.wide", event.text),
  ]);
  const numbers = newestFirst.map((event) => event.number);
  return table(["Time", "Event"], rows, numbers);
}
