"""A committed checkpoint, to be read."""

import math
import os
import uuid
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from outlast.context import folders, generators
from outlast.context.arrays import Fill
from outlast.context.restoring import Restorer
from outlast.errors import DamagedError, InputError
from outlast.runs import Json, RunState, Store, scratch
from outlast.runs.entries import CheckpointCommitted
from outlast.runs.hashed_files import check_size, digest, get_folder, read_checked
from outlast.runs.manifest import files_of, read_manifest
from outlast.runs.status import scores

_BLOCK_BYTES = 8 << 20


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
        self._opened: set[str] = set()
        self._block = lru_cache(maxsize=4)(lambda path, n: store.read(path, n * _BLOCK_BYTES, _BLOCK_BYTES))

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
        files = files_of(self._ranks)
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
            generators.restore(self._restorer().decode({"own": generators.KEY}).value)

    @cached_property
    def _ranks(self) -> list[Json]:
        return read_manifest(self._store, self._commit)

    def _restorer(self, continuing: bool = False) -> Restorer:
        copies = self._own_part.get("copies", {})

        def fill(key: str) -> Fill:
            return partial(self._fill, key, self._pieces.get(copies.get(key, key), []))

        return Restorer(fill, self._ranks, self._rank, continuing)

    @property
    def _own_part(self) -> Json:
        """What this rank stored, if it was there."""
        return self._ranks[self._rank] if self._rank is not None and self._rank < len(self._ranks) else {}

    @cached_property
    def _pieces(self) -> dict[str, list[Json]]:
        pieces: dict[str, list[Json]] = {}
        for rank in self._ranks:
            for name, hashes in rank["tensors"].items():
                file = {"path": f"{self._commit.path}/{name}", "size": rank["files"][name]["size"], **hashes}
                for piece in hashes["pieces"]:
                    pieces.setdefault(piece["key"], []).append(piece | {"file": file})
        return pieces

    def _fill(self, key: str, pieces: list[Json], offsets: Sequence[int], target: torch.Tensor) -> None:
        filled = 0
        for piece in pieces:
            sides = zip(offsets, target.shape, piece["offsets"], piece["shape"], strict=True)
            spans = [(max(ours, theirs), min(ours + size, theirs + other)) for ours, size, theirs, other in sides]
            if all(start < stop for start, stop in spans):
                target[_within(spans, offsets)] = self._read(piece)[_within(spans, piece["offsets"])]
                filled += math.prod(stop - start for start, stop in spans)
        if filled != target.numel():
            problem = f"its shards hold {filled} of the {target.numel()} values wanted of {key}"
            raise DamagedError(f"{self.path}: {problem}", self.path)

    def _read(self, piece: Json) -> torch.Tensor:
        file, data = piece["file"], b""
        if file["path"] not in self._opened:
            check_size(self._store, file["path"], file["size"])
            read_checked(self._store, file["path"], file["header_hash"], 0, file["header_size"])
            self._opened.add(file["path"])
        block, start = divmod(piece["start"], _BLOCK_BYTES)
        # A request for each of a thousand small tensors would take most of a restart.
        if not self._store.is_local and piece["size"] < _BLOCK_BYTES // 8:
            data = self._block(file["path"], block)[start : start + piece["size"]]
        if not data or digest(data) != piece["hash"]:
            data = read_checked(self._store, file["path"], piece["hash"], piece["start"], piece["size"])
        with warnings.catch_warnings(action="ignore"):  # about a read-only buffer, which is only copied from
            return torch.frombuffer(data, dtype=getattr(torch, piece["dtype"])).view(piece["shape"])


# For outlast's own use. As methods, these would be a promise to users.


def rank_parts(checkpoint: Checkpoint) -> list[Json]:
    """What each rank stored."""
    return checkpoint._ranks


def lazy_tensors(checkpoint: Checkpoint, key: str) -> Mapping[str, torch.Tensor]:
    """The tensors under a top-level key, each read when it is asked for."""
    return _LazyTensors(dict(dict(checkpoint._ranks[0]["tree"]["dict"])[key]["dict"]), checkpoint._restorer())


def _within(spans: list[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start - at, stop - at) for (start, stop), at in zip(spans, origin, strict=True))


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
