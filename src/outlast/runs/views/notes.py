"""What a person should know of a run, in sentences. The commands and the pages show the same ones."""

from outlast.runs.views.events import change_text
from outlast.storage.records import Json
from outlast.text import counted


def notes_of(status: Json) -> list[str]:
    changes = [f"attempt {c['attempt']}: {change_text(c['name'], c['old'], c['new'])}" for c in status["changes"]]
    from_evals = {note: None for result in status["evals"] for note in result.get("notes", ())}
    return [*_unsaved(status), *status["warnings"], *changes, *from_evals, *failures_of(status)]


def failures_of(status: Json) -> list[str]:
    failed = [result for result in status["evals"] if result["state"] == "failed"][-3:]
    return [f"eval {result['name']} of step {result['step']} failed: {result['message']}" for result in failed] + [
        f"export {export['name']} failed: {export['message']}"
        + (f" Its files are kept, unpublished, in {export['path']}" if export.get("path") else "")
        for export in status["failed_exports"]
    ]


def _unsaved(status: Json) -> list[str]:
    if status["freed"]:
        return ["outlast gc has freed its checkpoints, so it cannot go on."]
    notes = []
    if status["state"] != "running" and status["attempts"] and status["attempts"][-1]["lost_steps"]:
        reached, saved = status["reached_step"], status["saved_step"]
        kept = f"step {saved} is saved, so it loses {counted(reached - saved, 'step')}" if saved else "none is saved"
        notes.append(f"It reached step {reached}, and {kept}.")
    if status["state"] == "interrupted":
        notes.append("Nobody is supervising it. Repeat its command to continue.")
    is_on_server = "run" in status
    if is_on_server and (status["state"] == "stopped" or (status["state"] == "failed" and status["attempts"])):
        notes.append(f"To continue it: outlast requeue {status['run']}")
    return notes
