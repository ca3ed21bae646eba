// The list of runs.

import { download, get } from "./api.js";
import { COLORS } from "./curves.js";
import { bar, empty, fill, h, link, pill, table } from "./dom.js";
import { count, moment, number, span } from "./text.js";

const PAGE = 200;
const MOST = 10_000;
const MOST_COMPARED = COLORS.length;
const COLUMNS = [
  ["Run", "name", (run) => h("a.name", { href: link({ run: run.id }), title: run.id }, run.name, alias(run))],
  ["State", "state", (run) => h("span", { title: run.message ?? "" }, pill(run.state))],
  ["Step", "step", (run) => h("span.progress", number(run.step), run.steps ? bar(run.step, run.steps) : null)],
  ["Loss", "loss", (run) => number(run.loss)],
  ["Score", "score", (run) => h("span", number(run.score), h("small", run.score_metric))],
  ["Model", "model", (run) => run.model ?? "–"],
  ["Tokens/s", "tokens_per_second", (run) => number(run.tokens_per_second)],
  ["Time", "used_seconds", (run) => span(run.used_seconds)],
  ["Attempts", "attempts", (run) => number(run.attempts)],
  ["Started", "created", (run) => moment(run.created).slice(0, 16)],
];
const alias = (run) => run.id !== run.name && h("small", run.id);
// These outlive the page, so that coming back from a run finds the list as it was.
const view = { by: "created", rising: false, words: "", limit: PAGE, rows: PAGE, picked: new Set() };

export function listPage(poll) {
  let found = { runs: [], total: 0 };
  const body = h("div.card");
  const more = h("p.more");
  const oninput = (event) => change({ words: event.target.value });
  const search = h("input", {
    type: "search",
    placeholder: "Filter by name, state or model",
    value: view.words,
    oninput,
  });
  const compare = h("button.primary", {
    onclick: () => (location.hash = link([...view.picked].map((id) => ["compare", id]))),
  });
  const csv = h("button", { onclick: () => download("runs.csv", {}, "runs.csv") }, "Download CSV");
  const element = h("div", h("div.heading", h("h1", "Runs"), h("div.tools", search, csv, compare)), body, more);

  function change(changes) {
    Object.assign(view, changes);
    draw();
  }

  function heading([label, by]) {
    const onclick = () => change({ by, rising: view.by !== by || !view.rising });
    const ariaSort = view.by !== by ? null : view.rising ? "ascending" : "descending";
    return h("th", { ariaSort }, h("button.sorts", { onclick }, label));
  }

  function checkbox({ id, created }) {
    const onchange = () => change(void (view.picked.delete(id) || view.picked.add(id)));
    return h("input", {
      type: "checkbox",
      checked: view.picked.has(id),
      disabled: !created,
      ariaLabel: `Compare ${id}`,
      onchange,
    });
  }

  function draw() {
    const words = view.words.toLowerCase().split(/\s+/);
    const textOf = (run) => [run.id, run.name, run.state.replaceAll("_", " "), run.model].join(" ").toLowerCase();
    const matching = found.runs.filter((run) => words.every((word) => textOf(run).includes(word))).sort(inOrder);
    const runs = matching.slice(0, view.rows);
    fill(body, [runs, view.by, view.rising, found.total], () => {
      if (!found.total) return empty("No runs yet. Start one with ", h("code", "outlast run job.yaml"), ".");
      if (!runs.length) return empty("No run matches the filter.");
      const rows = runs.map((run) => [checkbox(run), ...COLUMNS.map(([, , cell]) => cell(run))]);
      return table([h("th.pick"), ...COLUMNS.map(heading)], rows);
    });
    fill(more, [runs.length, matching.length, found.runs.length, found.total], () => [
      found.runs.length < found.total
        ? `Sorting and filtering the newest ${number(found.runs.length)} of ${count(found.total, "run")}.`
        : `${runs.length < found.total ? `${number(runs.length)} of ` : ""}${count(found.total, "run")}`,
      found.runs.length < Math.min(found.total, MOST) && h("button", { onclick: loadAll }, "Load all"),
      runs.length < matching.length && h("button", { onclick: () => change({ rows: view.rows + PAGE }) }, "Show more"),
    ]);
    const picked = view.picked.size;
    compare.textContent =
      picked > MOST_COMPARED ? `Compare at most ${MOST_COMPARED}` : `Compare${picked ? ` ${picked}` : ""}`;
    compare.disabled = picked < 2 || picked > MOST_COMPARED;
  }

  function loadAll(event) {
    Object.assign(event.target, { disabled: true, textContent: "Loading…" });
    view.limit = MOST;
    poll();
  }

  async function refresh() {
    found = await get("runs", { limit: view.limit });
    const ids = new Set(found.runs.map((run) => run.id));
    change({ picked: new Set([...view.picked].filter((id) => ids.has(id))) });
  }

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
