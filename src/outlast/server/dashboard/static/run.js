// One run.

import { address, remember } from "./address.js";
import { answersPanel } from "./answers.js";
import { download, get } from "./api.js";
import { curvesPanel } from "./curves.js";
import { bar, fill, h, pill } from "./dom.js";
import { eventsPanel, exportsPanel, logsPanel, scoresPanel, settingsPanel } from "./panels.js";
import { rolloutsPanel } from "./rollouts.js";
import { runActions } from "./team.js";
import { count, number, short, size, span } from "./text.js";
import { timeline } from "./timeline.js";

export function runPage(id, poll) {
  const curves = curvesPanel(poll);
  const panels = new Map([
    ["Curves", { ...curves, refresh: (status) => curves.refresh([{ id, status }]) }],
    ["Scores", scoresPanel()],
    ["Answers", answersPanel(id, poll)],
    ["Rollouts", rolloutsPanel(id, poll)],
    ["Logs", logsPanel(id, poll)],
    ["Events", eventsPanel()],
    ["Exports", exportsPanel()],
    ["Settings", settingsPanel()],
  ]);
  const [title, notices, tiles, lanes] = [h("div.title"), h("div"), h("div.card.tiles"), h("div.card.timeline")];
  const [tabs, tools, body] = [h("div.tabs", { role: "tablist" }), h("div"), h("div", { role: "tabpanel" })];
  const csv = h("button", { onclick: () => download("metrics.csv", { run: id }, `${id}.csv`) }, "Download CSV");
  const actions = runActions(id, poll);
  const heading = h("div.heading", title, h("div.tools", actions.buttons, csv));
  const element = h("div", heading, actions.refusal, notices, tiles, lanes, h("div.tabbed", tabs, tools), body);
  let tab, runId, updated;
  let events = [];

  function show(name) {
    tab = name;
    for (const button of tabs.children) button.ariaSelected = String(button.textContent === tab);
    tools.replaceChildren(panels.get(tab).tools ?? "");
    body.replaceChildren(panels.get(tab).element);
  }

  for (const name of panels.keys()) {
    const onclick = () => (remember({ tab: name }), show(name), poll());
    tabs.append(h("button", { role: "tab", onclick }, name));
  }
  show(panels.has(address().get("tab")) ? address().get("tab") : "Curves");

  async function refreshEvents(status) {
    if (status.run_id !== runId) [runId, events] = [status.run_id, []];
    if (status.updated === updated) return;
    events = events.concat(await get("events", { run: id, after: events.length }));
    updated = status.updated;
  }

  async function refresh() {
    const status = await get("status", { run: id });
    const panel = panels.get(tab);
    const told = refreshEvents(status);
    await Promise.all([
      told,
      tab === "Events" ? told.then(() => panel.refresh(status, events)) : panel.refresh(status),
    ]);
    const [facts, notes] = [factsOf(status), noticesOf(status)];
    actions.refresh(status);
    [...tabs.children].find((button) => button.textContent === "Rollouts").hidden = !("reward" in status.latest);
    fill(title, [status.name, status.state, status.position, facts], () => [
      h("h1", status.name, pill(status.state), status.position && h("span.tag", `#${status.position} in the queue`)),
      h("p.quiet", facts),
    ]);
    fill(notices, notes, () => notes.map(([kind, text]) => h(`pre.notice.${kind}`, text)));
    tiles.hidden = lanes.hidden = csv.hidden = !events.length;
    fill(tiles, [status.updated, status.state], () => tilesOf(status));
    fill(lanes, [status.updated, status.state, events.length], () => events.length > 0 && timeline(status, events));
  }

  return { title: id, element, refresh, close: curves.close };
}

function factsOf({ settings: { model, entrypoint }, facts, parent, user, reserved_seconds, charged_seconds }) {
  const trained = facts.trained_parameters && facts.trained_parameters !== facts.parameters;
  const parts = [
    user && `by ${user}`,
    model?.pretrained ?? (model ? `${model.architecture.model_type} from scratch` : entrypoint.split("/").at(-1)),
    facts.parameters &&
      `${short(facts.parameters)} parameters${trained ? `, ${short(facts.trained_parameters)} trained` : ""}`,
    facts.precision,
    facts.ranks && count(facts.ranks, "rank"),
    facts.peak_memory && `${size(facts.peak_memory)} peak memory`,
    parent && `branch of ${parent.run.split("/").at(-1)} at step ${number(parent.step)}`,
    reserved_seconds && `${span(reserved_seconds)} reserved`,
    charged_seconds && `${span(charged_seconds)} charged`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function noticesOf({ state, message, waiting, notes }) {
  return [[state, message], [state, waiting], ...notes.map((text) => ["stopped", text])].filter(([, text]) => text);
}

function tilesOf({
  reached_step: step,
  saved_step,
  steps,
  latest,
  best,
  speed,
  used_seconds,
  time,
  settings,
  attempts,
}) {
  const tile = (label, value, detail) => h("div.tile", h("span.quiet", label), h("b", value), h("small", detail));
  const left = speed.seconds_left && `${span(speed.seconds_left)} left`;
  const budget = settings.budget.time && `budget ${settings.budget.time}`;
  const pace =
    speed.step_seconds &&
    (speed.step_seconds < 1
      ? `${number(1 / speed.step_seconds)} steps/s`
      : `${span(speed.step_seconds).replace(" ", "")} a step`);
  const lost = time.lost + time.restarts;
  return [
    tile(
      "Step",
      [number(step), steps && h("span.quiet", ` / ${number(steps)}`)],
      [
        steps && bar(step, steps),
        saved_step < step && (saved_step ? `step ${number(saved_step)} is saved` : "none is saved"),
      ],
    ),
    "loss" in latest &&
      tile(
        "Loss",
        number(latest.loss ?? "NaN"),
        typeof latest.tokens === "number" && `after ${short(latest.tokens)} tokens`,
      ),
    "reward" in latest && tile("Reward", number(latest.reward)),
    best && tile(`Best ${best.metric}`, number(best.value), `at step ${number(best.step)}`),
    speed.tokens_per_second
      ? tile("Tokens/s", number(speed.tokens_per_second), pace)
      : pace && tile("Speed", pace.split(" ")[0], pace.replace(/^\S+ /, "")),
    tile(
      "Training time",
      span(used_seconds),
      [left, budget, time.data >= 0.05 && `${span(time.data)} waiting for data`].filter(Boolean).join(" · "),
    ),
    time.goodput != null &&
      tile(
        "Goodput",
        `${(100 * time.goodput).toFixed(1)}%`,
        count(attempts.length, "attempt") + (lost >= 0.05 ? `, ${span(lost)} lost` : ""),
      ),
  ];
}
