// Several runs side by side.

import { link } from "./address.js";
import { get } from "./api.js";
import { COLORS, curvesPanel } from "./curves.js";
import { empty, fill, h, pill, swatch, table } from "./dom.js";
import { count, flat, number, score, span, valueText } from "./text.js";

export function comparePage(all, poll) {
  const ids = all.slice(0, COLORS.length);
  const curves = curvesPanel(poll);
  const [summary, legend] = [h("div.card"), h("div.legend")];
  const element = h(
    "div",
    h("div.heading", h("h1", "Compare")),
    summary,
    h("div.tabbed.plain", legend, curves.tools),
    curves.element,
  );

  async function refresh() {
    const statuses = await Promise.all(ids.map((run) => get("status", { run })));
    const distinct = new Set(statuses.map((status) => status.name)).size === ids.length;
    const runs = ids.map((id, index) => ({ id, label: distinct ? statuses[index].name : id, status: statuses[index] }));
    await curves.refresh(runs);
    const named = ({ id, label }, index) => h("a", { href: link({ run: id }) }, swatch(COLORS[index]), label);
    fill(
      legend,
      runs.map((run) => run.label),
      () => runs.map(named),
    );
    fill(
      summary,
      statuses.map((status) => [status.updated, status.state]),
      () => {
        const row = (label, cell) => [label, ...statuses.map(cell)];
        const group = (label) => [h("td.group", { colSpan: ids.length + 1 }, label)];
        const differing = differences(statuses);
        const rows = [
          row("State", (status) => pill(status.state)),
          row("Step", (status) => number(status.reached_step)),
          row("Training time", (status) => span(status.used_seconds)),
          ...scores(statuses),
          group("Data and settings that differ"),
          ...differing,
        ];
        return [table(["", ...runs.map(named)], rows), !differing.length && empty("None but the name.")];
      },
    );
  }

  return { title: "Compare", element, refresh, close: curves.close };
}

/** A row for each key of any of the maps. */
function sideBySide(maps) {
  return [...new Set(maps.flatMap((map) => [...map.keys()]))].map((key) => [key, ...maps.map((map) => map.get(key))]);
}

/** Each run's score at its best step, or else its latest. */
function scores(statuses) {
  const of = ({ evals, best }) => {
    const results = [...evals, ...evals.filter((result) => result.step === best?.step)];
    const cell = (result, metric) =>
      h("span", score(result.metrics[metric], result.spread[metric]), h("small", `step ${number(result.step)}`));
    return new Map(
      results.flatMap((result) =>
        Object.keys(result.metrics).map((metric) => [`${result.name}/${metric}`, cell(result, metric)]),
      ),
    );
  };
  return sideBySide(statuses.map(of)).map((row) => row.map((cell) => cell ?? "–"));
}

/** One path can hold other rows for each run, so inputs are told apart by their hashes too. */
function inputs({ content, facts }) {
  const sizes = {
    "data.train": facts.tokens && `${count(facts.examples, "example")}, ${count(facts.tokens, "token")}, `,
  };
  return Object.entries(content).map(([key, hash]) => [
    `content of ${key}`,
    `${sizes[key] || ""}hash ${hash.slice(0, 8)}`,
  ]);
}

function differences(statuses) {
  // On a server, each run has its uploads in a folder of its own.
  const text = ({ run }, value) =>
    run ? valueText(value).replace(new RegExp(`[^"]*/${run}/`, "g"), "") : valueText(value);
  const values = (status) =>
    flat(status.settings).map(([key, value]) => [key, value == null ? null : text(status, value)]);
  return sideBySide(statuses.map((status) => new Map([...inputs(status), ...values(status)])))
    .filter(([key, ...values]) => key !== "name" && new Set(values.map((value) => value ?? null)).size > 1)
    .map(([key, ...values]) => [h("code.setting", key), ...values.map((value) => h("td.wraps", value ?? "–"))]);
}
