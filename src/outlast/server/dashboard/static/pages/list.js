// The page with the list of runs.

import { addressParams, link, updateAddress } from "../address.js";
import { download, getData, userKey } from "../api.js";
import { emptyNote, h, progressBar, render, statePill, table } from "../dom.js";
import { formatCount, formatDateTime, formatDuration, formatNumber } from "../format.js";
import { COLORS } from "../panels/curves.js";

const PAGE_ROWS = 200;
const MAX_LOADED_RUNS = 10_000;
const MIN_RUNS_FOR_SCALING = 8;
const MAX_COMPARED = COLORS.length;

// `field` is the field of a run by which the column sorts.
const COLUMNS = [
  { label: "Run", field: "name", cell: nameCell },
  { label: "State", field: "state", cell: stateCell },
  { label: "Step", field: "reached_step", cell: stepCell },
  { label: "Owner", field: "user", cell: (run) => run.user },
  { label: "Loss", field: "loss", cell: (run) => formatNumber(run.loss) },
  { label: "Score", field: "score", cell: (run) => h("span", formatNumber(run.score), h("small", run.score_metric)) },
  { label: "Model", field: "model", cell: (run) => run.model ?? "–" },
  { label: "Tokens/s", field: "tokens_per_second", cell: (run) => formatNumber(run.tokens_per_second) },
  { label: "Time", field: "used_seconds", cell: (run) => formatDuration(run.used_seconds) },
  { label: "Attempts", field: "attempts", cell: (run) => formatNumber(run.attempts) },
  { label: "Started", field: "created", cell: (run) => formatDateTime(run.created).slice(0, 16) },
];

// The user's choices outlive the page, so that coming back from a run finds the list as it was.
const view = { shownRows: PAGE_ROWS, pickedIds: new Set(), address: "#" };

/** Return the address of the list as the user last left it. */
export const listAddress = () => view.address;

export function listPage(poll) {
  const params = addressParams();
  view.sortField = COLUMNS.find((column) => column.field === params.get("sort"))?.field ?? "created";
  view.isAscending = params.has("rising");
  view.filter = params.get("filter") ?? "";
  view.loadsAll = params.has("all");
  view.address = location.hash || "#";
  let loaded = { runs: [], total: 0 };

  const body = h("div.card");
  const footer = h("p.more");
  const oninput = (event) => changeView({ filter: event.target.value });
  const search = h("input", { type: "search", placeholder: "Filter runs", value: view.filter, oninput });
  const csvButton = h("button", { onclick: () => download("runs.csv", {}, "runs.csv") }, "Download CSV");
  const scalingButton = h("button", { onclick: () => goTo({ scaling: 1, filter: view.filter }) }, "Scaling");
  const compareButton = h("button.primary", { onclick: () => goTo([...view.pickedIds].map((id) => ["compare", id])) });
  const tools = h("div.tools", search, csvButton, scalingButton, compareButton);
  const element = h("div", h("div.heading", h("h1", "Runs"), tools), body, footer);

  function changeView(changes = {}) {
    Object.assign(view, changes);
    const sort = view.sortField === "created" ? null : view.sortField;
    updateAddress({ filter: view.filter, sort, rising: view.isAscending, all: view.loadsAll });
    view.address = location.hash || "#";
    draw();
  }

  /** Return a column's heading. A click sorts by that column, ascending at first, and then reverses the order. */
  function heading({ label, field }) {
    const onclick = () => changeView({ sortField: field, isAscending: view.sortField !== field || !view.isAscending });
    const direction = view.isAscending ? "ascending" : "descending";
    return h("th", { ariaSort: view.sortField === field ? direction : null }, h("button.sorts", { onclick }, label));
  }

  function compareCheckbox({ id, state }) {
    const onchange = () => {
      if (view.pickedIds.has(id)) view.pickedIds.delete(id);
      else view.pickedIds.add(id);
      changeView();
    };
    const disabled = ["not_started", "unreadable"].includes(state);
    return h("input", {
      type: "checkbox",
      checked: view.pickedIds.has(id),
      disabled,
      ariaLabel: `Compare ${id}`,
      onchange,
    });
  }

  function runsTable(runs) {
    if (!loaded.total) {
      const command = userKey.get() ? "outlast submit job.yaml" : "outlast run job.yaml";
      return emptyNote("No runs yet. Start one with ", h("code", command), ".");
    }
    if (!runs.length) return emptyNote("No run matches the filter.");
    const columns = COLUMNS.filter((column) => column.field !== "user" || runs[0].user);
    const rows = runs.map((run) => [compareCheckbox(run), ...columns.map((column) => column.cell(run))]);
    const ids = runs.map((run) => run.id);
    return table([h("th.pick"), ...columns.map(heading)], rows, ids);
  }

  /** Return the line under the table: how many runs are shown, and buttons to load or show more. */
  function footerContent(shownCount, matchingCount) {
    const total = formatCount(loaded.total, "run");
    let summary = total;
    if (loaded.runs.length < loaded.total)
      summary = `Sorting and filtering the newest ${formatNumber(loaded.runs.length)} of ${total}.`;
    else if (shownCount < loaded.total) summary = `${formatNumber(shownCount)} of ${total}`;
    const loadAll = () => {
      changeView({ loadsAll: true });
      poll();
    };
    const showMore = () => changeView({ shownRows: view.shownRows + PAGE_ROWS });
    const canLoadMore = loaded.runs.length < Math.min(loaded.total, MAX_LOADED_RUNS);
    return [
      summary,
      canLoadMore &&
        h("button", { disabled: view.loadsAll, onclick: loadAll }, view.loadsAll ? "Loading…" : "Load all"),
      shownCount < matchingCount && h("button", { onclick: showMore }, "Show more"),
    ];
  }

  function draw() {
    const matching = loaded.runs.filter(matchesFilter).sort(compareRuns);
    const shown = matching.slice(0, view.shownRows);
    render(body, [shown, view.sortField, view.isAscending, loaded.total, [...view.pickedIds]], () => runsTable(shown));
    const counts = [view.loadsAll, shown.length, matching.length, loaded.runs.length, loaded.total];
    render(footer, counts, () => footerContent(shown.length, matching.length));
    scalingButton.hidden = matching.filter((run) => run.state === "completed").length < MIN_RUNS_FOR_SCALING;
    const pickedCount = view.pickedIds.size;
    compareButton.textContent = compareLabel(pickedCount);
    compareButton.disabled = pickedCount < 2 || pickedCount > MAX_COMPARED;
  }

  async function refresh() {
    loaded = await getData("runs", { limit: view.loadsAll ? MAX_LOADED_RUNS : PAGE_ROWS });
    const ids = new Set(loaded.runs.map((run) => run.id));
    view.pickedIds = new Set([...view.pickedIds].filter((id) => ids.has(id)));
    draw();
  }

  return { title: "Runs", element, refresh };
}

