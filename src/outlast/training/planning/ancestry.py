"""What the run that a job starts from has trained on: its parent with `--from`, or the run of `model.pretrained`.

A run stores short hashes of its prompts, with those of its own ancestors, so they outlive the data and those runs.
"""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np

from outlast.data.sampling.prompt_groups import group_prompts
from outlast.data.sampling.split import Ancestry, ancestry_from
from outlast.data.tokenize.source import Loaded
from outlast.data.training_data import TrainingData
from outlast.errors import DamagedError, InputError
from outlast.job.settings.training import Split
from outlast.migration.rows import released_ancestry
from outlast.runs import layout
from outlast.runs.journal.state import RunState
from outlast.runs.views.reader import Run, journal_of, open_run
from outlast.storage.hashed_files import read_checked


class Ancestors:
    """Called with a job's sources, it reads what `run` and the runs before it trained on, once."""

    def __init__(self, run: Run | None) -> None:
        self.run = run
        self.unknown: list[str] = []
        """The runs whose training rows could not be found out."""
        self._found: Ancestry | None = None

    def __call__(self, sources: list[Loaded]) -> Ancestry:
        self._found = self._found or self._read(self.run, sources)
        return self._found

    def _read(self, run: Run | None, sources: list[Loaded]) -> Ancestry:
        if not run:
            return Ancestry()
        journal = journal_of(run)
        state = journal.state
        if name := state.known.trained_prompts:
            try:
                stored = read_checked(journal.store, layout.trained_prompts(name), name)
            except DamagedError as error:
                cause = f"{str(error).rstrip('.')}, so the rows that {run.path} trained on are unknown."
                raise InputError(
                    f"{cause} Restore the file, or repeat that run's outlast run, which writes it."
                ) from None
            splits = (Split(**each) for each in state.job["data"]["split"][: len(state.job["data"]["train"])])
            return Ancestry(np.load(io.BytesIO(stored)), {split.content: split for split in splits if split.window})
        before = self._read(origin_of_run(state), sources)
        if not (state.unmigrated and state.job["data"]["train"]):
            return before
        if found := released_ancestry(state, sources, before):
            return found
        self.unknown.append(run.path)
        return before

    def require_known(self) -> None:
        """For a job that holds out a share of its training files."""
        if self.unknown:
            raise InputError(
                f"{self.unknown[0]} has no record of the rows that it trained on, and its data files are gone, so a "
                "held-out share may have some of them. Put the files back; or give data.validation a file of new "
                "rows, or set it to 0.",
                "data.validation",
            )


def origin_of_run(state: RunState) -> Run | None:
    """The run that this one started from, if it is still there."""
    with suppress(InputError):
        if not state.parent:
            return run_holding((state.job.get("model") or {}).get("pretrained"))
        parent = open_run(state.parent["run"])
        if journal_of(parent).state.run_id == state.parent["run_id"]:
            return parent
    return None


def run_holding(model: str | None) -> Run | None:
    """The run that a model's name means, or whose folder holds that model."""
    if not model:
        return None
    places = [model]
    if "://" not in model:
        folder = Path(model).resolve()
        places = [
            str(each) for each in (folder, *folder.parents) if (each / layout.entry(1)).is_file() and folder.is_dir()
        ]
    with suppress(InputError):  # Loading the model reports it, with its place in the job.
        return open_run(places[0]) if places else None
    return None


def trained_prompts(data: TrainingData, ancestors: Ancestors) -> bytes:
    """The file that a run stores for those that start from it."""
    own = ancestry_from(group_prompts(data.sources), data.splits)
    file = io.BytesIO()
    np.save(file, np.union1d(own.keys, ancestors(data.sources).keys))
    return file.getvalue()
