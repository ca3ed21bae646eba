"""The supervisor's share of a checkpoint, with no ranks alive and no torch."""

from types import SimpleNamespace

from outlast.job.settings.compute import Resources
from outlast.runs.journal.state import Attempt
from outlast.supervisor.watchers import AttemptWatch
from outlast.system.clock import AwakeClock


def commit(store, ranks):
    """Attempt 1's, but for the journal's entry."""
    group = SimpleNamespace(poll=dict, silent_seconds=lambda: 0, pids=[])
    watch = AttemptWatch(store, Resources(), Attempt(1, 1, ranks, 0, 0), group, AwakeClock(store))
    found, _ = watch.look(is_stopping=False)
    watch.write_manifest(found)
    watch.delete_receipts(found.step)
    return found
