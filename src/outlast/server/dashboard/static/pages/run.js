// The page of one run: its headline figures, its timeline, and a tab for each panel.
//
// A panel is `{element, tools, refresh(status, events)}`. `tools` is optional, and is shown beside the tabs.

import { attempt } from "../actions.js";
import { addressParams, updateAddress } from "../address.js";
import { download, getData } from "../api.js";
import { h, progressBar, render, statePill } from "../dom.js";
import { formatBytes, formatCompact, formatCount, formatDuration, formatNumber, scoreParts } from "../format.js";
import { answersPanel } from "../panels/answers.js";
import { auditPanel } from "../panels/audit.js";
import { curvesPanel } from "../panels/curves.js";
import { logsPanel } from "../panels/logs.js";
import { resultsPanel } from "../panels/results.js";
import { rolloutsPanel } from "../panels/rollouts.js";
import { eventsPanel, exportsPanel, scoresPanel, settingsPanel } from "../panels/tables.js";
import { runActions } from "../team.js";
import { timeline } from "../timeline.js";

// The state whose colour each outcome of a verdict takes.
const VERDICT_STYLES = { better: "completed", worse: "failed", unclear: "stopped", unfair: "stopped" };

export function runPage(id, poll) {
  const curves = curvesPanel(poll);
  let results = { verdicts: [], classifiers: [], drift: [] };
  const panels = new Map([
    ["Results", resultsPanel(id, () => results)],
    ["Curves", { ...curves, refresh: (status) => curves.refresh([{ id, status }]) }],
    ["Scores", scoresPanel()],
    ["Answers", answersPanel(id, poll)],
    ["Audit", auditPanel(id)],
    ["Rollouts", rolloutsPanel(id, poll)],
    ["Logs", logsPanel(id, poll)],
    ["Events", eventsPanel()],
    ["Exports", exportsPanel()],
    ["Settings", settingsPanel()],
  ]);
  const title = h("div.title");
  const notices = h("div");
  const verdict = h("div");
  const tiles = h("div.card.tiles");
  const timelineCard = h("div.card.timeline");
  const tabs = h("div.tabs", { role: "tablist" });
  const panelTools = h("div");
  const panelBody = h("div", { role: "tabpanel" });
  const downloadCsv = () => attempt("The request for the CSV", () => download("metrics.csv", { run: id }, `${id}.csv`));
  const csvButton = h("button", { onclick: downloadCsv }, "Download CSV");
  const actions = runActions(id, poll);
  const heading = h("div.heading", title, h("div.tools", actions.buttons, csvButton));
  const element = h(
    "div",
    heading,
    verdict,
    notices,
    tiles,
    timelineCard,
    h("div.tabbed", tabs, panelTools),
    panelBody,
  );
  let currentTab;
  let events = [];
  let eventsRunId;
  let eventsUpdated;

  function showTab(name) {
    currentTab = name;
    for (const button of tabs.children) button.ariaSelected = String(button.textContent === name);
    panelTools.replaceChildren(panels.get(name).tools ?? "");
    panelBody.replaceChildren(panels.get(name).element);
  }

  for (const name of panels.keys()) {
    const onclick = () => {
      updateAddress({ tab: name });
      showTab(name);
      poll();
    };
    tabs.append(h("button", { role: "tab", onclick }, name));
  }
  const requestedTab = addressParams().get("tab");
  showTab(panels.has(requestedTab) ? requestedTab : "Curves");

  /** Fetch the events that are new. If the folder now holds another run, begin again from its first event. */
  async function refreshEvents(status) {
    if (status.run_id !== eventsRunId) {
      eventsRunId = status.run_id;
      events = [];
    }
    if (status.updated === eventsUpdated) return;
    events = events.concat(await getData("events", { run: id, after: events.length }));
    eventsUpdated = status.updated;
  }

  /** Fetch what the stored rows say of the model to ship, if an eval has finished or that model has changed. */
  async function refreshResults({ run_id, evals, best, saved_step, eval_hashes }) {
    const finished = evals.filter((result) => result.state === "completed").map((result) => result.time);
    const version = JSON.stringify([run_id, finished, best?.step ?? saved_step, eval_hashes]);
    if (version === results.version) return;
    results = { ...(await getData("results", { run: id })), version };
  }

  async function refresh() {
    const status = await getData("status", { run: id });
    await refreshResults(status);
    // A finished run with a verdict opens at its results, unless the address asks for something else.
    const isFirstLook = !element.isConnected && addressParams().size === 1;
    if (isFirstLook && status.state === "completed" && results.verdicts.length) showTab("Results");
    const panel = panels.get(currentTab);
    if (currentTab === "Events") {
      await refreshEvents(status);
      panel.refresh(status, events);
    } else {
      await Promise.all([refreshEvents(status), panel.refresh(status)]);
    }
    actions.refresh(status);
    const { verdicts, classifiers, drift } = results;
    const isEmpty = {
      Results: !(verdicts.length || classifiers.length || drift.length),
      Audit: !status.has_audit && (status.run || !classifiers.length),
      Rollouts: !status.has_rollouts,
    };
    for (const button of tabs.children) button.hidden = Boolean(isEmpty[button.textContent]);
    render(verdict, verdicts[0] ?? null, () => verdicts[0] && verdictLine(verdicts[0]));
    const subtitle = subtitleOf(status);
    render(title, [status.name, status.state, status.position, subtitle], () => [
      h(
        "h1",
        status.name,
        statePill(status.state),
        status.position && h("span.tag", `#${status.position} in the queue`),
      ),
      h("p.quiet", subtitle),
    ]);
    const notes = noticesOf(status, results.problem);
    render(notices, notes, () => notes.map(({ style, text }) => h(`pre.notice.${style}`, text)));
    for (const part of [tiles, timelineCard, csvButton]) part.hidden = !events.length;
    render(tiles, [status.updated, status.state, status.settings.budget], () => tilesOf(status));
    render(
      timelineCard,
      [status.updated, status.state, events.length],
      () => events.length > 0 && timeline(status, events),
    );
  }

  return { title: id, element, refresh, close: curves.close };
}

