// The page with the list of runs.

import { attempt } from "../actions.js";
import { addressParams, link, updateAddress } from "../address.js";
import { download, getData, userKey } from "../api.js";
import { emptyNote, h, progressBar, render, statePill, table } from "../dom.js";
import { formatCount, formatDateTime, formatDuration, formatNumber } from "../format.js";
import { COLORS } from "../panels/curves.js";

const PAGE_ROWS = 200;
const MAX_LOADED_RUNS = 10_000;
const MAX_FILTER_LENGTH = 200;
const MIN_RUNS_FOR_SCALING = 8;
const MAX_COMPARED = COLORS.length;

// `field` is the field of a run by which the column sorts.
const COLUMNS = [
  { label: "Run", field: "name", cell: nameCell },
  { label: "State", field: "state", cell: stateCell },
  { label: "Step", field: "reached_step", cell: stepCell },
  { label: "Owner", field: "user", cell: (run) => h("td.breaks", run.user) },
  { label: "Loss", field: "loss", cell: (run) => formatNumber(run.loss) },
  { label: "Score", field: "score", cell: scoreCell },
  { label: "Model", field: "model", cell: (run) => h("td.breaks", run.model ?? "–") },
  { label: "Tokens/s", field: "tokens_per_second", cell: (run) => formatNumber(run.tokens_per_second) },
  { label: "Time", field: "used_seconds", cell: (run) => formatDuration(run.used_seconds) },
  { label: "Attempts", field: "attempts", cell: (run) => formatNumber(run.attempts) },
  { label: "Started", field: "created", cell: startCell },
];

// The user's choices outlive the page, so that coming back from a run finds the list as it was.
const view = { shownRows: PAGE_ROWS, pickedIds: new Set(), address: "#" };

/** Return the address of the list as the user last left it. */
export const listAddress = () => view.address;

/** Return what the server needs in order to choose and sort the runs, for the table and for the CSV alike. */
const query = () => ({ filter: view.filter, sort: view.sortField, rising: view.isAscending });

export function listPage(poll) {
  const params = addressParams();
  view.sortField = COLUMNS.find((column) => column.field === params.get("sort"))?.field ?? "created";
  view.isAscending = params.has("rising");
  view.filter = params.get("filter")?.slice(0, MAX_FILTER_LENGTH) ?? "";
  view.address = location.hash || "#";
  let loaded = { runs: [], matching: 0, total: 0 };

  const body = h("div.card.runs");
  const footer = h("p.more");
  const oninput = (event) => changeView({ filter: event.target.value });
  const search = h("input", {
    type: "search",
    placeholder: "Filter runs",
    maxLength: MAX_FILTER_LENGTH,
    value: view.filter,
    oninput,
  });
  const downloadCsv = () => attempt("The request for the CSV", () => download("runs.csv", query(), "runs.csv"));
  const csvButton = h("button", { onclick: downloadCsv }, "Download CSV");
  const scalingButton = h("button", { onclick: () => goTo({ scaling: 1, filter: view.filter }) }, "Scaling");
  const compareButton = h("button.primary", { onclick: () => goTo([...view.pickedIds].map((id) => ["compare", id])) });
  const tools = h("div.tools", search, csvButton, scalingButton, compareButton);
  const element = h("div", h("div.heading", h("h1", "Runs"), tools), body, footer);

  function changeView(changes) {
    Object.assign(view, changes);
    const sort = view.sortField === "created" ? null : view.sortField;
    updateAddress({ filter: view.filter, sort, rising: view.isAscending });
    view.address = location.hash || "#";
    poll();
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
      draw();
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

  /** Return the line under the table: how many runs are shown, and a button to show more. */
  function footerContent({ runs, matching, total }) {
    let summary = formatCount(total, "run");
    if (matching < total) summary = `${formatNumber(matching)} of ${summary}`;
    if (runs.length < matching) summary = `${summary}, of which ${formatNumber(runs.length)} are shown`;
    if (total > MAX_LOADED_RUNS) summary += `. Only the newest ${formatNumber(MAX_LOADED_RUNS)} are searched.`;
    const showMore = () => changeView({ shownRows: Math.min(view.shownRows + PAGE_ROWS, MAX_LOADED_RUNS) });
    const hasMore = runs.length < Math.min(matching, MAX_LOADED_RUNS);
    return [summary, hasMore && h("button", { onclick: showMore }, "Show more")];
  }

  function draw() {
    const { runs, matching, total } = loaded;
    render(body, [runs, view.sortField, view.isAscending, total, [...view.pickedIds]], () => runsTable(runs));
    render(footer, [runs.length, matching, total], () => footerContent(loaded));
    scalingButton.hidden = runs.filter((run) => run.state === "completed").length < MIN_RUNS_FOR_SCALING;
    const pickedCount = view.pickedIds.size;
    compareButton.textContent = compareLabel(pickedCount);
    compareButton.disabled = pickedCount < 2 || pickedCount > MAX_COMPARED;
  }

  async function refresh() {
    const asked = query();
    const answer = await getData("runs", { ...asked, limit: view.shownRows });
    if (JSON.stringify(asked) !== JSON.stringify(query())) return; // The refresh for the new view follows at once.
    loaded = answer;
    if (loaded.runs.length === loaded.total) {
      // Only the whole list shows that a ticked run has gone.
      const ids = new Set(loaded.runs.map((run) => run.id));
      view.pickedIds = new Set([...view.pickedIds].filter((id) => ids.has(id)));
    }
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

function scoreCell({ score, score_metric: metric, score_step: step }) {
  const origin = metric && [h("small.below", metric), step > 0 && h("small.below", `step ${formatNumber(step)}`)];
  return h("span", formatNumber(score), origin);
}

function startCell(run) {
  const [date, time] = formatDateTime(run.created).split(" ");
  return h("span", date, time && h("small.below", time.slice(0, 5)));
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
