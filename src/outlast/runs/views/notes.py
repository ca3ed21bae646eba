"""The sentences that tell a person what needs attention in a run. The commands and the dashboard show the same ones."""

from outlast.runs.views.events import change_text
from outlast.storage.records import Json
from outlast.text import counted

_FAILED_EVALS_SHOWN = 3


def notes_of(status: Json) -> list[str]:
    """Return a run's notes, given its status: how to continue it, then its warnings, changes and failures."""
    notes = [*_notes_on_continuing(status), *status["warnings"]]
    for change in status["changes"]:
        notes.append(f"attempt {change['attempt']}: {change_text(change['name'], change['old'], change['new'])}")
    # An eval tends to give the same note at every step.
    eval_notes = [note for result in [*status["evals"], *status["exports"]] for note in result.get("notes", ())]
    return [*notes, *dict.fromkeys(eval_notes), *failures_of(status)]


def failures_of(status: Json) -> list[str]:
    """Return a sentence for each of a run's last few failed evals, and for each of its failed exports."""
    sentences = []
    failed_evals = [result for result in status["evals"] if result["state"] == "failed"]
    for result in failed_evals[-_FAILED_EVALS_SHOWN:]:
        sentences.append(f"eval {result['name']} of step {result['step']} failed: {result['message']}")
    for export in status["failed_exports"]:
        sentence = f"export {export['name']} failed: {export['message']}"
        if export.get("path"):
            sentence += f" Its files are kept, unpublished, in {export['path']}"
        sentences.append(sentence)
    return sentences


def _notes_on_continuing(status: Json) -> list[str]:
    """Return what a run that is not running would lose by continuing, and how to continue it."""
    if status["freed"]:
        return ["outlast gc has freed its checkpoints, so it cannot go on."]
    state = status["state"]
    notes = []
    if state != "running" and status["attempts"] and status["attempts"][-1]["lost_steps"]:
        reached = status["reached_step"]
        saved = status["saved_step"]
        kept = f"step {saved} is saved, so it loses {counted(reached - saved, 'step')}" if saved else "none is saved"
        notes.append(f"It reached step {reached}, and {kept}.")
    if state == "interrupted" and not status["waiting"]:
        notes.append("Nobody is supervising it. Repeat its command to continue.")
    is_on_server = "run" in status
    if is_on_server and (state == "stopped" or (state == "failed" and status["attempts"])):
        notes.append(f"To continue it: outlast requeue {status['run']}")
    return notes
