"""`outlast rm` and `gc` for a server's runs. A removed run keeps its row, since its charges stand."""

import shutil
import threading
import uuid
from contextlib import suppress

import sqlalchemy as sa

from outlast.runs import layout
from outlast.runs.journal.journal import Journal
from outlast.runs.maintenance.dependents import named_paths
from outlast.runs.maintenance.gc import plan_collection, plan_removal
from outlast.server.admission import uploads
from outlast.server.protocol import LIVE, RefusedError, is_run_id
from outlast.server.queue import ledger, processes
from outlast.server.rules import Rules
from outlast.storage.records import Json

lock = threading.Lock()
"""Held while an ended run's files go, and while one is queued again."""


def has_entry(rules: Rules, run_id: str, number: int) -> bool:
    path = layout.entry(number)
    return (rules.run_folder(run_id) / path).exists() or bool(rules.bucket and rules.store(run_id).exists(path))


def is_removed(rules: Rules, run: sa.Row) -> bool:
    """By `outlast rm`, or by hand. A run that never began has no journal either, but it has its inputs."""
    if run.state in LIVE:
        return False
    if rules.bucket:  # A listing must not ask the bucket about each of its runs.
        return not rules.inputs(run.id).exists()
    if has_entry(rules, run.id, 1):
        return False
    has_trained = rules.process_folder(run.id).exists() and (run.charged > 0 or run.state == "completed")
    return has_trained or not rules.inputs(run.id).exists()


def remove(rules: Rules, engine: sa.Engine, run: sa.Row, dry_run: bool) -> Json:
    with lock:
        journal = _ended(rules, engine, run)
        for other in ledger.naming(engine, run.id):
            job = processes.runnable_job(rules, other.id, ledger.job_of(engine, other.id))
            if not is_removed(rules, other) and journal.store.url in named_paths(job):
                name = other.id if other.user_id == run.user_id else "Another user's run"
                raise RefusedError(409, f"{name} uses {run.id} as a model, so nothing was deleted. Remove that first.")
        plan = plan_removal(journal, _branches(rules))
        report, unshared = plan.report(), uploads.only_of(rules.inputs(run.id))
        report["bytes"] += sum(unshared.values())
        if not dry_run:
            plan.carry_out()
            _delete_own_folders(rules, run.id)
            uploads.drop(rules.uploads(run.user_id), unshared)
        return report


def collect(rules: Rules, engine: sa.Engine, run: sa.Row, dry_run: bool, everything: bool) -> Json:
    with lock:
        if not (journal := _ended(rules, engine, run)).state.entries:
            return {"bytes": 0, "what": "0 checkpoints", "kept": []}
        report = (plan := plan_collection(journal, _branches(rules), everything)).report()
        if not dry_run:
            plan.carry_out()
        return report


def make_room(rules: Rules, run_id: str) -> None:
    """For a removed run that begins again. What its folder still holds is not ours to delete, so it is moved aside."""
    _delete_own_folders(rules, run_id)
    folder = rules.run_folder(run_id)
    with suppress(OSError):
        folder.rmdir()
    if folder.exists():
        folder.rename(folder.with_name(f"{run_id}-kept-{uuid.uuid4().hex[:6]}"))


def _delete_own_folders(rules: Rules, run_id: str) -> None:
    for folder in (rules.process_folder(run_id), rules.inputs(run_id)):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


def _ended(rules: Rules, engine: sa.Engine, run: sa.Row) -> Journal:
    if (state := (ledger.find(engine, run.id) or run).state) in LIVE:
        raise RefusedError(409, f"{run.id} is {state}, so nothing was deleted. End it first, with outlast cancel.")
    return Journal.open(rules.store(run.id))


def _branches(rules: Rules) -> list[str]:
    """A submitted job cannot branch, but the administrator can make one beside the server's runs."""
    return [str(folder) for folder in (rules.folder / "runs").glob("*") if not is_run_id(folder.name)]
