"""`outlast rm` and `outlast gc` for a server's runs. A removed run keeps its row, since its charges stand."""

import shutil
import threading
import uuid
from contextlib import suppress

import sqlalchemy as sa

from outlast.runs import layout
from outlast.runs.journal.journal import Journal
from outlast.runs.maintenance.dependents import named_paths
from outlast.runs.maintenance.gc import plan_collection, plan_removal
from outlast.server import uploads
from outlast.server.config import ServerConfig
from outlast.server.protocol import UNFINISHED_STATES, RefusedError, is_run_id
from outlast.server.queue import ledger, processes
from outlast.server.queue.database import RunRow
from outlast.storage.records import Json

lock = threading.Lock()
"""Held while an ended run's files are deleted, and while an ended run is queued again, so the two never overlap."""


def has_journal_entry(config: ServerConfig, run_id: str, number: int) -> bool:
    """Return whether a run's journal has the entry with this number, in the server's folder or in its bucket."""
    path = layout.entry(number)
    if (config.run_folder(run_id) / path).exists():
        return True
    return bool(config.bucket) and config.store(run_id).exists(path)


def is_removed(config: ServerConfig, run: RunRow) -> bool:
    """Return whether an ended run's files have been deleted, by `outlast rm` or by hand."""
    if run.state in UNFINISHED_STATES:
        return False
    if config.bucket:  # A listing must not ask the bucket about each of its runs.
        return not config.inputs_folder(run.id).exists()
    if has_journal_entry(config, run.id, 1):
        return False
    # A run that never began to train has no journal either, but it still has its inputs.
    once_had_journal = config.process_folder(run.id).exists() and (run.charged > 0 or run.state == "completed")
    return once_had_journal or not config.inputs_folder(run.id).exists()


def remove(config: ServerConfig, engine: sa.Engine, run: RunRow, dry_run: bool) -> Json:
    """Delete an ended run's files, with the uploads that only it uses, and return a report of what is freed."""
    with lock:
        journal = _open_ended_run(config, engine, run)
        _require_unused_as_model(config, engine, run, journal.store.url)
        plan = plan_removal(journal, _possible_branches(config))
        report = plan.report()
        upload_size_by_inode = uploads.unshared_sizes(config.inputs_folder(run.id))
        report["bytes"] += sum(upload_size_by_inode.values())
        if not dry_run:
            plan.carry_out()
            _delete_inputs_and_process_folder(config, run.id)
            uploads.delete_if_unused(config.uploads_folder(run.user_id), upload_size_by_inode)
        return report


def free_checkpoints(config: ServerConfig, engine: sa.Engine, run: RunRow, dry_run: bool, everything: bool) -> Json:
    """Delete an ended run's checkpoints as `outlast gc` does, and return a report of what is freed."""
    with lock:
        journal = _open_ended_run(config, engine, run)
        if not journal.state.entries:
            return {"bytes": 0, "what": "0 checkpoints", "kept": []}
        plan = plan_collection(journal, _possible_branches(config), everything)
        report = plan.report()
        if not dry_run:
            plan.carry_out()
        return report


def clear_for_restart(config: ServerConfig, run_id: str) -> None:
    """Clear the folders of a removed run whose job has been submitted again.

    Whatever is still in the run's folder was not written by us, so it is moved aside and not deleted.
    """
    _delete_inputs_and_process_folder(config, run_id)
    folder = config.run_folder(run_id)
    with suppress(OSError):
        folder.rmdir()
    if folder.exists():
        folder.rename(folder.with_name(f"{run_id}-kept-{uuid.uuid4().hex[:6]}"))


def _require_unused_as_model(config: ServerConfig, engine: sa.Engine, run: RunRow, run_url: str) -> None:
    """Refuse to remove a run while another run that still has its files uses it as a model."""
    for other in ledger.runs_that_mention(engine, run.id):
        other_job = processes.runnable_job(config, other.id, ledger.job_of(engine, other.id))
        if not is_removed(config, other) and run_url in named_paths(other_job):
            name = other.id if other.user_id == run.user_id else "Another user's run"
            raise RefusedError(409, f"{name} uses {run.id} as a model, so nothing was deleted. Remove that first.")


def _delete_inputs_and_process_folder(config: ServerConfig, run_id: str) -> None:
    for folder in (config.process_folder(run_id), config.inputs_folder(run_id)):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


def _open_ended_run(config: ServerConfig, engine: sa.Engine, run: RunRow) -> Journal:
    """Return a run's journal, or refuse if the database now shows the run as queued or running."""
    current = ledger.find(engine, run.id) or run
    if current.state in UNFINISHED_STATES:
        fix = "End it first, with outlast cancel."
        raise RefusedError(409, f"{run.id} is {current.state}, so nothing was deleted. {fix}")
    return Journal.open(config.store(run.id))


def _possible_branches(config: ServerConfig) -> list[str]:
    """Return the folders among the server's runs that the server did not make.

    A submitted job cannot branch from a checkpoint, but the administrator can make a branch there, which needs it.
    """
    return [str(folder) for folder in (config.folder / "runs").glob("*") if not is_run_id(folder.name)]
