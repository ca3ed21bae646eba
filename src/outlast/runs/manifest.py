"""A checkpoint's manifest: the receipts of all its ranks, in one file that the commit names by hash."""

import json

from outlast.errors import DamagedError
from outlast.runs import layout
from outlast.runs.entries import CheckpointCommitted, Json
from outlast.runs.hashed_files import Stored, check_size, digest, read_checked
from outlast.runs.store import Store, to_json


def seal_receipt(receipt: Json) -> bytes:
    return to_json({"checksum": digest(to_json(receipt).encode()), "receipt": receipt}).encode()


def read_receipt(store: Store, path: str) -> Json | None:
    """None if it is missing or damaged; either way its checkpoint is not complete."""
    sealed = store.read_json(path)
    intact = isinstance(sealed, dict) and sealed.get("checksum") == digest(to_json(sealed.get("receipt")).encode())
    return sealed["receipt"] if intact else None


def write_manifest(store: Store, attempt: int, receipts: list[Json]) -> CheckpointCommitted:
    """Returns the entry that would publish it. Rival supervisors write the same bytes."""
    data = to_json({"format": layout.FORMAT, "ranks": [receipt["contents"] for receipt in receipts]}).encode()
    size = sum(file["size"] for receipt in receipts for file in receipt["contents"]["files"].values())
    commit = CheckpointCommitted(attempt=attempt, manifest_hash=digest(data), size=size, **receipts[0]["commit"])
    store.write(f"{commit.path}/{layout.MANIFEST}", data)
    return commit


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
