// One prompt's sampled answers at a step of training, with their rewards.

import { remember, whole } from "./address.js";
import { get } from "./api.js";
import { empty, fill, h, table } from "./dom.js";
import { number, valueText } from "./text.js";

export function rolloutsPanel(run, poll) {
  let step = whole("at");
  const choose = (chosen) => (remember({ at: (step = chosen) }), poll());
  const [element, tools] = [h("div"), h("div.tools")];

  async function refresh() {
    const found = await get("rollouts", { run, ...(step != null && { step }) });
    if (!found.rows.length) return fill(element, null, () => empty("No rollouts yet."));
    step = found.step; // so that newer ones do not replace those that are being read
    const turn = (label, to) =>
      h("button", { disabled: to < found.first || to > found.last || to === step, onclick: () => choose(to) }, label);
    const onchange = ({ target }) => target.value && target.checkValidity() && choose(target.valueAsNumber);
    fill(tools, [step, found.first, found.last], () => [
      turn("Previous", step - 1),
      h(
        "label.quiet",
        "Step",
        h("input", { type: "number", min: found.first, max: found.last, defaultValue: step, key: step, onchange }),
      ),
      turn("Next", step + 1),
      turn("Latest", found.last),
    ]);
    const { row, input } = found.rows[0];
    const keys = [...new Set(found.rows.flatMap(Object.keys))].filter((key) => !["row", "input"].includes(key));
    const cell = (value) => (typeof value === "number" ? number(value) : h("td", h("div.answer", valueText(value))));
    const rows = found.rows.toSorted((a, b) => b.reward - a.reward).map((each) => keys.map((key) => cell(each[key])));
    fill(element, found.rows, () => [
      input && h("pre.notice", input, h("small", row)),
      h("div.card", table(keys, rows)),
    ]);
  }

  return { element, tools, refresh };
}
