"""Reading a committed checkpoint."""

import os
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from outlast.checkpoint import rng_state
from outlast.checkpoint.arrays import Fill
from outlast.checkpoint.pieces import Pieces
from outlast.checkpoint.restore import TreeDecoder
from outlast.context import folders
from outlast.errors import InputError
from outlast.runs.journal.entries import CheckpointCommitted, Files
from outlast.runs.journal.state import RunState
from outlast.runs.manifest import Parts
from outlast.runs.views.reader import RunReader
from outlast.runs.views.status import scores
from outlast.storage.hashed_files import get_folder
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.system import scratch


class Checkpoint:
    """A committed checkpoint of a run. outlast makes these objects, and checks the hash of all they read."""

    step: int
    name: str | None
    path: str
    """The checkpoint's folder or URL. For a checkpoint that was only recorded, this is the location as given."""
    metrics: dict[str, Any]
    """The metrics that were reported with the checkpoint, and its evals' results so far, as `<eval>/<metric>`."""
    branched: bool
    """Whether this is the parent run's checkpoint, in a run that was started with `--from`."""

    def __init__(self, store: Store, commit: CheckpointCommitted, state: RunState, rank: int | None = None) -> None:
        self._store = store
        self._commit = commit
        self._rank = rank
        self.step = commit.step
        self.name = commit.name
        self.branched = commit.attempt == 0
        self.path = commit.location or store.location(commit.path)
        self.metrics = commit.metrics | scores(state, commit.step)

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step}, path={self.path!r})"

    def load(self, state: Any = None, *, keys: Sequence[str] | None = None) -> Any:
        """Return the saved tree.

        To resume, pass `state`, a tree like the one that was saved. Its modules, optimizers and torch tensors are
        filled in place, arrays are sharded as those in `state` are, and on a rank the global random generators are
        restored. Only the top-level keys that `state` has are read.

        Without `state`, arrays come back whole and on the CPU, and named tuples and dataclasses come back as dicts.
        `keys` names the top-level keys to read.
        """
        tree = self._parts[0]["tree"]
        if tree is None:
            raise InputError(f"Checkpoint {self.step} holds no tree of state. Use its folder() or its path.")
        decoder = self._decoder(has_fresh_state=state is not None)
        # The keys of a Counter or a defaultdict are data, which a fresh one does not have yet.
        state_lists_its_keys = isinstance(state, dict) and not isinstance(state, Counter | defaultdict)
        if keys and "dict" in tree:
            tree = {"dict": self._select(tree, keys, decoder)}
        elif state_lists_its_keys and state and "dict" in tree:
            tree = tree | {"dict": self._select(tree, state, decoder)}
        loaded = decoder.decode(tree, state)
        if state is not None:
            self._restore_rng_state()
        return loaded

    def _select(self, tree: Json, keys: Iterable[Any], decoder: TreeDecoder) -> list[Any]:
        """Return the key and value nodes of a dict's node for the given keys. Raises InputError if one is missing."""
        pairs = {decoder.decode_key(key_node): [key_node, value_node] for key_node, value_node in tree["dict"]}
        for key in keys:
            if key not in pairs:
                raise InputError(f"Checkpoint {self.step} has no {key!r}. It has {', '.join(map(repr, pairs))}.")
        return [pairs[key] for key in keys]

    def folder(self, target: str | os.PathLike[str] | None = None) -> Path:
        """Return a local copy of the folder that was reported, made in `target` or else in a temporary folder.

        The ranks' folders are merged. Where their names clash, a rank gets the file from its own folder. On a rank,
        the global random generators are restored too.
        """
        if self._commit.location or not any("/" in name for name in self._parts.files):
            raise InputError(f"Checkpoint {self.step} holds no folder. Use its load() or its path.")
        folder = scratch.folder() if target is None else Path(target)
        # A rank uses the same id in every attempt, so that it takes over what a kill left half fetched.
        reader_id = uuid.uuid4().hex if self._rank is None else str(self._rank)
        preferred_rank = self._own_part.get("folder_of", self._rank)
        fetched: set[str] = set()
        for rank in sorted(range(len(self._parts)), key=lambda rank: rank != preferred_rank):
            prefix = f"folder-{rank}"
            files = {name: stored for name, stored in self._files_under(prefix).items() if name not in fetched}
            if target is None:
                get_folder(self._store, f"{self._commit.path}/{prefix}", files, folder)
            else:
                folders.fetch(self._store, f"{self._commit.path}/{prefix}", files, folder, reader_id)
            fetched.update(files)
        self._restore_rng_state()
        return folder

    def _files_under(self, subfolder: str) -> Files:
        """Return the checkpoint's files in one of its subfolders, by their names relative to that subfolder."""
        prefix = f"{subfolder}/"
        files = self._parts.files
        return {name.removeprefix(prefix): stored for name, stored in files.items() if name.startswith(prefix)}

    def _restore_rng_state(self) -> None:
        """Set the global random generators as this rank saved them. Outside a rank, or on a new one, do nothing."""
        if self._own_part:
            rng_state.restore(self._decoder().decode({"own": rng_state.KEY}).value)

    @cached_property
    def _parts(self) -> Parts:
        return Parts(self._store, self._commit)

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self._store, self._commit.path, self._parts)

    @property
    def _own_part(self) -> Json:
        """This rank's part of the manifest. It is empty outside a rank, and for a rank added since the save."""
        if self._rank is None or self._rank >= len(self._parts):
            return {}
        return self._parts[self._rank]

    def _decoder(self, has_fresh_state: bool = False) -> TreeDecoder:
        """Return a decoder for one load. Of an array that differed between ranks, it reads this rank's own copy."""
        own_copies = self._own_part.get("copies", {})

        def fill_for(node: Json) -> Fill:
            key = own_copies.get(node["array"], node["array"])
            return partial(self._pieces.fill, key, node["shape"])

        return TreeDecoder(fill_for, self._parts, self._rank, has_fresh_state)


# These functions are for outlast's own use. As methods of `Checkpoint`, they would be a promise to users.


def open_checkpoint(reader: RunReader, step: int | None = None) -> Checkpoint:
    """Return a run's checkpoint at `step`: by default the best, or the last if the job does not say what is best."""
    commit = reader.commit_at(step)
    return Checkpoint(reader.store, commit, reader.read_state())


def rank_parts(checkpoint: Checkpoint) -> Parts:
    """Return each rank's part of a checkpoint's manifest, which describes what that rank stored."""
    return checkpoint._parts


def lazy_tensors(checkpoint: Checkpoint, key: str) -> Mapping[str, torch.Tensor]:
    """Return the dict of tensors under a top-level key of a checkpoint, reading each only when it is asked for."""
    top_level_nodes = dict(checkpoint._parts[0]["tree"]["dict"])
    return _LazyTensors(dict(top_level_nodes[key]["dict"]), checkpoint._decoder())


class _LazyTensors(Mapping[str, torch.Tensor]):
    """A mapping that decodes a tensor from its node at every lookup, and keeps none in memory."""

    def __init__(self, nodes: Json, decoder: TreeDecoder) -> None:
        self._nodes = nodes
        self._decoder = decoder

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._decoder.decode(self._nodes[name])

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)
