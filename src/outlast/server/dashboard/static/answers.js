// An eval's rows at one step.

import { address, remember, whole } from "./address.js";
import { get } from "./api.js";
import { empty, fill, h, table } from "./dom.js";
import { number, valueText } from "./text.js";

export function answersPanel(run, poll) {
  const query = address();
  const choice = {
    eval: query.get("eval"),
    step: whole("step"),
    offset: whole("offset") ?? 0,
    wrong: query.has("wrong"),
  };
  const [element, tools] = [h("div.card"), h("div.tools")];
  let asked;
  const keep = (changes) => remember({ ...Object.assign(choice, changes), offset: choice.offset || null });
  const choose = (changes) => (keep({ offset: 0, ...changes }), poll());
  const select = (label, options, value, onchange) =>
    h(
      "label.quiet",
      label,
      h(
        "select",
        { onchange },
        options.map((each) => h("option", { key: each, selected: each === value }, each)),
      ),
    );

  async function refresh({ evals, settings, run_id }) {
    const types = (name) => settings.evals[name].type;
    const scored = evals.filter((result) => result.state === "completed");
    const names = [...new Set(scored.map((result) => result.name))];
    if (!names.length) return fill(element, null, () => empty("No eval has finished yet."));
    const usual = names.find((name) => types(name) === "generate") ?? names.find((name) => types(name) !== "loss");
    const name = names.includes(choice.eval) ? choice.eval : (usual ?? names[0]);
    const steps = scored.filter((result) => result.name === name).map((result) => result.step);
    const step = steps.includes(choice.step) ? choice.step : steps.at(-1);
    // A newer result must not replace the rows that are being read.
    if (address().get("run") === run) keep({ eval: name, step });
    const onchange = (event) => choose({ wrong: event.target.checked });
    fill(tools, [names, steps, name, step], () => [
      select("Eval", names, name, (event) => choose({ eval: event.target.value })),
      select("Step", steps, step, (event) => choose({ step: Number(event.target.value) })),
      h("label.quiet", h("input", { type: "checkbox", checked: choice.wrong, onchange }), "Wrong only"),
    ]);
    const query = { run, ...choice };
    const version = JSON.stringify([
      query,
      run_id,
      scored.find((result) => result.name === name && result.step === step),
    ]);
    if (version === asked) return;
    const found = await get("answers", query).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
    asked = version;
    fill(element, version, () => {
      if (query.wrong && !found?.judged) return empty("This eval does not judge answers as right or wrong.");
      if (found?.total) return answers(found, query.offset);
      return empty(query.wrong ? "No wrong answers." : "This eval stores no rows.");
    });
  }

  function answers({ rows, total, page }, offset) {
    const [first, all] = [
      ["id", "correct", "input", "output", "prediction", "answer"],
      new Set(rows.flatMap(Object.keys)),
    ];
    const keys = [...new Set([...first.filter((key) => all.has(key)), ...all])];
    const cell = (value, key) => {
      if (key === "correct" && value != null) return h(value ? "td.good" : "td.bad", value ? "✓" : "✕");
      if (Array.isArray(value) && value.every((each) => typeof each === "number")) return value.map(number).join(", ");
      return typeof value === "number" || key === "id" ? number(value) : h("td", h("div.answer", valueText(value)));
    };
    const turn = (label, offset) =>
      h("button", { disabled: offset < 0 || offset >= total, onclick: () => choose({ offset }) }, label);
    const place = `${offset + 1} to ${offset + rows.length} of ${number(total)}`;
    return [
      table(
        keys,
        rows.map((row) => keys.map((key) => cell(row[key], key))),
      ),
      total > page && h("p.more", turn("Previous", offset - page), place, turn("Next", offset + page)),
    ];
  }

  return { element, tools, refresh };
}
