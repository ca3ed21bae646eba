// A run's tabs other than its curves. A panel is `{element, tools, refresh(status, events)}`.

import { get } from "./api.js";
import { empty, fill, h, pill, table } from "./dom.js";
import { clock, flat, moment, number, score, size, valueText } from "./text.js";
import { isFault } from "./timeline.js";

const MOST_EVENTS = 2000;
const MOST_SCORES = 500;

/** A panel that is a function of the data that `pick` takes. */
function drawn(pick, build) {
  const element = h("div");
  const refresh = (...given) => fill(element, pick(...given), () => build(pick(...given)));
  return { element, refresh };
}

const section = (title, content) => h("section.card", h("h2", title), content);

export const scoresPanel = () =>
  drawn(
    ({ evals, best }) => ({ evals, best }),
    ({ evals, best }) => {
      if (!evals.length) return empty("No evals yet.");
      return [...new Set(evals.map((result) => result.name))].map((name) => {
        const results = evals.filter((result) => result.name === name).reverse();
        const metrics = [...new Set(results.flatMap((result) => Object.keys(result.metrics)))];
        const rows = results
          .slice(0, MOST_SCORES)
          .map(({ step, state, message, metrics: values, spread }) => [
            h("span", number(step), step === best?.step && h("span.tag", "best")),
            h("span", pill(state), message && h("pre.bad", message)),
            ...metrics.map((metric) => score(values[metric], spread?.[metric])),
          ]);
        const older = results.length > MOST_SCORES && empty("The CSV has the older results.");
        return section(name, [table(["Step", "State", ...metrics], rows), older]);
      });
    },
  );

export const exportsPanel = () =>
  drawn(
    ({ exports, failed_exports, checkpoints, damaged, best }) => ({
      exports,
      failed_exports,
      checkpoints,
      damaged,
      best,
    }),
    ({ exports, failed_exports, checkpoints, damaged, best }) => {
      const metrics = [...new Set(exports.flatMap((each) => Object.keys(each.metrics)))];
      const made = exports.map((each) => [
        h("span.name", each.name, h("code.path", each.path)),
        ...[each.format, number(each.step), size(each.size)],
        ...metrics.map((metric) => score(each.metrics[metric], each.spread[metric])),
      ]);
      const tags = (each) => [each.step === best?.step && "best", each.milestone && "milestone", each.name];
      const kept = checkpoints.map((each) => [
        h(
          "span",
          number(each.step),
          tags(each).map((tag) => tag && h("span.tag", tag)),
        ),
        size(each.size),
        h("code.path", each.path),
      ]);
      const lost = damaged.map((each) => [number(each.step), h("span.bad", "damaged"), h("code.path", each.path)]);
      return [
        section("Exports", [
          made.length ? table(["Name", "Format", "Step", "Size", ...metrics], made) : empty("No exports yet."),
          failed_exports.map(({ name, message }) => h("pre.notice.failed", `${name} failed: ${message}`)),
        ]),
        section(
          "Checkpoints",
          kept.length + lost.length
            ? table(["Step", "Size", "Folder"], [...kept.reverse(), ...lost])
            : empty("None yet."),
        ),
      ];
    },
  );

export const settingsPanel = () =>
  drawn(
    ({ settings, facts }) => ({ Settings: settings, "Found while running": facts }),
    (trees) =>
      h(
        "div.halves",
        Object.entries(trees).map(([title, tree]) => {
          const rows = flat(tree).filter(([, value]) => value !== null);
          return section(
            title,
            table(
              ["Key", "Value"],
              rows.map(([key, value]) => [h("code", key), h("td.wraps", valueText(value))]),
            ),
          );
        }),
      ),
  );

export function eventsPanel() {
  const element = h("div.card");
  const row = (event) => [
    h("td.quiet", moment(event.time)),
    h(`td.wraps.wide${isFault(event) ? ".bad" : ""}`, event.text),
  ];
  const refresh = (status, events) =>
    fill(element, [status.run_id, events.length], () => [
      table(["Time", "Event"], events.slice(-MOST_EVENTS).reverse().map(row)),
      events.length > MOST_EVENTS && empty("For the older ones, run ", h("code", "outlast events"), "."),
    ]);
  return { element, refresh };
}

export function logsPanel(run, poll) {
  const search = h("input", { type: "search", placeholder: "Filter lines", maxLength: 200, oninput: poll });
  const element = h("div.card.log", { tabIndex: 0 });
  const plain = (text) => text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "");

  async function refresh() {
    const { lines, total } = await get("logs", { run, contains: search.value });
    const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 30;
    fill(element, lines, () => [
      !total && empty(search.value ? "No line matches." : "Nothing has been printed."),
      total > lines.length &&
        empty(`The last ${number(lines.length)} lines. For all, run `, h("code", "outlast logs"), "."),
      lines.map(({ time, source, text }) =>
        h(
          "div.line",
          h("span.quiet", { title: moment(time) }, clock(time)),
          h("span.source", source),
          h("span", plain(text)),
        ),
      ),
    ]);
    if (atEnd) requestAnimationFrame(() => (element.scrollTop = element.scrollHeight));
  }

  return { element, tools: h("div.tools", search), refresh };
}

export function answersPanel(run, poll) {
  const choice = { eval: null, step: null, offset: 0, wrong: false };
  const [element, tools] = [h("div.card"), h("div.tools")];
  let asked;
  const choose = (changes) => (Object.assign(choice, { offset: 0 }, changes), poll());
  const select = (label, options, value, onchange) =>
    h(
      "label.quiet",
      label,
      h(
        "select",
        { onchange },
        options.map((each) => h("option", { selected: each === value }, each)),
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
    fill(tools, [names, steps, name, step], () => [
      select("Eval", names, name, (event) => choose({ eval: event.target.value })),
      select("Step", steps, step, (event) => choose({ step: Number(event.target.value) })),
      h(
        "label.quiet",
        h("input", {
          type: "checkbox",
          checked: choice.wrong,
          onchange: (event) => choose({ wrong: event.target.checked }),
        }),
        "Wrong only",
      ),
    ]);
    const query = { run, eval: name, step, offset: choice.offset, wrong: choice.wrong };
    const version = JSON.stringify([
      query,
      run_id,
      scored.find((result) => result.name === name && result.step === step),
    ]);
    if (version === asked) return;
    const found = await get("answers", query).catch((error) =>
      error.status === 404 ? { total: 0 } : Promise.reject(error),
    );
    asked = version;
    fill(element, version, () =>
      found.total ? answers(found) : empty(choice.wrong ? "No wrong answers." : "This eval stores no rows."),
    );
  }

  function answers({ rows, total, page }) {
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
    const place = `${choice.offset + 1} to ${choice.offset + rows.length} of ${number(total)}`;
    return [
      table(
        keys,
        rows.map((row) => keys.map((key) => cell(row[key], key))),
      ),
      total > page && h("p.more", turn("Previous", choice.offset - page), place, turn("Next", choice.offset + page)),
    ];
  }

  return { element, tools, refresh };
}
