"""A checkpoint's manifest: the receipts of all its ranks, in one file that the commit names by hash."""

import json
from contextlib import suppress
from dataclasses import replace

from outlast.errors import DamagedError
from outlast.runs import layout
from outlast.runs.entries import CheckpointCommitted
from outlast.runs.envelope import unseal
from outlast.runs.hashed_files import Stored, check_size, digest, read_checked
from outlast.runs.messages import Receipt
from outlast.runs.records import Json
from outlast.runs.store import Store, to_json


def read_receipt(store: Store, path: str) -> Receipt | None:
    """None if it is missing or damaged; either way its checkpoint is not complete."""
    with suppress(FileNotFoundError):
        return (saved := unseal(store.read(path), store.location(path))) and Receipt.load(saved)
    return None


def manifest_of(attempt: int, receipts: list[Receipt]) -> tuple[CheckpointCommitted, bytes]:
    """The entry that would publish a checkpoint, and its manifest. Rival supervisors make the same bytes."""
    ranks = [receipt.contents for receipt in receipts]
    data = to_json({"format": layout.FORMAT, "ranks": ranks}).encode()
    size = sum(file["size"] for file in files_of(ranks).values())
    return replace(receipts[0].commit, attempt=attempt, manifest_hash=digest(data), size=size), data


def read_manifest(store: Store, commit: CheckpointCommitted) -> list[Json]:
    """What each rank stored."""
    return list(json.loads(read_checked(store, f"{commit.path}/{layout.MANIFEST}", commit.manifest_hash))["ranks"])


def missing_file(store: Store, commit: CheckpointCommitted) -> str | None:
    """What a copy left out of the checkpoint, or cut short. It reads no tensors."""
    try:
        for name, stored in files_of(read_manifest(store, commit)).items():
            check_size(store, f"{commit.path}/{name}", stored["size"])
    except DamagedError as error:
        return str(error)
    return None


def files_of(ranks: list[Json]) -> dict[str, Stored]:
    return {name: stored for rank in ranks for name, stored in rank["files"].items()}
