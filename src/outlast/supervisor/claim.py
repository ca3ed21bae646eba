"""Becoming a run's supervisor: checking the folder and its holder, set-up, identity, and the claim."""

import logging
import re
import threading
import time
import uuid
from base64 import b64decode
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict

from outlast.errors import InputError, OutlastError, RefusedError
from outlast.job.identity import differences, identity
from outlast.job.recorded import as_continued, as_recorded
from outlast.job.settings.job import Job
from outlast.launchers.interface import Launcher, Request, Site
from outlast.runs import layout, lease
from outlast.runs.journal.entries import Claimed, Warned
from outlast.runs.journal.journal import FencedError, Journal
from outlast.runs.journal.messages import Resolved
from outlast.runs.journal.state import RunState
from outlast.runs.maintenance.export_links import link_exports
from outlast.runs.maintenance.salvage import check_journal_is_whole, salvaged
from outlast.runs.views.reader import commit_at, journal_of, open_run
from outlast.storage.records import Json
from outlast.storage.store import READER_PATIENCE_SECONDS, Store, open_store
from outlast.supervisor.loop import Supervisor
from outlast.supervisor.main_thread import guard
from outlast.supervisor.single_tasks import prepare
from outlast.system.signals import StoppedError
from outlast.system.threads import in_background
from outlast.trackers.processes import catch_up_trackers, feeding_trackers

log = logging.getLogger("outlast")
# A platform's processes look for each other in the folder before it holds a run.
_NOT_FILES = {"lost+found", ".DS_Store", layout.NODES}
_PROBE = "probe-"
_PROMPTS_FILE = re.compile(r"[0-9a-f]{32}\.npy")


def supervise(request: Request, make_launcher: Callable[[Site], Launcher]) -> int:
    """Take the run to an ending, in this process. Returns the exit status."""
    journal = open_journal(request.store)
    if not (checked := next_claim(request, journal)):
        return 0
    claim, prepared = checked
    warnings = (prepared.migrated.warnings if prepared.migrated else []) + prepared.warnings
    job, wake = Job.model_validate(claim.job), threading.Event()
    with closing(make_launcher(Site(request.store, claim.run_id, job, request.spawner, wake))) as launcher:
        _store_prompts(request.store, claim, prepared)
        try:
            journal.append(claim)
        except FencedError:
            raise InputError(f"{request.store.url}: another supervisor claimed the run just now.") from None
        for warning in warnings:
            if warning not in journal.state.warnings:
                journal.append(Warned(warning, warning))
        with feeding_trackers(job.trackers, request.store.url):
            try:
                return guard(Supervisor(journal, job, launcher, wake), journal, request.signals).exit_status
            except BaseException as error:
                if not isinstance(error, FencedError):
                    with suppress(OutlastError, TimeoutError):
                        in_background(lambda: lease.leave(request.store, journal.state.claim)).result(1)
                raise


def _store_prompts(store: Store, claim: Claimed, prepared: Resolved) -> None:
    """Before the claim that names the file. It is named by its content, so a rival's write does no harm."""
    if prepared.trained_prompts:
        path = layout.trained_prompts(claim.facts["trained_prompts"])
        store.write(path, b64decode(prepared.trained_prompts), durable=True)


def open_journal(store: Store) -> Journal:
    """The run's journal; for a new run, once the folder is known to be empty and able to hold one."""
    # A wrong address should not take as long to report as an outage may last.
    quick = open_store(store.url, min(store.patience_seconds, 2 * READER_PATIENCE_SECONDS))
    try:
        names = quick.names()
    except RefusedError as error:
        raise InputError(f"{error} Or choose another folder with --dir.") from None
    journal = Journal.open(store)
    if journal.state.entries:
        check_journal_is_whole(journal)
        return journal
    foreign = [name for name in names if name not in (layout.JOURNAL, layout.PROMPTS) and name not in _NOT_FILES]
    foreign += [f"{layout.PROMPTS}/{name}" for name in store.names(layout.PROMPTS) if not _PROMPTS_FILE.search(name)]
    foreign += [name for name in store.names(layout.JOURNAL) if not name.startswith(_PROBE)]
    if foreign and not journal.refresh():
        raise InputError(
            f"{store.url} is not a run's folder: it holds {', '.join(foreign[:3])}. Nothing was changed. "
            "Choose another name, or an empty folder with --dir."
        )
    return journal


def next_claim(request: Request, journal: Journal) -> tuple[Claimed, Resolved] | None:
    """The claim to append, and what set-up found. None if the run has nothing left to do."""
    _wait_until_free(request, journal)
    claim, prepared = _check(request, journal)
    if _is_already_done(journal.state, claim):
        link_exports(request.store, journal.state)
        catch_up_trackers(request.job.trackers, request.store, journal.state.entries)
        return None
    if journal.state.freed:
        raise InputError(
            f"{request.store.url} cannot go on, because outlast gc or rm has freed its checkpoints. Put the job's "
            "settings back; or give a new name, with model.pretrained=RUN to start from this run's export."
        )
    return claim, prepared


