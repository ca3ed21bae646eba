// The list of runs.

import { address, link, remember } from "./address.js";
import { download, get, key } from "./api.js";
import { COLORS } from "./curves.js";
import { bar, empty, fill, h, pill, table } from "./dom.js";
import { count, moment, number, span } from "./text.js";

const PAGE = 200;
const MOST = 10_000;
const FEWEST_FITTED = 8;
const MOST_COMPARED = COLORS.length;
const COLUMNS = [
  ["Run", "name", (run) => h("a.name", { href: link({ run: run.id }), title: run.id }, run.name, alias(run))],
  ["State", "state", (run) => h("span", { title: run.message ?? "" }, pill(run.state), place(run), why(run))],
  [
    "Step",
    "reached_step",
    (run) => h("span.progress", number(run.reached_step), run.steps ? bar(run.reached_step, run.steps) : null),
  ],
  ["Owner", "user", (run) => run.user],
  ["Loss", "loss", (run) => number(run.loss)],
  ["Score", "score", (run) => h("span", number(run.score), h("small", run.score_metric))],
  ["Model", "model", (run) => run.model ?? "–"],
  ["Tokens/s", "tokens_per_second", (run) => number(run.tokens_per_second)],
  ["Time", "used_seconds", (run) => span(run.used_seconds)],
  ["Attempts", "attempts", (run) => number(run.attempts)],
  ["Started", "created", (run) => moment(run.created).slice(0, 16)],
];
const alias = (run) => run.id !== run.name && h("small", run.id);
const place = (run) => run.position && h("span.tag", `#${run.position}`);
const why = ({ state, waiting, message, reached_step, saved_step }) => {
  const unsaved =
    state === "interrupted" &&
    reached_step > saved_step &&
    (saved_step ? `Step ${number(saved_step)} is saved.` : "None is saved.");
  const text = waiting || unsaved || (state !== "completed" && message);
  return text ? h("small.why", { title: text }, text) : null;
};
// These outlive the page, so that coming back from a run finds the list as it was.
const view = { rows: PAGE, picked: new Set(), address: "#" };
export const listAddress = () => view.address;

export function listPage(poll) {
  const query = address();
  const by = COLUMNS.find(([, by]) => by === query.get("sort"))?.[1] ?? "created";
  Object.assign(view, { by, rising: query.has("rising"), words: query.get("filter") ?? "", all: query.has("all") });
  let found = { runs: [], total: 0 };
  const body = h("div.card");
  const more = h("p.more");
  const oninput = (event) => change({ words: event.target.value });
  const search = h("input", {
    type: "search",
    placeholder: "Filter runs",
    value: view.words,
    oninput,
  });
  const compare = h("button.primary", {
    onclick: () => (location.hash = link([...view.picked].map((id) => ["compare", id]))),
  });
  const csv = h("button", { onclick: () => download("runs.csv", {}, "runs.csv") }, "Download CSV");
  const law = h("button", { onclick: () => (location.hash = link({ scaling: 1, filter: view.words })) }, "Scaling");
  const tools = h("div.tools", search, csv, law, compare);
  const element = h("div", h("div.heading", h("h1", "Runs"), tools), body, more);

  function change(changes) {
    Object.assign(view, changes);
    remember({ filter: view.words, sort: view.by !== "created" && view.by, rising: view.rising, all: view.all });
    view.address = location.hash || "#";
    draw();
  }

  function heading([label, by]) {
    const onclick = () => change({ by, rising: view.by !== by || !view.rising });
    const ariaSort = view.by !== by ? null : view.rising ? "ascending" : "descending";
    return h("th", { ariaSort }, h("button.sorts", { onclick }, label));
  }

  function checkbox({ id, state }) {
    const onchange = () => change(void (view.picked.delete(id) || view.picked.add(id)));
    return h("input", {
      type: "checkbox",
      checked: view.picked.has(id),
      disabled: ["not_started", "unreadable"].includes(state),
      ariaLabel: `Compare ${id}`,
      onchange,
    });
  }

  function draw() {
    const words = view.words.toLowerCase().split(/\s+/);
    const textOf = (run) =>
      [run.id, run.name, run.state.replaceAll("_", " "), run.model, run.user].join(" ").toLowerCase();
    const matching = found.runs.filter((run) => words.every((word) => textOf(run).includes(word))).sort(inOrder);
    const runs = matching.slice(0, view.rows);
    fill(body, [runs, view.by, view.rising, found.total, [...view.picked]], () => {
      if (!found.total)
        return empty(
          "No runs yet. Start one with ",
          h("code", `outlast ${key.get() ? "submit" : "run"} job.yaml`),
          ".",
        );
      if (!runs.length) return empty("No run matches the filter.");
      const columns = COLUMNS.filter(([, by]) => by !== "user" || runs[0].user);
      const rows = runs.map((run) => [checkbox(run), ...columns.map(([, , cell]) => cell(run))]);
      return table(
        [h("th.pick"), ...columns.map(heading)],
        rows,
        runs.map((run) => run.id),
      );
    });
    fill(more, [view.all, runs.length, matching.length, found.runs.length, found.total], () => [
      found.runs.length < found.total
        ? `Sorting and filtering the newest ${number(found.runs.length)} of ${count(found.total, "run")}.`
        : `${runs.length < found.total ? `${number(runs.length)} of ` : ""}${count(found.total, "run")}`,
      found.runs.length < Math.min(found.total, MOST) &&
        h(
          "button",
          { disabled: view.all, onclick: () => (change({ all: true }), poll()) },
          view.all ? "Loading…" : "Load all",
        ),
      runs.length < matching.length && h("button", { onclick: () => change({ rows: view.rows + PAGE }) }, "Show more"),
    ]);
    law.hidden = matching.filter((run) => run.state === "completed").length < FEWEST_FITTED;
    const picked = view.picked.size;
    compare.textContent =
      picked > MOST_COMPARED ? `Compare at most ${MOST_COMPARED}` : `Compare${picked ? ` ${picked}` : ""}`;
    compare.disabled = picked < 2 || picked > MOST_COMPARED;
  }

  async function refresh() {
    found = await get("runs", { limit: view.all ? MOST : PAGE });
    const ids = new Set(found.runs.map((run) => run.id));
    view.picked = new Set([...view.picked].filter((id) => ids.has(id)));
    draw();
  }

  view.address = location.hash || "#";
  return { title: "Runs", element, refresh };
}

const collator = new Intl.Collator("en", { numeric: true });

/** Runs with no value come last, whichever the direction. */
function inOrder(one, other) {
  const [a, b] = [one[view.by], other[view.by]];
  if (a == null || b == null) return (a == null) - (b == null);
  const order = typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b);
  return view.rising ? order : -order;
}
