// The panel with the rows that an eval stored at one step: its inputs, the model's answers, and which were right.

import { addressParams, integerParam, updateAddress } from "../address.js";
import { getData, nullIfNotFound } from "../api.js";
import { emptyNote, h, labelledSelect, render, table } from "../dom.js";
import { formatNumber, formatValue, rowPlace } from "../format.js";

const FIRST_COLUMNS = ["id", "row", "correct", "input", "before", "output", "prediction", "answer", "confidence"];

export function answersPanel(run, poll) {
  const choice = {
    eval: addressParams().get("eval"),
    step: integerParam("step"),
    offset: integerParam("offset") ?? 0,
    wrong: addressParams().has("wrong"),
    answer: addressParams().get("answer") ?? "",
    prediction: addressParams().get("prediction") ?? "",
  };
  const element = h("div.card");
  const tools = h("div.tools");
  let shownVersion;

  function recordChoice(changes) {
    Object.assign(choice, changes);
    updateAddress({ ...choice, offset: choice.offset || null });
  }

  /** Show other rows, from their first page unless `changes` has an offset. */
  function choose(changes) {
    recordChoice({ offset: 0, ...changes });
    poll();
  }

  async function refresh({ evals, settings, run_id }) {
    const completed = evals.filter((result) => result.state === "completed");
    const names = [...new Set(completed.map((result) => result.name))];
    if (!names.length) return render(element, null, () => emptyNote("No eval has finished yet."));
    const name = names.includes(choice.eval) ? choice.eval : defaultEval(names, settings);
    const results = completed.filter((result) => result.name === name);
    const steps = results.map((result) => result.step);
    const step = steps.includes(choice.step) ? choice.step : steps.at(-1);
    // The choice is recorded so that a newer result does not replace the rows that are being read.
    if (addressParams().get("run") === run) recordChoice({ eval: name, step });
    const labels = [choice.answer, choice.prediction].filter(Boolean).join(" as ") || null;
    const onchange = (event) => choose({ wrong: event.target.checked });
    render(tools, [names, steps, name, step, labels], () => [
      labels && h("button", { onclick: () => choose({ answer: "", prediction: "" }) }, `${labels} ✕`),
      labelledSelect("Eval", names, name, (event) => choose({ eval: event.target.value })),
      labelledSelect("Step", steps, step, (event) => choose({ step: Number(event.target.value) })),
      h("label.quiet", h("input", { type: "checkbox", checked: choice.wrong, onchange }), "Wrong only"),
    ]);

    const query = { run, ...choice };
    const version = JSON.stringify([query, run_id, results.find((result) => result.step === step)]);
    if (version === shownVersion) return;
    const page = await getData("answers", query).catch(nullIfNotFound);
    if (Object.keys(choice).some((key) => choice[key] !== query[key])) return; // The user has chosen again meanwhile.
    shownVersion = version;
    render(element, version, () => {
      if (query.wrong && !page?.judged) return emptyNote("This eval does not judge answers as right or wrong.");
      if (!page?.total && labels) return emptyNote("No such rows.");
      if (!page?.total) return emptyNote(query.wrong ? "No wrong answers." : "This eval stores no rows.");
      return [answersTable(page.rows), page.total > page.page && pager(page, query.offset)];
    });
  }

  /** Return the line that says which rows are shown, between buttons for the previous and the next page. */
  function pager({ rows, total, page: pageSize }, offset) {
    const button = (label, newOffset) =>
      h(
        "button",
        { disabled: newOffset < 0 || newOffset >= total, onclick: () => choose({ offset: newOffset }) },
        label,
      );
    const position = `${offset + 1} to ${offset + rows.length} of ${formatNumber(total)}`;
    return h("p.more", button("Previous", offset - pageSize), position, button("Next", offset + pageSize));
  }

  return { element, tools, refresh };
}

/** Return the eval whose rows are likely to be the most worth reading: one that generates, or any but a loss. */
function defaultEval(names, settings) {
  const typeOf = (name) => settings.evals[name].type;
  const hasAnswers = (name) => typeOf(name) !== "loss";
  return names.find((name) => typeOf(name) === "generate") ?? names.find(hasAnswers) ?? names[0];
}

/** Return a row as it is shown: with its place in one cell, and a cell for each baseline's answer. */
function shownRow({ id, file, line, key, baselines = {}, ...others }) {
  return { ...(file ? { row: rowPlace({ file, line }) } : { id }), ...others, ...baselines };
}

function answersTable(storedRows) {
  const rows = storedRows.map(shownRow);
  const present = new Set(rows.flatMap(Object.keys));
  // A classifier's output is worth a column only where it is not the label itself.
  if (rows.every((row) => row.output === row.prediction)) present.delete("output");
  const columns = [...new Set([...FIRST_COLUMNS.filter((column) => present.has(column)), ...present])];
  const cells = rows.map((row) => columns.map((column) => answerCell(row[column], column)));
  return table(columns, cells);
}

function answerCell(value, column) {
  if (column === "correct" && value != null) return value ? h("td.good", "✓") : h("td.bad", "✕");
  if (Array.isArray(value) && value.every((item) => typeof item === "number"))
    return value.map(formatNumber).join(", ");
  if (typeof value === "number" || ["id", "row"].includes(column)) return formatNumber(value);
  return h("td", h("div.answer", formatValue(value)));
}
