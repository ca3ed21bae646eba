"""Describing journal entries in sentences, for `outlast events` and the live view."""

from outlast.runs.journal import entries
from outlast.runs.journal.entries import Entry, Work
from outlast.runs.journal.metadata import EXACT_RESUME_FACTS, SPIKE_PREFIX
from outlast.runs.journal.state import RunState
from outlast.storage.records import Json
from outlast.text import counted, metrics_text, number_text


def describe(entry: Entry, before: RunState) -> str:
    """Return one line that says what a journal entry records. `before` is the run's state just before the entry."""
    match entry:
        case entries.Queued():
            return "queued: " + ", ".join(f"{key} {value}" for key, value in entry.handle.items())
        case entries.Claimed():
            return f"claimed by process {entry.holder['pid']} on {entry.holder['host']}"
        case entries.AttemptStarted():
            started = f"attempt {entry.number} started on {counted(entry.ranks, 'rank')}"
            return f"{started}, from step {entry.resumes}" if entry.resumes else started
        case entries.RanksStarted():
            return f"ranks are processes {', '.join(map(str, entry.pids))}"
        case entries.FactsRecorded():
            return _facts_text(entry.facts, before)
        case entries.CheckpointCommitted():
            return f"checkpoint {entry.step} committed"
        case entries.CheckpointRetired():
            return f"checkpoint {entry.step} retired"
        case entries.CheckpointsFreed():
            return f"freed the checkpoints of step {', '.join(map(str, entry.steps))}"
        case entries.CheckpointDamaged():
            return f"checkpoint {entry.step} is damaged and set aside: {entry.problem}"
        case entries.UploadsLost():
            checkpoints = counted(len(entry.steps), "checkpoint")
            return f"{checkpoints} and {counted(len(entry.results), 'result')} never reached the drive"
        case entries.AttemptEnded():
            return _with_detail(f"attempt {len(before.attempts)} {entry.outcome}", entry.message)
        case entries.TryStarted():
            return f"{_work_text(entry.work)} started{' on rank 0' if entry.attempt else ''}"
        case entries.TryEnded():
            return _try_ended_text(entry, before)
        case entries.Warned():
            return f"warning: {entry.message}"
        case entries.RunEnded():
            return _with_detail(f"run {entry.state.replace('_', ' ')}", entry.message)


def lost_steps_text(lost_steps: int, reached_step: int) -> str:
    """Return the words to append to the description of an attempt's end, or an empty string if it lost no step."""
    if not lost_steps:
        return ""
    return f" (at step {reached_step}, with {counted(lost_steps, 'step')} lost)"


def change_text(name: str, old: object, new: object) -> str:
    """Describe a change to a fact on which an exact resume depends. Of two dicts, each changed key is described."""
    if isinstance(old, dict) and isinstance(new, dict):
        return "; ".join(change_text(key, old.get(key), new[key]) for key in new if old.get(key) != new[key])
    return f"{name} changed from {old} to {new}: the rows stay the same, the last bits may not"


def _lr_search_text(search: Json) -> str:
    """Describe the rate that `train.lr: auto` chose, and the loss of each that it tried."""
    trials = ", ".join(f"{number_text(trial['loss'])} at {trial['lr']:g}" for trial in search["trials"])
    length = counted(search["steps"], "step")
    text = f"chose the learning rate {search['lr']:g}; trials of {length} gave a loss of {trials}"
    rates = [trial["lr"] for trial in search["trials"]]
    if search["lr"] == max(rates):
        return f"{text}; it tries none higher, and a higher train.lr may be better"
    if search["lr"] == min(rates):
        return f"{text}; it tries none lower, and a lower train.lr may be better"
    return text


def _facts_text(facts: Json, before: RunState) -> str:
    """Describe the changes to exactness and the loss spikes among newly recorded facts, or else list their names."""
    sentences = []
    for name, value in facts.items():
        if name in EXACT_RESUME_FACTS and name in before.facts:
            sentences.append(change_text(name, before.facts[name], value))
    for name, spike in facts.items():
        # Only the built-in loop, whose job has a model, records spikes. A user's loop may use any name.
        if name.startswith(SPIKE_PREFIX) and before.job["model"]:
            rows = f" Rows: {', '.join(spike['rows'])}" if spike["rows"] else ""
            sentences.append(spike["message"] + rows)
    if "lr_search" in facts:
        sentences.append(_lr_search_text(facts["lr_search"]))
    return "; ".join(sentences) or f"recorded {', '.join(facts)}"


def _try_ended_text(entry: entries.TryEnded, before: RunState) -> str:
    """Describe the end of an eval's or export's try, with its message, or else with its scores."""
    work = next(started.work for started in before.running if started.number == entry.number)
    metrics = {}
    for eval_name, score in entry.scores.items():
        for name, value in score["metrics"].items():
            metrics[name if work.kind == "eval" else f"{eval_name}/{name}"] = value
    return _with_detail(f"{_work_text(work)} {entry.outcome}", entry.message or metrics_text(metrics))


def _work_text(work: Work) -> str:
    model = f"an export of step {work.step}" if work.of_export else f"step {work.step}"
    return f"{work.kind} {work.name} of {model}"


def _with_detail(text: str, detail: str) -> str:
    return f"{text}: {detail}" if detail else text
