"""A committed checkpoint, to be read."""

import os
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from outlast.checkpoint import rng_state
from outlast.checkpoint.arrays import Fill
from outlast.checkpoint.pieces import Pieces
from outlast.checkpoint.restore import Restorer
from outlast.context import folders
from outlast.errors import InputError
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.state import RunState
from outlast.runs.manifest import Parts
from outlast.runs.views.reader import RunReader
from outlast.runs.views.status import scores
from outlast.storage.hashed_files import get_folder
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.system import scratch


class Checkpoint:
    """Made by outlast, never by you. Whatever is read from it is checked against its hash."""

    step: int
    name: str | None
    path: str
    """Its folder or URL; for one that was only recorded, the location as given."""
    metrics: dict[str, Any]
    """What was reported with it, and its evals' results so far as `<eval>/<metric>`."""
    branched: bool
    """Whether it is the parent's, in a run started with `--from`."""

    def __init__(self, store: Store, commit: CheckpointCommitted, state: RunState, rank: int | None = None) -> None:
        self._store, self._commit, self._rank = store, commit, rank
        self.step, self.name, self.branched = commit.step, commit.name, commit.attempt == 0
        self.path = commit.location or store.location(commit.path)
        self.metrics = commit.metrics | scores(state, commit.step)

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step}, path={self.path!r})"

    def load(self, state: Any = None, *, keys: Sequence[str] | None = None) -> Any:
        """Return the saved tree.

        With `state`, a tree like the one that was saved, modules, optimizers and torch tensors are filled in place,
        arrays are sharded as those in `state` are, and on a rank its generators are restored. Only the top-level
        keys that `state` has are read. Without it, arrays come back whole and on the CPU, and named tuples and
        dataclasses as dicts; `keys` picks some.
        """
        tree = self._ranks[0]["tree"]
        if tree is None:
            raise InputError(f"Checkpoint {self.step} holds no tree of state. Use its folder() or its path.")
        restorer = self._restorer(continuing=state is not None)
        # The keys of a tally are data, which a fresh one does not have yet.
        names_its_parts = isinstance(state, dict) and not isinstance(state, Counter | defaultdict)
        if (wanted := keys or (state if names_its_parts else None)) and "dict" in tree:
            saved = {restorer.key(key): [key, node] for key, node in tree["dict"]}
            if absent := [key for key in wanted if key not in saved]:
                raise InputError(f"Checkpoint {self.step} has no {absent[0]!r}. It has {', '.join(map(repr, saved))}.")
            tree = ({} if keys else tree) | {"dict": [saved[key] for key in wanted]}
        loaded = restorer.decode(tree, state)
        if state is not None:
            self._restore_generators()
        return loaded

    def folder(self, target: str | os.PathLike[str] | None = None) -> Path:
        """A local copy of the folder that was reported, in `target` or else in a temporary folder.

        The ranks' files are merged; where names clash a rank gets its own. On a rank, its generators are restored.
        """
        files = self._ranks.files
        if self._commit.location or not any("/" in name for name in files):
            raise InputError(f"Checkpoint {self.step} holds no folder. Use its load() or its path.")
        taken: set[str] = set()
        folder = scratch.folder() if target is None else Path(target)
        first = self._own_part.get("folder_of", self._rank)
        # A rank's next attempt takes over what a kill left half fetched.
        reader = uuid.uuid4().hex if self._rank is None else str(self._rank)
        for rank in sorted(range(len(self._ranks)), key=lambda rank: rank != first):
            prefix = f"folder-{rank}"
            own = {name.partition("/")[2]: file for name, file in files.items() if name.partition("/")[0] == prefix}
            new = {name: file for name, file in own.items() if name not in taken}
            if target is None:
                get_folder(self._store, f"{self._commit.path}/{prefix}", new, folder)
            else:
                folders.fetch(self._store, f"{self._commit.path}/{prefix}", new, folder, reader)
            taken.update(new)
        self._restore_generators()
        return folder

    def _restore_generators(self) -> None:
        if self._own_part:
            rng_state.restore(self._restorer().decode({"own": rng_state.KEY}).value)

    @cached_property
    def _ranks(self) -> Parts:
        return Parts(self._store, self._commit)

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self._store, self._commit.path, self._ranks)

    def _restorer(self, continuing: bool = False) -> Restorer:
        copies = self._own_part.get("copies", {})

        def fill(node: Json) -> Fill:
            return partial(self._pieces.fill, copies.get(node["array"], node["array"]), node["shape"])

        return Restorer(fill, self._ranks, self._rank, continuing)

    @property
    def _own_part(self) -> Json:
        """What this rank stored, if it was there."""
        return self._ranks[self._rank] if self._rank is not None and self._rank < len(self._ranks) else {}


# For outlast's own use. As methods, these would be a promise to users.


def open_checkpoint(reader: RunReader, step: int | None = None) -> Checkpoint:
    """Return a run's checkpoint at `step`: by default the best, or the last if the job does not say what is best."""
    commit = reader.commit_at(step)
    return Checkpoint(reader.store, commit, reader.read_state())


def rank_parts(checkpoint: Checkpoint) -> Parts:
    """What each rank stored."""
    return checkpoint._ranks


def lazy_tensors(checkpoint: Checkpoint, key: str) -> Mapping[str, torch.Tensor]:
    """The tensors under a top-level key, each read when it is asked for."""
    return _LazyTensors(dict(dict(checkpoint._ranks[0]["tree"]["dict"])[key]["dict"]), checkpoint._restorer())


class _LazyTensors(Mapping[str, torch.Tensor]):
    def __init__(self, nodes: Json, restorer: Restorer) -> None:
        self._nodes, self._restorer = nodes, restorer

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._restorer.decode(self._nodes[name])

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)