def _wait_until_free(request: Request, journal: Journal) -> None:
    """A holder elsewhere is alive if it renews its lease, and dead if it lets that run out while we watch."""
    state, store = journal.state, request.store
    if request.take_over or not lease.is_supervised(store, state):
        return
    if not lease.is_here(state.holder):
        log.warning("Waiting to see whether the supervisor on %s is alive.", state.holder["host"])
        first, deadline = (state.claim, lease.renewed(store, state)), time.monotonic() + lease.LEASE_SECONDS
        while (state.claim, lease.renewed(store, state)) == first and lease.is_supervised(store, state):
            if time.monotonic() > deadline:
                return
            if request.signals.first:
                raise StoppedError("Stopped while waiting for the run.")
            time.sleep(0.5)
            journal.refresh()
    if lease.is_supervised(store, state):
        raise InputError(
            f"{store.url} is held by process {state.holder['pid']} on {state.holder['host']}. "
            "Watch it with outlast status, end it with outlast stop, or claim it with --take-over."
        )


def _check(request: Request, journal: Journal) -> tuple[Claimed, Resolved]:
    """Run set-up, and refuse a job that is not this run's."""
    state, store = journal.state, request.store
    parent = _parent(request, state)
    earlier = state.job if state.claim else parent and open_run(parent["run"]).settings
    if state.claim:
        prepared = prepare(request, as_continued(request.job, state.job), run=store.url)
    elif parent and earlier:
        prepared = prepare(request, as_recorded(request.job, earlier), parent=parent["run"])
    else:
        prepared = prepare(request, request.job)
    job = Job.model_validate(prepared.job)
    if not state.entries:
        _prove_create_if_absent(store)
    if journal.refresh():
        _wait_until_free(request, journal)
    if state.claim:
        began = prepared.migrated or state
        changed = differences(identity(Job.model_validate(began.job), began.content), identity(job, prepared.content))
        _refuse(request.job, changed, f"{store.url} began with other settings or data", _HOW_TO_CHANGE)
    elif earlier:
        check_branch(request.job, job, earlier)
    # What a rank has since found out, such as the steps that fit a time, stands.
    facts = {
        name: value for name, value in prepared.facts.items() if name not in state.facts or name == "trained_prompts"
    }
    facts |= prepared.migrated.facts if prepared.migrated else {}
    run_id = state.run_id or uuid.uuid4().hex[:16]
    claim = Claimed(run_id, lease.this_process(), prepared.job, prepared.content, prepared.keys, facts, parent)
    return claim, prepared


_HOW_TO_CHANGE = "Put those back to continue; or give a new name to start again, with --from RUN to keep its progress."


def check_branch(given: Job, resolved: Job, parent: Json) -> None:
    """`parent` is the settings of the run that it branches from."""
    changed = differences(identity(Job.model_validate(parent), {}), identity(resolved, {}))
    fixed = {k: v for k, v in changed.items() if k.startswith(("model", "train.optimizer")) and "dropout" not in k}
    _refuse(given, fixed, "A branch keeps its parent's model and optimizer", "Put those back.")


def _is_already_done(state: RunState, claim: Claimed) -> bool:
    if not state.ended or state.ended.state != "completed":
        return False
    began, given = (Job.model_validate(job).changed(data={"split": None}) for job in (state.job, claim.job))
    is_same_work = began == given and state.keys == claim.keys
    if state.unmigrated and state.freed:  # What would be made again stands, as its checkpoints are gone.
        is_same_work = (began.evals.keys(), began.exports) == (given.evals.keys(), given.exports)
    return is_same_work and all(each.state == "completed" for each in state.results.values())


def _refuse(job: Job, changed: dict[str, str], problem: str, fix: str) -> None:
    # A default that follows from changed data has no line of its own to point at.
    lines = [f"  {job.place(key.removeprefix('the content of '))}: {text}" for key, text in changed.items()]
    if lines:
        raise InputError("\n".join([f"{problem}:", *lines, fix]))


def _parent(request: Request, state: RunState) -> Json | None:
    if not request.parent:
        return None
    if state.claim:
        if state.parent and _name_and_step(request.parent)[1] in (None, state.parent["step"]):
            return None
        raise InputError(f"{request.store.url} already holds a run. --from starts a new one: add name=<another name>.")
    return branch_point(request.parent)


def _name_and_step(text: str) -> tuple[str, int | None]:
    name, at, step = text.rpartition("@")
    return (name, int(step)) if at and step.isdigit() else (text, None)


def branch_point(text: str) -> Json:
    """What `--from` names."""
    name, wanted = _name_and_step(text)
    run = open_run(name)
    theirs = journal_of(run).state
    unlisted = wanted is not None and not theirs.checkpoint(wanted) and salvaged(journal_of(run).store, theirs, wanted)
    commit = unlisted or commit_at(run, theirs.step or None if wanted is None else wanted)
    return {"run": run.path, "run_id": theirs.run_id, "step": commit.step, "checkpoint": asdict(commit)}


def _prove_create_if_absent(store: Store) -> None:
    path = f"{layout.JOURNAL}/{_PROBE}{uuid.uuid4().hex}"
    try:
        works = store.create(path, b"first") and not store.create(path, b"second")
    except NotImplementedError:
        works = False
    store.delete(path)
    if not works:
        raise InputError(
            f"{store.url} cannot create a file only if it is absent (hard links, or If-None-Match on S3), and a run's "
            "safety rests on that. Choose another store with --dir."
        )