function goTo(params) {
  location.hash = link(params);
}

function compareLabel(pickedCount) {
  if (pickedCount > MAX_COMPARED) return `Compare at most ${MAX_COMPARED}`;
  return pickedCount ? `Compare ${pickedCount}` : "Compare";
}

function nameCell(run) {
  return h(
    "a.name",
    { href: link({ run: run.id }), title: run.id },
    run.name,
    run.id !== run.name && h("small", run.id),
  );
}

function stepCell(run) {
  return h(
    "span.progress",
    formatNumber(run.reached_step),
    run.steps ? progressBar(run.reached_step, run.steps) : null,
  );
}

function stateCell(run) {
  const queuePosition = run.position && h("span.tag", `#${run.position}`);
  const reason = reasonForState(run);
  return h(
    "span",
    { title: run.message ?? "" },
    statePill(run.state),
    queuePosition,
    reason ? h("small.why", { title: reason }, reason) : null,
  );
}

/** Return what a run waits for, how much of an interrupted run is saved, or why a run ended early. */
function reasonForState({ state, waiting, message, reached_step, saved_step }) {
  if (waiting) return waiting;
  if (state === "interrupted" && reached_step > saved_step) {
    return saved_step ? `Step ${formatNumber(saved_step)} is saved.` : "None is saved.";
  }
  return state === "completed" ? null : message;
}

/** Return whether every word of the filter is in the run's id, name, state, model or owner. */
function matchesFilter(run) {
  const text = [run.id, run.name, run.state.replaceAll("_", " "), run.model, run.user].join(" ").toLowerCase();
  const words = view.filter.toLowerCase().split(/\s+/);
  return words.every((word) => text.includes(word));
}

const collator = new Intl.Collator("en", { numeric: true });

/** Order two runs by the chosen column. Runs with no value there come last, whichever the direction. */
function compareRuns(one, other) {
  const a = one[view.sortField];
  const b = other[view.sortField];
  if (a == null || b == null) return (a == null) - (b == null);
  const order = typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b);
  return view.isAscending ? order : -order;
}
