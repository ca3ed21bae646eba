"""From a request to a place in the queue. The cheap refusals come first, and all of them before any upload."""

from collections.abc import Mapping
from contextlib import nullcontext

import sqlalchemy as sa

from outlast.errors import InputError
from outlast.runs.journal.journal import Journal
from outlast.server.admission import file_checks, job_checks, uploads
from outlast.server.protocol import LIVE, RefusedError
from outlast.server.queue import accounts, ledger, removal
from outlast.server.rules import Rules
from outlast.storage.records import Json


def submit(rules: Rules, engine: sa.Engine, user: sa.Row, tree: Json, files: Mapping[str, str]) -> tuple[str, bool]:
    """The run's id, and whether it is new."""
    job, stored = job_checks.checked_job(tree, rules)
    uploads.check_names(files)
    if not user.trusted:
        job_checks.check_settings(job)
    job_checks.check_paths(job, stored, files, rules, user.trusted, lambda run: bool(ledger.find(engine, run, user)))
    run_id = job_checks.run_id_of(user.id, stored, files)
    # `user` was read before this, so an identical request that has since reserved is found here or not counted there.
    if (known := ledger.find(engine, run_id)) and not removal.is_removed(rules, known):
        return run_id, False
    ledger.check_balance(user, stored)
    if (ranks := stored["compute"]["ranks"]) > rules.slots:
        raise InputError(f"The job has {ranks} ranks, and this server runs {rules.slots} at most.", "compute.ranks")
    found = uploads.stored(rules.uploads(user.id), files, rules.upload_bytes)
    if not user.trusted:
        file_checks.inspect_uploads(stored, found, rules)

    def install() -> None:
        if known:
            removal.make_room(rules, run_id)
        uploads.install(found, rules.inputs(run_id))

    with removal.lock if known else nullcontext():
        return run_id, ledger.submit(engine, user.id, run_id, stored, install, known)


def requeue(rules: Rules, engine: sa.Engine, run: sa.Row, time: str | None) -> None:
    """Continue a run that ended early. `time` replaces its `budget.time`, also while it waits."""
    with removal.lock:
        # Read again: the same request, sent twice, may have queued it already.
        run, stored = ledger.find(engine, run.id) or run, ledger.job_of(engine, run.id)
        limit = time or stored["budget"]["time"]
        before, after = accounts.milliseconds(stored["budget"]["time"]), accounts.milliseconds(limit)
        if run.state in LIVE and after == before:
            return
        if removal.is_removed(rules, run):
            raise RefusedError(409, f"{run.id} has been removed. To begin it again, submit its job.")
        if run.state == "completed":
            raise RefusedError(409, f"{run.id} is completed, so there is nothing to continue.")
        if not after or after * run.ranks < run.charged or (run.state == "out_of_budget" and after <= before):
            raise RefusedError(409, f"{run.id} has used up {limit}. Give a larger total with --time.")
        if time:
            stored["budget"]["time"] = f"{after / 1000:.3f}s"
        if run.state in LIVE:
            return ledger.change_budget(engine, run, stored)
        state = Journal.open(rules.store(run.id)).state
        if state.freed:
            raise RefusedError(409, f"outlast gc has freed the checkpoints of {run.id}, so it cannot go on.")
        ledger.requeue(engine, run, stored, state.entries)
