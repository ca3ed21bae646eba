"""Becoming a run's supervisor: checking the folder and its holder, running set-up, and appending the claim.

This module is the `Supervision` that launchers are given.
"""

import logging
import re
import threading
import time
import uuid
from base64 import b64decode
from collections.abc import Callable
from contextlib import ExitStack, closing

from outlast.errors import InputError, OutlastError, RefusedError
from outlast.job.identity import differences, identity, stored_function_names
from outlast.job.recorded import as_continued, as_recorded
from outlast.job.settings.job import Job
from outlast.launchers.interface import LaunchContext, Launcher, RunRequest
from outlast.runs import layout, lease
from outlast.runs.bundle.stored_files import fetch_stored_files, keep_stored_files
from outlast.runs.journal.entries import Claimed, Warned
from outlast.runs.journal.journal import FencedError, Journal
from outlast.runs.journal.messages import Resolved
from outlast.runs.journal.state import RunState
from outlast.runs.maintenance.export_links import link_exports
from outlast.runs.maintenance.late_uploads import recover_from_disconnect
from outlast.runs.maintenance.salvage import check_journal_is_whole
from outlast.runs.set_up import announcing_set_up
from outlast.runs.views.reader import open_reader
from outlast.storage.records import Json
from outlast.storage.store import READER_PATIENCE_SECONDS, Store, open_store
from outlast.supervisor.branching import check_branch, parent_of, refuse_changes
from outlast.supervisor.loop import Supervisor
from outlast.supervisor.main_thread import run_supervisor
from outlast.supervisor.single_tasks import prepare
from outlast.system.signals import StoppedError
from outlast.system.threads import in_background
from outlast.trackers.processes import catch_up_trackers, feeding_trackers

log = logging.getLogger("outlast")
_PROBE = "probe-"
# These may be in a new run's folder. A platform's processes look for each other there before it holds a run.
_HARMLESS_NAMES = {"lost+found", ".DS_Store", layout.NODES, layout.SET_ASIDE}
# What a command that was killed before its claim may have left in each folder.
_LEFT_BEFORE_CLAIM = {
    layout.PROMPTS: re.compile(r"[0-9a-f]{32}\.npy"),
    layout.INPUTS: re.compile(r"^([0-9a-f]{32}|scratch-[0-9a-f]{8}|\.[0-9a-f]{32}\.outlast-partial)$"),
    layout.JOURNAL: re.compile(f"^{_PROBE}"),
    "claims": re.compile(r"^set-up\.json$"),
}
_HOW_TO_CHANGE = "Put those back to continue; or give a new name to start again, with --from RUN to keep its progress."


def supervise(request: RunRequest, make_launcher: Callable[[LaunchContext], Launcher]) -> int:
    """Claim the run and supervise it in this process until it ends. Return the exit status."""
    if request.store.uploads_late:
        _wait_until_free(request, Journal.open(request.store))
        recover_from_disconnect(request.store)
    journal = open_journal(request.store)
    with ExitStack() as stack:
        setting_up = stack.enter_context(ExitStack())
        setting_up.enter_context(announcing_set_up(request.store.url, request.job))
        checked = next_claim(request, journal)
        if not checked:
            return 0
        claim, prepared = checked
        job = Job.model_validate(claim.job)
        wake = threading.Event()
        context = LaunchContext(request.store, claim.run_id, job, request.spawner, wake)
        launcher = stack.enter_context(closing(make_launcher(context)))
        _append_claim(journal, claim, prepared, request.take_over)
        lease.abandoned.discard(request.store.url)
        setting_up.close()
        with feeding_trackers(job.trackers, request.store.url):
            try:
                return run_supervisor(Supervisor(journal, job, launcher, wake), journal, request.signals).exit_status
            except FencedError:
                raise
            except BaseException:
                # This process may live on, as a notebook's does, and must not seem to hold the run.
                try:
                    in_background(lambda: lease.leave(request.store, journal.state.claim)).result(1)
                except (OutlastError, TimeoutError):
                    lease.abandoned.add(request.store.url)
                raise


