// Attempts, checkpoints, evals and faults against the wall clock.

import { h } from "./dom.js";
import { clock, count, moment, span } from "./text.js";

const FAULTS = ["preempted", "failed", "hung", "lost"];
const SLOTS = 400;

export const isFault = (event) =>
  event.kind === "CheckpointDamaged" || (FAULTS.includes(event.outcome) && event.kind.endsWith("Ended"));

export function timeline(status, journal) {
  const events = journal.toSorted((a, b) => a.happened - b.happened);
  const end = Math.max(status.updated, events.at(-1).happened);
  const { share, pauses } = scale(events, end);
  const percent = (value) => `${100 * value}%`;
  const stretch = (from, to) => ({ left: percent(share(from)), width: percent(share(to) - share(from)) });
  const kept = new Set(status.checkpoints.map((checkpoint) => checkpoint.step));

  const attempts = status.attempts.map(({ number, outcome, started, last_seen, resumes, step, message }) => {
    const until = outcome === "running" ? end : last_seen;
    const steps = step > resumes ? `steps ${resumes + 1} to ${step}` : "no step";
    const title = [`Attempt ${number}, ${outcome}`, `${steps}, ${span(until - started)}`, message].join("\n");
    return h(`span.attempt.${outcome}`, { title, style: stretch(started, until) }, h("b", number), outcome);
  });
  // The journal has this one only once the run is continued.
  const unrecorded = status.attempts
    .filter(({ outcome, ended }) => outcome === "lost" && !ended)
    .map(({ number, message, last_seen, lost_steps }) => {
      const text = `attempt ${number} lost: ${message} (${count(lost_steps, "step")} lost)`;
      return { kind: "AttemptEnded", outcome: "lost", happened: last_seen, text };
    });
  // Thousands of marks would hide each other anyway, so each slot keeps its last.
  const marks = (wanted, kindOf) => {
    const slotted = [...events, ...unrecorded]
      .filter(wanted)
      .map((e) => [`${Math.round(share(e.happened) * SLOTS)} ${kindOf(e)}`, e]);
    return [...new Map(slotted).values()].map((event) => {
      const title = `${moment(event.happened)}\n${event.text}`;
      return h(`span.mark.${kindOf(event)}`, { title, style: { left: percent(share(event.happened)) } });
    });
  };
  const lanes = {
    Attempts: [attempts, pauses.map(([from, to]) => h("span.pause", { style: stretch(from, to) }, span(to - from)))],
    Checkpoints: marks(
      (event) => event.kind === "CheckpointCommitted",
      (event) => `checkpoint.${status.best?.step === event.step ? "best" : kept.has(event.step) ? "kept" : "retired"}`,
    ),
    "Evals, exports": marks(
      (event) => event.kind === "TryEnded" && event.outcome === "completed",
      (event) => (event.text.startsWith("export") ? "export" : "eval"),
    ),
    Faults: marks(isFault, (event) => `fault.${event.outcome ?? "failed"}`),
  };
  const key = {
    "checkpoint.best": "best",
    "checkpoint.kept": "kept",
    "checkpoint.retired": "retired",
    eval: "eval",
    export: "export",
  };
  const legend = h(
    "span.legend",
    Object.entries(key).map(([kind, label]) => h("span", h(`span.mark.${kind}`), label)),
  );
  const last = moment(end).slice(0, 10) === moment(events[0].happened).slice(0, 10) ? clock(end) : moment(end);
  return [
    Object.entries(lanes).map(([name, items]) => [h("span.quiet", name), h("div.lane", { ariaLabel: name }, items)]),
    h("div.ends.quiet", h("span", moment(events[0].happened)), legend, h("span", last)),
  ];
}

/** A time's share of the width. A long wait between two commands is cut short, or it would leave no room for the rest. */
function scale(events, end) {
  const waits = events.flatMap((event, index) =>
    index && (["Claimed", "Queued"].includes(event.kind) || events[index - 1].kind === "RunEnded")
      ? [[events[index - 1].happened, event.happened]]
      : [],
  );
  const start = events[0].happened;
  const longest = 0.08 * (end - start - waits.reduce((sum, [from, to]) => sum + to - from, 0));
  const pauses = waits.filter(([from, to]) => to - from > longest);
  const cut = (time, [from, to]) => Math.min(1, Math.max(0, (time - from) / (to - from))) * (to - from - longest);
  const length = (time) => time - start - pauses.reduce((sum, pause) => sum + cut(time, pause), 0);
  return { share: (time) => length(time) / (length(end) || 1), pauses };
}