/** Return the line under a run's name: its owner, model, size, precision, ranks, memory, parent and charges. */
function subtitleOf({ settings, facts, parent, user, reserved_seconds, charged_seconds }) {
  const parts = [
    user && `by ${user}`,
    modelName(settings),
    facts.parameters && parametersText(facts),
    facts.precision,
    facts.ranks && formatCount(facts.ranks, "rank"),
    facts.peak_memory && `${formatBytes(facts.peak_memory)} peak memory`,
    parent && `branch of ${parent.run.split("/").at(-1)} at step ${formatNumber(parent.step)}`,
    reserved_seconds && `budget ${settings.budget.time}`,
    reserved_seconds && `${formatDuration(reserved_seconds)} reserved`,
    charged_seconds && `${formatDuration(charged_seconds)} charged`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function modelName({ model, entrypoint }) {
  if (!model) return entrypoint.split("/").at(-1);
  return model.pretrained ?? `${model.architecture.model_type} from scratch`;
}

function parametersText({ parameters, trained_parameters: trained }) {
  const total = `${formatCompact(parameters)} parameters`;
  return trained && trained !== parameters ? `${total}, ${formatCompact(trained)} trained` : total;
}

/** Return the messages to show above a run's figures. Each has the `style` of a state, which gives its colour. */
function noticesOf({ state, message, waiting, notes }, damage) {
  const notices = [
    { style: state, text: message },
    { style: state, text: waiting },
    { style: "failed", text: damage },
    ...notes.map((text) => ({ style: "stopped", text })),
  ];
  return notices.filter((notice) => notice.text);
}

const verdictLine = ({ outcome, sentence }) => h(`p.verdict.${VERDICT_STYLES[outcome]}`, sentence);

const tile = (label, value, detail) => h("div.tile", h("span.quiet", label), h("b", value), h("small", detail));

/** Return the tiles with a run's headline figures. A figure that the run does not have is left out. */
function tilesOf(status) {
  const { latest, best, quoted } = status;
  const isBestQuoted = quoted && best?.metric === `${quoted.eval}/${quoted.metric}`;
  const tokensSoFar = typeof latest.tokens === "number" && `after ${formatCompact(latest.tokens)} tokens`;
  return [
    quoted && quotedTile(quoted),
    stepTile(status),
    "loss" in latest && tile("Loss", formatNumber(latest.loss ?? "NaN"), tokensSoFar),
    "reward" in latest && tile("Reward", formatNumber(latest.reward)),
    best &&
      !isBestQuoted &&
      tile(`Best ${best.metric}`, formatNumber(best.value), `at step ${formatNumber(best.step)}`),
    speedTile(status.speed),
    timeTile(status),
    goodputTile(status),
  ];
}

/** Return the tile with the score to quote, its 95% interval, and the rows and the step that it is of. */
function quotedTile(quoted) {
  const { value, range } = scoreParts(quoted.value ?? "NaN", quoted);
  const rows = formatCount(quoted.rows, quoted.split === "own" ? "row" : `${quoted.split} row`);
  const details = [range && h("span.below", range), `${rows}, step ${formatNumber(quoted.step)}`];
  return tile(`${quoted.eval}/${quoted.metric}`, value, details);
}

function stepTile({ reached_step: step, saved_step: savedStep, steps }) {
  const saved = savedStep ? `step ${formatNumber(savedStep)} is saved` : "none is saved";
  const value = [formatNumber(step), steps && h("span.quiet", ` / ${formatNumber(steps)}`)];
  return tile("Step", value, [steps && progressBar(step, steps), savedStep < step && saved]);
}

/** Return a tile with tokens a second, or else with the pace of the steps, or null if neither is known. */
function speedTile({ tokens_per_second: tokensPerSecond, step_seconds: stepSeconds }) {
  let pace = null;
  if (stepSeconds >= 1) pace = { amount: formatDuration(stepSeconds).replace(" ", ""), unit: "a step" };
  else if (stepSeconds) pace = { amount: formatNumber(1 / stepSeconds), unit: "steps/s" };
  if (tokensPerSecond) return tile("Tokens/s", formatNumber(tokensPerSecond), pace && `${pace.amount} ${pace.unit}`);
  return pace && tile("Speed", pace.amount, pace.unit);
}

function timeTile({ used_seconds, speed, settings, time }) {
  const details = [
    speed.seconds_left && `${formatDuration(speed.seconds_left)} left`,
    settings.budget.time && `budget ${settings.budget.time}`,
    time.data >= 0.05 && `${formatDuration(time.data)} waiting for data`,
  ];
  return tile("Training time", formatDuration(used_seconds), details.filter(Boolean).join(" · "));
}

function goodputTile({ time, attempts }) {
  if (time.goodput == null) return null;
  const lostSeconds = time.lost + time.restarts;
  const lost = lostSeconds >= 0.05 ? `, ${formatDuration(lostSeconds)} lost` : "";
  return tile("Goodput", `${(100 * time.goodput).toFixed(1)}%`, formatCount(attempts.length, "attempt") + lost);
}