def _append_claim(journal: Journal, claim: Claimed, prepared: Resolved, take_over: bool) -> None:
    """Append the claim, after the file of prompts that it names and before set-up's warnings."""
    if prepared.trained_prompts:
        # The file is named by its content, so a rival's write does no harm.
        path = layout.trained_prompts(claim.facts["trained_prompts"])
        journal.store.write(path, b64decode(prepared.trained_prompts), durable=True)
    claims_before = journal.state.claim
    while True:
        try:
            journal.append(claim)
            break
        except FencedError:
            journal.refresh()
            # The supervisor that is being taken over goes on writing entries until the claim is in.
            if not take_over or journal.state.claim != claims_before or not journal.state.claim:
                raise InputError(f"{journal.store.url}: another supervisor claimed the run just now.") from None
    migration_warnings = prepared.migrated.warnings if prepared.migrated else []
    for warning in migration_warnings + prepared.warnings:
        if warning not in journal.state.warnings:
            journal.append(Warned(warning, warning))


def open_journal(store: Store) -> Journal:
    """Open a run's journal. For a new run, first make sure that the folder can be read and holds nothing foreign."""
    # A wrong address should not take as long to report as an outage may last.
    impatient_store = open_store(store.url, min(store.patience_seconds, 2 * READER_PATIENCE_SECONDS))
    try:
        names = impatient_store.names()
    except RefusedError as error:
        raise InputError(f"{error} Or choose another folder with --dir.") from None
    journal = Journal.open(store)
    if journal.state.entries:
        check_journal_is_whole(journal)
        return journal
    foreign = _foreign_names(store, names)
    # A rival may have begun the run meanwhile, and then the files are the run's.
    if foreign and not journal.refresh():
        raise InputError(
            f"{store.url} is not a run's folder: it holds {', '.join(foreign[:3])}. Nothing was changed. "
            "Choose another name, or an empty folder with --dir."
        )
    return journal


def _foreign_names(store: Store, top_level_names: list[str]) -> list[str]:
    """Return what a folder without a journal holds that no command of ours can have left there."""
    foreign = [name for name in top_level_names if name not in _LEFT_BEFORE_CLAIM and name not in _HARMLESS_NAMES]
    for folder, pattern in _LEFT_BEFORE_CLAIM.items():
        foreign += [f"{folder}/{name}" for name in store.names(folder) if not pattern.search(name)]
    return foreign


def next_claim(request: RunRequest, journal: Journal) -> tuple[Claimed, Resolved] | None:
    """Run set-up, and return the claim to append with what set-up found; or None if the run has nothing left to do.

    The job's frames and functions are copied into the run here, so that a scheduler's job finds them there.
    """
    _wait_until_free(request, journal)
    claim, prepared = _set_up(request, journal)
    is_done = _is_already_done(journal.state, claim)
    if journal.state.freed and not is_done:
        raise InputError(
            f"{request.store.url} cannot go on, because outlast gc or rm has freed its checkpoints. Put the job's "
            "settings back; or give a new name, with model.pretrained=RUN to start from this run's export."
        )
    keep_stored_files(request.store, claim.job)
    if is_done:
        link_exports(request.store, journal.state)
        catch_up_trackers(request.job.trackers, request.store, journal.state.entries)
        return None
    return claim, prepared


def _wait_until_free(request: RunRequest, journal: Journal) -> None:
    """Return once no live supervisor holds the run, and raise `InputError` if one does."""
    state = journal.state
    # A claim would reach another machine's mount of a cloud drive too late to fence its supervisor.
    can_fence = lease.is_here(state.holder) or not request.store.uploads_late
    if (request.take_over and can_fence) or not lease.is_supervised(request.store, state):
        return
    if not lease.is_here(state.holder) and _lets_lease_run_out(request, journal):
        return
    if lease.is_supervised(request.store, state):
        advice = "Watch it with outlast status, end it with outlast stop, or claim it with --take-over."
        if not can_fence:
            advice = "End it there first: on a cloud drive, only one machine at a time may have a run."
        holder = f"process {state.holder['pid']} on {state.holder['host']}"
        raise InputError(f"{request.store.url} is held by {holder}. {advice}")


def _lets_lease_run_out(request: RunRequest, journal: Journal) -> bool:
    """Watch a supervisor on another machine, and return whether a whole lease passes without a sign of life.

    The wait is timed here, because that machine's clock may be wrong.
    """
    state = journal.state
    store = request.store
    log.warning("Waiting to see whether the supervisor on %s is alive.", state.holder["host"])
    first_seen = (state.claim, lease.last_renewal(store, state))
    deadline = time.monotonic() + lease.LEASE_SECONDS
    while (state.claim, lease.last_renewal(store, state)) == first_seen and lease.is_supervised(store, state):
        if time.monotonic() > deadline:
            return True
        if request.signals.first:
            raise StoppedError("Stopped while waiting for the run.")
        time.sleep(0.5)
        journal.refresh()
    return False


