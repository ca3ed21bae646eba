"""`Run`: what a user does with a run, live or ended."""

import os
from typing import TYPE_CHECKING

from outlast.runs.views import reader
from outlast.storage.store import open_to_read

if TYPE_CHECKING:
    from outlast.context import Checkpoint


class Run(reader.Run):
    """A run's folder. Every call reads what is there now."""

    def checkpoints(self) -> list["Checkpoint"]:
        """Return the checkpoints that the run keeps, by rising step."""
        return [self.checkpoint(commit.step) for commit in reader.journal_of(self).state.stored]

    def checkpoint(self, step: int | None = None) -> "Checkpoint":
        """Return the checkpoint at `step`. The default is the best, or the last if the job names no `best`."""
        from outlast.context import Checkpoint

        commit = reader.commit_at(self, step)
        journal = reader.journal_of(self)
        return Checkpoint(journal.store, commit, journal.state)


RunLike = Run | str | os.PathLike[str]
"""A `Run`, a run's folder or URL, or its name under ./runs."""


def open_run(run: RunLike) -> Run:
    """Open a run by its folder, its URL, or its name under ./runs. A `Run` is returned as it is."""
    if isinstance(run, Run):
        return run
    return Run(open_to_read(reader.locate(run)))
