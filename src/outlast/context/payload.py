"""What one rank has passed to `report` as its checkpoint: a tree of state, a folder, a `Location`, or nothing."""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch

from outlast.checkpoint import arrays, rng_state
from outlast.checkpoint.trees import Node, TreeEncoder
from outlast.context.agreement import SaveOffer
from outlast.context.peers import Peers
from outlast.storage.records import Json


@dataclass(frozen=True)
class Location:
    """A checkpoint that already lies somewhere. It is only recorded: never read, hashed or deleted."""

    uri: str


class Payload:
    """One rank's contribution to one save. A tree is encoded at once, so a value that cannot be saved raises here."""

    def __init__(self, checkpoint: object, rank: int) -> None:
        self._rank = rank
        self._has_checkpoint = checkpoint is not None
        self.folder = Path(checkpoint) if isinstance(checkpoint, str | os.PathLike) else None
        self.location = checkpoint.uri if isinstance(checkpoint, Location) else None
        self._is_tree = self._has_checkpoint and not isinstance(checkpoint, str | os.PathLike | Location)
        self.encoder = TreeEncoder(rank)
        self._tree: Node = self.encoder.encode(checkpoint) if self._is_tree else None

    def offer(self) -> SaveOffer:
        """Return what the other ranks must know of this payload before the save can go ahead."""
        structure = None
        if self._is_tree:
            descriptions = [(key, array.description) for key, array in self._replicated_arrays().items()]
            structure = zlib.crc32(json.dumps(descriptions).encode())
        return SaveOffer(self._has_checkpoint, has_folder=self.folder is not None, tree_structure=structure)

    def keep_arrays_that_differ(self, peers: Peers) -> None:
        """Compare the arrays that all ranks hold, and have each rank save its own copy of any that differ.

        Ranks that train one model still have buffers of their own, such as BatchNorm's statistics. Every rank must call
        this, with a tree of the same structure.
        """
        replicated = self._replicated_arrays()
        if not replicated:
            return
        differences = peers.differ([arrays.fingerprint(array) for array in replicated.values()])
        for key, differs in zip(replicated, differences, strict=True):
            if differs:
                self.encoder.keep_own_copy(key)

    def add_rng_state(self, device: torch.device) -> None:
        """Add the state of this rank's global random generators, which every kind of checkpoint includes."""
        self.encoder.encode_per_rank(rng_state.KEY, rng_state.capture(device), (rng_state.KEY,))

    def manifest_part(self) -> Json:
        """Return the entries of this rank's part of the manifest that describe its values. Only rank 0 has the tree."""
        return {
            "tree": self._tree if self._rank == 0 else None,
            "has_types": True,
            "own": self.encoder.per_rank,
            "copies": self.encoder.own_copies,
        }

    def _replicated_arrays(self) -> dict[str, arrays.Array]:
        return {key: array for key, array in self.encoder.arrays.items() if array.replicated}
