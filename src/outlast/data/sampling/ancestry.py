"""What the run that a job starts from has trained on: its parent with `--from`, or the run of `model.pretrained`.

A run stores short hashes of its prompts, with those of its own ancestors, so they outlive the data and those runs.
"""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np

from outlast.data.sampling.prompt_groups import group_prompts
from outlast.data.sampling.split import Ancestry, ancestry_from, from_gaps
from outlast.data.sampling.training_data import TrainingData
from outlast.data.tokenize.loaded_source import LoadedSource
from outlast.errors import DamagedError, InputError
from outlast.job.settings.training import Split
from outlast.runs import layout
from outlast.runs.journal.state import RunState
from outlast.runs.views.reader import RunReader, open_reader
from outlast.storage.hashed_files import read_checked

RecoverAncestry = Callable[[RunState, list[LoadedSource], Ancestry], Ancestry | None]
"""Works out what a run trained on that stored no record of it, or returns None if that cannot be found out.

It takes the run's state, the sources of the job that starts from the run, and what the run's own ancestors trained on.
"""


class Ancestors:
    """The run that a job starts from, and the runs before that one. Call it to learn what they trained on."""

    def __init__(self, run: RunReader | None, recover: RecoverAncestry | None = None) -> None:
        self._run = run
        self._recover = recover
        self._ancestry: Ancestry | None = None
        self._unknown_runs: list[str] = []

    def __call__(self, sources: list[LoadedSource]) -> Ancestry:
        """Return what the runs trained on, for a job with these `sources`. Only the first call reads the runs."""
        if self._ancestry is None:
            self._ancestry = self._read(self._run, sources)
        return self._ancestry

    def require_known(self) -> None:
        """Raise InputError if some run's training rows were not found, which a job that holds out a share needs."""
        if self._unknown_runs:
            raise InputError(
                f"{self._unknown_runs[0]} has no record of the rows that it trained on, and its data files are gone, "
                "so a held-out share may have some of them. Put the files back; or give data.validation a file of new "
                "rows, or set it to 0.",
                "data.validation",
            )

    def _read(self, run: RunReader | None, sources: list[LoadedSource]) -> Ancestry:
        """Return what `run` and its ancestors trained on."""
        if not run:
            return Ancestry()
        state = run.read_state()
        if file_hash := state.metadata.trained_prompts:
            return _read_record(run, state, file_hash)
        inherited = self._read(origin_of_run(state), sources)
        trained_without_record = state.unmigrated and state.job["data"]["train"]
        if not trained_without_record:
            return inherited
        assert self._recover, f"{run.path} has no record of its rows, so its Ancestors need `recover`"
        if recovered := self._recover(state, sources, inherited):
            return recovered
        self._unknown_runs.append(run.path)
        return inherited


def _read_record(run: RunReader, state: RunState, file_hash: str) -> Ancestry:
    """Return the ancestry that a run stored: hashes of trained and held-out prompts, and splits of running text."""
    try:
        stored = read_checked(run.store, layout.trained_prompts(file_hash), file_hash)
    except DamagedError as error:
        cause = f"{str(error).rstrip('.')}, so the rows that {run.path} trained on are unknown."
        raise InputError(f"{cause} Restore the file, or repeat that run's outlast run, which writes it.") from None
    data = state.job["data"]
    training_splits = [Split(**split) for split in data["split"][: len(data["train"])]]
    text_splits = {split.content: split for split in training_splits if split.window}
    file = io.BytesIO(stored)
    trained = np.load(file)
    held_out = []
    while file.tell() < len(stored):
        held_out.append(np.load(file))
    return Ancestry(trained, text_splits, *held_out)


def origin_of_run(state: RunState) -> RunReader | None:
    """Return the run that the run with `state` started from, or None if there was none or it is no longer there."""
    try:
        if not state.parent:
            model = state.job.get("model") or {}
            return run_holding(model.get("pretrained"))
        parent = open_reader(state.parent["run"])
        return parent if parent.read_state().run_id == state.parent["run_id"] else None
    except InputError:
        return None


def run_holding(model: str | None) -> RunReader | None:
    """Return the run that a value of `model.pretrained` names, or in whose folder that model lies, or else None."""
    if not model:
        return None
    location = model if "://" in model else _enclosing_run_folder(Path(model).resolve())
    try:
        return open_reader(location) if location else None
    except InputError:  # Loading the model reports it, with its place in the job.
        return None


def _enclosing_run_folder(folder: Path) -> Path | None:
    """Return the nearest run folder that is `folder` or holds it."""
    if folder.is_dir():
        for candidate in (folder, *folder.parents):
            if (candidate / layout.entry(1)).is_file():
                return candidate
    return None


def scores_trained_rows(data: TrainingData, ancestors: Ancestors) -> bool:
    """Return whether the split of `data`, which the job itself gave, may score what the ancestors have trained on."""
    sources = data.sources + data.held_out_files
    trained = ancestors(sources).keys
    for prompts, split in zip(group_prompts(sources), data.splits, strict=True):
        scored = np.union1d(from_gaps(split.scored), from_gaps(split.tested))
        is_trained = prompts.is_among(trained)
        if prompts.has_conversations:
            is_trained &= np.isin(prompts.rows, scored)
        if len(scored) and is_trained.any():
            return True
    return False


def trained_prompts(data: TrainingData, ancestors: Ancestors) -> bytes:
    """Return the file that a run stores for later runs, which is three arrays of hashes in a row.

    They are of the prompts that the run or its ancestors train on, of their validation rows, and of their test rows.
    """
    own = ancestry_from(group_prompts(data.sources), data.splits)
    inherited = ancestors(data.sources)
    file = io.BytesIO()
    np.save(file, np.union1d(own.keys, inherited.keys))
    np.save(file, np.union1d(own.validated, inherited.validated))
    # A row that has since been validated on is no test row any more.
    np.save(file, np.union1d(own.tested, np.setdiff1d(inherited.tested, own.validated)))
    return file.getvalue()
