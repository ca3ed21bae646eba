"""From a request to a place in the queue. The cheap refusals come first, and all of them before any upload."""

from collections.abc import Mapping
from contextlib import nullcontext

import sqlalchemy as sa

from outlast.errors import InputError
from outlast.runs.journal.journal import Journal
from outlast.server import uploads
from outlast.server.admission import file_checks, job_checks
from outlast.server.config import ServerConfig
from outlast.server.protocol import UNFINISHED_STATES, RefusedError
from outlast.server.queue import accounts, ledger, removal
from outlast.server.queue.database import RunRow, UserRow
from outlast.storage.records import Json


def submit(
    config: ServerConfig, engine: sa.Engine, user: UserRow, submitted: Json, hash_by_name: Mapping[str, str]
) -> tuple[str, bool]:
    """Check a job, reserve its budget and queue it. Return the run's id, and whether the run is new.

    `hash_by_name` lists the job's files. An identical job gets the run that exists, unless that run was removed.
    """
    job, stored_job = job_checks.parse_job(submitted, config)
    uploads.check_names(hash_by_name)
    if not user.trusted:
        job_checks.check_settings(job)

    def may_use_run(other_id: str) -> bool:
        return ledger.find(engine, other_id, viewer=user) is not None

    job_checks.check_paths(job, stored_job, hash_by_name, config, user.trusted, may_use_run)
    run_id = job_checks.run_id_of(user.id, stored_job, hash_by_name)
    # `user` was read before this look-up. So if an identical request has reserved its budget in the meantime, either
    # its run is found here, or its reservation is not in the balance that is checked next.
    existing_run = ledger.find(engine, run_id)
    if existing_run and not removal.is_removed(config, existing_run):
        return run_id, False
    ledger.check_balance(user, stored_job)
    ranks = stored_job["compute"]["ranks"]
    if ranks > config.slots:
        raise InputError(f"The job has {ranks} ranks, and this server runs {config.slots} at most.", "compute.ranks")
    file_by_name = uploads.locate(config.uploads_folder(user.id), hash_by_name, config.upload_bytes)
    if not user.trusted:
        file_checks.check_uploads(stored_job, file_by_name, config)

    def install_files() -> None:
        if existing_run:
            removal.clear_for_restart(config, run_id)
        uploads.link_into_run(file_by_name, config.inputs_folder(run_id))

    with removal.lock if existing_run else nullcontext():
        is_new = ledger.submit(engine, user.id, run_id, stored_job, install_files, removed_run=existing_run)
    return run_id, is_new


def requeue(config: ServerConfig, engine: sa.Engine, run: RunRow, new_time: str | None) -> None:
    """Queue a run again that ended early. `new_time` replaces its `budget.time`, which a waiting run also allows."""
    with removal.lock:
        # The row is read again because the same request, sent twice, may have queued the run already.
        run = ledger.find(engine, run.id) or run
        stored_job = ledger.job_of(engine, run.id)
        time_limit = new_time or stored_job["budget"]["time"]
        old_ms = accounts.parse_milliseconds(stored_job["budget"]["time"])
        new_ms = accounts.parse_milliseconds(time_limit)
        if run.state in UNFINISHED_STATES and new_ms == old_ms:
            return
        if removal.is_removed(config, run):
            raise RefusedError(409, f"{run.id} has been removed. To begin it again, submit its job.")
        if run.state == "completed":
            raise RefusedError(409, f"{run.id} is completed, so there is nothing to continue.")
        is_spent = not new_ms or new_ms * run.ranks < run.charged
        if is_spent or (run.state == "out_of_budget" and new_ms <= old_ms):
            raise RefusedError(409, f"{run.id} has used up {time_limit}. Give a larger total with --time.")
        if new_time:
            stored_job["budget"]["time"] = f"{new_ms / 1000:.3f}s"
        if run.state in UNFINISHED_STATES:
            ledger.change_budget(engine, run, stored_job)
            return
        state = Journal.open(config.store(run.id)).state
        if state.freed:
            raise RefusedError(409, f"outlast gc has freed the checkpoints of {run.id}, so it cannot go on.")
        ledger.requeue(engine, run, stored_job, state.entries)
