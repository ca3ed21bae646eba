// A run's tabs other than its curves. A panel is `{element, tools, refresh(status, events)}`.

import { address, remember } from "./address.js";
import { get } from "./api.js";
import { empty, fill, h, pill, section, table } from "./dom.js";
import { exportButton } from "./team.js";
import { clock, flat, moment, number, score, size, valueText } from "./text.js";
import { isFault } from "./timeline.js";

const MOST_EVENTS = 2000;
const MOST_HELD_LINES = 8000;
const MOST_SCORES = 500;

/** A panel that is a function of the data that `pick` takes. */
function drawn(pick, build) {
  const element = h("div");
  const refresh = (...given) => fill(element, pick(...given), () => build(pick(...given)));
  return { element, refresh };
}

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
            ...metrics.map((metric) => score(values[metric] === null ? "NaN" : values[metric], spread?.[metric])),
          ]);
        const older = results.length > MOST_SCORES && empty("The CSV has the older results.");
        return section(name, [
          table(
            ["Step", "State", ...metrics],
            rows,
            results.map(({ step }) => step),
          ),
          older,
        ]);
      });
    },
  );

export const exportsPanel = () =>
  drawn(
    ({ exports, checkpoints, damaged, best, freed, run }) => ({ exports, checkpoints, damaged, best, freed, run }),
    ({ exports, checkpoints, damaged, best, freed, run }) => {
      const metrics = [...new Set(exports.flatMap((each) => Object.keys(each.metrics)))];
      const made = exports.map((each) => [
        h("span.name", each.name, !run && h("code.path", each.path)),
        ...(run ? [exportButton(run, each.name)] : []),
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
        section(
          "Exports",
          made.length
            ? table(["Name", ...(run ? [""] : []), "Format", "Step", "Size", ...metrics], made)
            : empty("No exports yet."),
        ),
        section(
          "Checkpoints",
          kept.length + lost.length
            ? table(["Step", "Size", "Folder"], [...kept.reverse(), ...lost])
            : empty(freed ? "They have been freed." : "None yet."),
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
    h("td.quiet", moment(event.happened)),
    h(`td.wraps.wide${isFault(event) ? ".bad" : ""}`, event.text),
  ];
  const newestFirst = (events) => {
    const sorted = events.toSorted((a, b) => b.happened - a.happened || b.number - a.number);
    return table(
      ["Time", "Event"],
      sorted.map(row),
      sorted.map((event) => event.number),
    );
  };
  const refresh = (status, events) =>
    fill(element, [status.run_id, events.length], () => [
      events.length ? newestFirst(events.slice(-MOST_EVENTS)) : empty("No events."),
      events.length > MOST_EVENTS && empty("For the older ones, run ", h("code", "outlast events"), "."),
    ]);
  return { element, refresh };
}

export function logsPanel(run, poll) {
  const oninput = () => (remember({ lines: search.value }), poll());
  const value = address().get("lines")?.slice(0, 200) ?? "";
  const search = h("input", { type: "search", placeholder: "Filter lines", maxLength: 200, value, oninput });
  const element = h("div.card.log", { tabIndex: 0 });
  const plain = (text) => text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "");
  let [shown, filter] = [[], null];

  async function refresh() {
    const { lines, total } = await get("logs", { run, contains: search.value });
    const isSelected = !getSelection().isCollapsed && element.contains(getSelection().anchorNode);
    const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 30;
    // The oldest lines leave as new ones come, and a reader who has scrolled back may be among them.
    if (filter === search.value && (isSelected || !atEnd) && lines.length) {
      const older = shown.filter((line) => line.number < Math.min(lines[0].number, lines.at(-1).number));
      shown = older.length < MOST_HELD_LINES ? [...older, ...lines] : shown;
    } else shown = lines;
    filter = search.value;
    fill(element, [shown, filter], () => [
      !total && empty(search.value ? "No line matches." : "Nothing has been printed."),
      total > shown.length &&
        empty(`${number(shown.length)} of ${number(total)} lines. For all, run `, h("code", "outlast logs"), "."),
      shown.map(({ time, source, text, number: key }) =>
        h(
          "div.line",
          { key },
          h("span.quiet", { title: moment(time) }, clock(time)),
          h("span.source", source),
          h("span", plain(text)),
        ),
      ),
    ]);
    if (atEnd && !isSelected) requestAnimationFrame(() => (element.scrollTop = element.scrollHeight));
  }

  return { element, tools: h("div.tools", search), refresh };
}
