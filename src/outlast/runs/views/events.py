"""Journal entries as sentences."""

from outlast.runs.journal import entries
from outlast.runs.journal.entries import Entry, Work
from outlast.runs.journal.metadata import EXACTNESS, SPIKE
from outlast.runs.journal.state import RunState
from outlast.text import counted, metrics_text


def describe(entry: Entry, before: RunState) -> str:
    match entry:
        case entries.Queued():
            return "queued: " + ", ".join(f"{key} {value}" for key, value in entry.handle.items())
        case entries.Claimed():
            return f"claimed by process {entry.holder['pid']} on {entry.holder['host']}"
        case entries.AttemptStarted():
            ranks = counted(entry.ranks, "rank")
            return f"attempt {entry.number} started on {ranks}" + f", from step {entry.resumes}" * bool(entry.resumes)
        case entries.RanksStarted():
            return f"ranks are processes {', '.join(map(str, entry.pids))}"
        case entries.FactsRecorded():
            exact = (name for name in entry.facts if name in EXACTNESS and name in before.facts)
            changed = [change_text(name, before.facts[name], entry.facts[name]) for name in exact]
            spikes = [it for name, it in entry.facts.items() if name.startswith(SPIKE) and before.job["model"]]
            changed += [it["message"] + f" Rows: {', '.join(it['rows'])}" * bool(it["rows"]) for it in spikes]
            return "; ".join(changed) or f"recorded {', '.join(entry.facts)}"
        case entries.CheckpointCommitted():
            return f"checkpoint {entry.step} committed"
        case entries.CheckpointRetired():
            return f"checkpoint {entry.step} retired"
        case entries.CheckpointsFreed():
            return f"freed the checkpoints of step {', '.join(map(str, entry.steps))}"
        case entries.CheckpointDamaged():
            return f"checkpoint {entry.step} is damaged and set aside: {entry.problem}"
        case entries.AttemptEnded():
            return f"attempt {len(before.attempts)} {entry.outcome}" + f": {entry.message}" * bool(entry.message)
        case entries.TryStarted():
            return f"{_work_text(entry.work)} started"
        case entries.TryEnded():
            work = next(started.work for started in before.running if started.number == entry.number)
            own = work.kind == "eval"
            found = {k if own else f"{e}/{k}": v for e, s in entry.scores.items() for k, v in s["metrics"].items()}
            detail = entry.message or metrics_text(found)
            return f"{_work_text(work)} {entry.outcome}" + f": {detail}" * bool(detail)
        case entries.Warned():
            return f"warning: {entry.message}"
        case entries.RunEnded():
            return f"run {entry.state.replace('_', ' ')}" + f": {entry.message}" * bool(entry.message)


def loss_text(lost: int, reached: int) -> str:
    """What follows the words on an attempt's end."""
    return f" (at step {reached}, with {counted(lost, 'step')} lost)" * bool(lost)


def change_text(name: str, old: object, new: object) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        return "; ".join(change_text(key, old.get(key), new.get(key)) for key in new if old.get(key) != new[key])
    return f"{name} changed from {old} to {new}: the rows stay the same, the last bits may not"


def _work_text(work: Work) -> str:
    return f"{work.kind} {work.name} of {'an export of ' * bool(work.of_export)}step {work.step}"
