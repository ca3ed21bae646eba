// The panel with the sampled answers that were kept of a step of training, and their rewards.

import { integerParam, updateAddress } from "../address.js";
import { getData } from "../api.js";
import { emptyNote, h, render, table } from "../dom.js";
import { formatNumber, formatValue } from "../format.js";

const PROMPT_COLUMNS = ["row", "input"];

export function rolloutsPanel(run, poll) {
  const element = h("div");
  const tools = h("div.tools");
  let step = integerParam("at");
  let choices = 0; // how often the user has chosen a step

  function goToStep(newStep) {
    step = newStep;
    choices += 1;
    updateAddress({ at: step });
    poll();
  }

  /** Return the controls that move among the steps that have rollouts. */
  function stepControls({ previous, next, last }) {
    const button = (label, target) =>
      h("button", { disabled: target == null || target === step, onclick: () => goToStep(target) }, label);
    const onchange = ({ target: input }) => {
      if (input.value) goToStep(Math.round(Math.min(Math.max(input.valueAsNumber, 0), 2 ** 40)));
    };
    // The field is made anew after each choice, so that a step without rollouts gives way to the step that is shown.
    const input = h("input.step", { type: "number", defaultValue: step, key: `${step} ${choices}`, onchange });
    return [
      button("Previous", previous),
      h("label.quiet", "Step", input),
      button("Next", next),
      button("Latest", last),
    ];
  }

  async function refresh() {
    const choicesBefore = choices;
    const rollouts = await getData("rollouts", step == null ? { run } : { run, step });
    if (choices !== choicesBefore) return; // The refresh for the newly chosen step follows at once.
    const { rows, ...steps } = rollouts;
    if (!rows.length) return render(element, null, () => emptyNote("No rollouts yet."));
    step = steps.step; // From now on, newer rollouts do not replace those that are being read.
    render(tools, [steps, choices], () => stepControls(steps));
    render(element, [step, rows], () => {
      const groups = Map.groupBy(rows, (row) => JSON.stringify([row.row, row.input]));
      return [...groups.values()].map((group) => [promptNotice(group[0], step), h("div.card", rolloutsTable(group))]);
    });
  }

  return { element, tools, refresh };
}

function promptNotice({ row: sourceRow, input: prompt }, step) {
  if (prompt == null && sourceRow == null) return null;
  const origin = [sourceRow != null && formatValue(sourceRow), `step ${formatNumber(step)}`].filter(Boolean);
  return h("pre.notice", prompt != null && formatValue(prompt), h("small", origin.join(" · ")));
}

/** Return a table of the answers to one prompt, with the highest reward first. */
function rolloutsTable(rows) {
  const columns = [...new Set(rows.flatMap(Object.keys))].filter((column) => !PROMPT_COLUMNS.includes(column));
  const cell = (value) =>
    typeof value === "number" ? formatNumber(value) : h("td", h("div.answer", formatValue(value)));
  const cells = rows.toSorted((a, b) => b.reward - a.reward).map((row) => columns.map((column) => cell(row[column])));
  return table(columns, cells);
}
