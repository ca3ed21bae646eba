// A run's attempts, checkpoints, evals and faults, drawn against the wall clock.

import { h } from "./dom.js";
import { formatClock, formatCount, formatDateTime, formatDuration } from "./format.js";

const FAULT_OUTCOMES = ["preempted", "failed", "hung", "lost"];
const MAX_MARKS_ACROSS = 400;
const LONGEST_PAUSE_SHARE = 0.08;
const LEGEND = {
  "checkpoint.best": "best",
  "checkpoint.kept": "kept",
  "checkpoint.retired": "retired",
  eval: "eval",
  export: "export",
};

/** Return whether an event is a damaged checkpoint, or an attempt or a try that ended badly. */
export function isFault(event) {
  return event.kind === "CheckpointDamaged" || (FAULT_OUTCOMES.includes(event.outcome) && event.kind.endsWith("Ended"));
}

/** Return the timeline's elements: a label and a lane for each kind of event, and then its legend. */
export function timeline(status, journalEvents) {
  const events = journalEvents.toSorted((a, b) => a.happened - b.happened);
  const start = events[0].happened;
  const end = Math.max(status.updated, events.at(-1).happened);
  const { positionOf, pauses } = timeScale(events, end);
  const percent = (share) => `${100 * share}%`;
  const spanStyle = (from, to) => ({
    left: percent(positionOf(from)),
    width: percent(positionOf(to) - positionOf(from)),
  });

  const attemptBars = status.attempts.map(({ number, outcome, started, last_seen, resumes, step, message }) => {
    const until = outcome === "running" ? end : last_seen;
    const steps = step > resumes ? `steps ${resumes + 1} to ${step}` : "no step";
    const title = [`Attempt ${number}, ${outcome}`, `${steps}, ${formatDuration(until - started)}`, message].join("\n");
    return h(`span.attempt.${outcome}`, { title, style: spanStyle(started, until) }, h("b", number), outcome);
  });
  const pauseBars = pauses.map(([from, to]) =>
    h("span.pause", { style: spanStyle(from, to) }, formatDuration(to - from)),
  );

  /** Return a mark for each wanted event. Of marks that would hide each other, only the last is drawn. */
  function marks(isWanted, classOf) {
    const eventByPlace = new Map();
    for (const event of [...events, ...unrecordedLosses(status)].filter(isWanted)) {
      eventByPlace.set(`${Math.round(positionOf(event.happened) * MAX_MARKS_ACROSS)} ${classOf(event)}`, event);
    }
    return [...eventByPlace.values()].map((event) => {
      const title = `${formatDateTime(event.happened)}\n${event.text}`;
      return h(`span.mark.${classOf(event)}`, { title, style: { left: percent(positionOf(event.happened)) } });
    });
  }

  const keptSteps = new Set(status.checkpoints.map((checkpoint) => checkpoint.step));
  const checkpointClass = ({ step }) => {
    if (step === status.best?.step) return "checkpoint.best";
    return keptSteps.has(step) ? "checkpoint.kept" : "checkpoint.retired";
  };
  const isCompletedTry = (event) => event.kind === "TryEnded" && event.outcome === "completed";
  const lanes = {
    Attempts: [attemptBars, pauseBars],
    Checkpoints: marks((event) => event.kind === "CheckpointCommitted", checkpointClass),
    "Evals, exports": marks(isCompletedTry, (event) => (event.text.startsWith("export") ? "export" : "eval")),
    Faults: marks(isFault, (event) => `fault.${event.outcome ?? "failed"}`),
  };
  const legendItems = Object.entries(LEGEND).map(([markClass, label]) => h("span", h(`span.mark.${markClass}`), label));
  const endsOnSameDay = formatDateTime(end).slice(0, 10) === formatDateTime(start).slice(0, 10);
  const endText = endsOnSameDay ? formatClock(end) : formatDateTime(end);
  return [
    Object.entries(lanes).map(([name, items]) => [h("span.quiet", name), h("div.lane", { ariaLabel: name }, items)]),
    h("div.ends.quiet", h("span", formatDateTime(start)), h("span.legend", legendItems), h("span", endText)),
  ];
}

/** Return an event for each attempt that is known to be lost. The journal has it only once the run continues. */
function unrecordedLosses({ attempts }) {
  return attempts
    .filter(({ outcome, ended }) => outcome === "lost" && !ended)
    .map(({ number, message, last_seen, lost_steps }) => {
      const text = `attempt ${number} lost: ${message} (${formatCount(lost_steps, "step")} lost)`;
      return { kind: "AttemptEnded", outcome: "lost", happened: last_seen, text };
    });
}

/**
 * Return `positionOf`, which maps a time to a share of the timeline's width, and the `pauses` that it shortens.
 * A pause is a long wait between two commands. At its true length it would leave no room for the rest.
 */
function timeScale(events, end) {
  const waits = [];
  for (let index = 1; index < events.length; index++) {
    const previous = events[index - 1];
    const event = events[index];
    if (["Claimed", "Queued"].includes(event.kind) || previous.kind === "RunEnded")
      waits.push([previous.happened, event.happened]);
  }
  const start = events[0].happened;
  const waitedSeconds = waits.reduce((sum, [from, to]) => sum + to - from, 0);
  const longestDrawn = LONGEST_PAUSE_SHARE * (end - start - waitedSeconds);
  const pauses = waits.filter(([from, to]) => to - from > longestDrawn);

  const secondsCutBefore = (time, [from, to]) => {
    const shareElapsed = Math.min(1, Math.max(0, (time - from) / (to - from)));
    return shareElapsed * (to - from - longestDrawn);
  };
  const drawnSeconds = (time) => time - start - pauses.reduce((sum, pause) => sum + secondsCutBefore(time, pause), 0);
  return { positionOf: (time) => drawnSeconds(time) / (drawnSeconds(end) || 1), pauses };
}
