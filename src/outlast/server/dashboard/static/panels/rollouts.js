// The panel with one prompt's sampled answers at a step of training, and their rewards.

import { integerParam, updateAddress } from "../address.js";
import { getData } from "../api.js";
import { emptyNote, h, render, table } from "../dom.js";
import { formatNumber, formatValue } from "../format.js";

export function rolloutsPanel(run, poll) {
  const element = h("div");
  const tools = h("div.tools");
  let step = integerParam("at");

  function goToStep(newStep) {
    step = newStep;
    updateAddress({ at: step });
    poll();
  }

  /** Return the controls that move between the `first` and the `last` step that have rollouts. */
  function stepControls({ first, last }) {
    const button = (label, target) =>
      h(
        "button",
        { disabled: target < first || target > last || target === step, onclick: () => goToStep(target) },
        label,
      );
    const onchange = ({ target: input }) => {
      if (input.value && input.checkValidity()) goToStep(input.valueAsNumber);
    };
    const input = h("input", { type: "number", min: first, max: last, defaultValue: step, key: step, onchange });
    return [
      button("Previous", step - 1),
      h("label.quiet", "Step", input),
      button("Next", step + 1),
      button("Latest", last),
    ];
  }

  async function refresh() {
    const rollouts = await getData("rollouts", step == null ? { run } : { run, step });
    if (!rollouts.rows.length) return render(element, null, () => emptyNote("No rollouts yet."));
    step = rollouts.step; // From now on, newer rollouts do not replace those that are being read.
    render(tools, [step, rollouts.first, rollouts.last], () => stepControls(rollouts));
    const { row: sourceRow, input: prompt } = rollouts.rows[0];
    render(element, rollouts.rows, () => [
      prompt && h("pre.notice", prompt, h("small", sourceRow)),
      h("div.card", rolloutsTable(rollouts.rows)),
    ]);
  }

  return { element, tools, refresh };
}

/** Return a table of the answers to one prompt, with the highest reward first. */
function rolloutsTable(rows) {
  const columns = [...new Set(rows.flatMap(Object.keys))].filter((column) => !["row", "input"].includes(column));
  const cell = (value) =>
    typeof value === "number" ? formatNumber(value) : h("td", h("div.answer", formatValue(value)));
  const cells = rows.toSorted((a, b) => b.reward - a.reward).map((row) => columns.map((column) => cell(row[column])));
  return table(columns, cells);
}
