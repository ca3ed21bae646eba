"""The journal entries of a run that waits in a scheduler, and so has no supervisor to write them."""

from contextlib import suppress

from outlast.runs import layout
from outlast.runs.journal import messages
from outlast.runs.journal.entries import Queued, RunEnded
from outlast.runs.journal.journal import FencedError, Journal
from outlast.storage.records import Json


def record_queued(journal: Journal, job: Json, handle: Json) -> None:
    """Record that the scheduler's job with this handle will supervise the run next. Any old stop request is dropped."""
    journal.store.delete(_next_stop_request_path(journal))
    journal.append(Queued(journal.state.run_id, job, handle))


def is_stop_requested_while_queued(journal: Journal) -> bool:
    """Return whether the run waits for a job, and somebody has asked that job's supervisor to stop."""
    return bool(journal.state.queued and journal.store.read_json(_next_stop_request_path(journal)))


def end_queued_run(journal: Journal, entry: RunEnded) -> None:
    """End a run that waits for a supervisor which will not come. If another process writes first, its entry stands."""
    with suppress(FencedError):
        journal.append(entry)
        journal.store.delete(_next_stop_request_path(journal))
    journal.refresh()


def stop_queued_run(journal: Journal) -> None:
    """End a run that waits for a job, because its user has asked for a stop."""
    end_queued_run(journal, stopped_entry("Stopped on request"))


def stopped_entry(reason: str) -> RunEnded:
    """Return the entry that ends a run as stopped, for this reason, with the advice to repeat the command."""
    return RunEnded("stopped", f"{reason}. Repeat the command to continue", messages.STOPPED)


def _next_stop_request_path(journal: Journal) -> str:
    """Return the path of the stop request for the supervisor that will make the run's next claim."""
    return layout.stop_request(journal.state.claim + 1)