def _set_up(request: RunRequest, journal: Journal) -> tuple[Claimed, Resolved]:
    """Run set-up and build the claim, refusing a job that would change the run or its parent's model."""
    state = journal.state
    store = request.store
    parent = parent_of(request, state)
    parent_settings = open_reader(parent["run"]).settings if parent else None
    fetch_stored_files(store, request.job.model_dump(mode="json"))
    if state.claim:
        prepared = prepare(request, as_continued(request.job, state.job), run=store.url)
    elif parent and parent_settings:
        prepared = prepare(request, as_recorded(request.job, parent_settings), parent=parent["run"])
    else:
        prepared = prepare(request, request.job)
    resolved_job = Job.model_validate(prepared.job)
    launcher = request.job.compute.launcher
    if not state.entries or (store.is_local and launcher != "local"):
        _prove_create_if_absent(store, launcher)
    # Set-up takes a while, and a rival may have claimed the run meanwhile.
    if journal.refresh():
        _wait_until_free(request, journal)
    if state.claim:
        began = prepared.migrated or state
        recorded_identity = identity(Job.model_validate(began.job), began.content)
        changes = differences(recorded_identity, identity(resolved_job, prepared.content))
        problem = f"{store.url} began with other settings or data"
        refuse_changes(request.job, changes, problem, _how_to_change(request, state, changes))
    elif parent_settings:
        check_branch(request.job, resolved_job, parent_settings)
    run_id = state.run_id or uuid.uuid4().hex[:16]
    facts = _facts_to_record(state, prepared)
    claim = Claimed(run_id, lease.this_process(), prepared.job, prepared.content, prepared.keys, facts, parent)
    return claim, prepared


def _how_to_change(request: RunRequest, state: RunState, changes: dict[str, str]) -> str:
    """Return the advice for a job that differs from its run. An edited function is most often a mended one."""
    if "the content of data.train" in changes and state.trained:
        return f"{_HOW_TO_CHANGE} If new rows have arrived: outlast update {request.store.url}"
    if not stored_function_names(request.job) or not state.stored:
        return _HOW_TO_CHANGE
    last_checkpoint = f"{request.store.url}@{state.stored[-1].step}"
    return (
        "Put those back to continue; or give the job a new name, "
        f"with --from {last_checkpoint} to go on from the run's last checkpoint."
    )


def _facts_to_record(state: RunState, prepared: Resolved) -> Json:
    """Return the facts from set-up that the run lacks. What a rank has found out since, such as its steps, stands."""
    facts = {}
    for name, value in prepared.facts.items():
        if name not in state.facts or name in ("trained_prompts", "evals_of_trained_rows"):
            facts[name] = value
    if prepared.migrated:
        facts |= prepared.migrated.facts
    return facts


def _is_already_done(state: RunState, claim: Claimed) -> bool:
    """Return whether the run has completed, with every eval and export that this claim's job asks for."""
    if not state.ended or state.ended.state != "completed":
        return False
    recorded = Job.model_validate(state.job).changed(data={"split": None})
    given = Job.model_validate(claim.job).changed(data={"split": None})
    if state.unmigrated and state.freed:
        # Results that would be made again under today's rules stand, because their checkpoints are gone.
        is_same_work = recorded.evals.keys() == given.evals.keys() and recorded.exports == given.exports
    else:
        is_same_work = recorded == given and state.keys == claim.keys
    return is_same_work and all(result.state == "completed" for result in state.results.values())


def _prove_create_if_absent(store: Store, launcher: str) -> None:
    """Refuse a store on which a second create of one file can succeed, since the journal's fence depends on that."""
    path = f"{layout.JOURNAL}/{_PROBE}{uuid.uuid4().hex}"
    works = store.create(path, b"first") and not store.create(path, b"second")
    store.delete(path)
    if not works:
        raise InputError(
            f"{store.url} cannot create a file only if it is absent (If-None-Match on S3), and a run's "
            "safety rests on that. Choose another store with --dir."
        )
    if launcher != "local" and not store.fences_other_machines:
        raise InputError(
            f"{store.url} has no hard links, so it cannot keep the supervisors of several machines apart. Use the "
            "local launcher, or give --dir another folder or a bucket's own URL."
        )
