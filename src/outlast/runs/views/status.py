"""A run's state as `outlast status --json` shows it."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal

from outlast.job.recorded import as_shown
from outlast.runs import layout, ranking
from outlast.runs.journal.entries import CheckpointCommitted, Work
from outlast.runs.journal.messages import ABANDONED, WAIT_FOR_DATA, Progress
from outlast.runs.journal.state import Attempt, Result, RunState
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.storage.streams import renamed


def open_progress(store: Store, state: RunState) -> Progress:
    """The open attempt's, if there is one."""
    return stored_progress(store, state.attempt.number) if state.attempt else Progress()


def stored_progress(store: Store, attempt: int) -> Progress:
    return store.read_message(layout.progress(attempt), Progress) or Progress()


def status_of(store: Store, state: RunState, progress: Progress, supervised: bool) -> Json:
    """`progress` is the open attempt's."""
    last = progress or (state.attempts[-1].progress if state.attempts else progress)
    peak_memory = max((each.peak_memory for each in _progresses(state, progress)), default=0) or None
    best = ranking.chosen(state) if state.job.get("best") else None
    unended = "queued" if state.queued else "running" if supervised else "interrupted"
    name = state.ended.state if state.ended else unended
    is_live = name == "running"
    attempts = [
        _attempt(state, *pair, is_live) for pair in zip(state.attempts, _progresses(state, progress), strict=True)
    ]
    return {
        "name": state.job["name"],
        "run_id": state.run_id,
        "path": store.url,
        "state": name,
        "message": state.ended.message if state.ended else "",
        "waiting": waiting_for(store, state),
        "step": max(state.step, last.step if is_live or state.trained else 0),
        "reached_step": max(state.step, last.step),
        "saved_step": state.step,
        "steps": state.known.steps,
        "used_seconds": state.used_seconds + progress.seconds,
        "created": state.created,
        "updated": max(state.updated, progress.time),
        "supervisor_pid": state.holder["pid"] or None,
        "supervisor_host": state.holder["host"] or None,
        "latest": last.metrics,
        "speed": speed_of(state, progress) | ({} if is_live else {"seconds_left": None}),
        "time": _time_spent(state, progress, is_live),
        "attempts": attempts,
        "checkpoints": [checkpoint_status(store, state, checkpoint) for checkpoint in state.stored],
        "freed": bool(state.freed),
        "damaged": [{"step": c.step, "path": store.location(c.path)} for c in state.damaged],
        "last_commit": state.last_commit,
        "best": best
        and {"step": best.step, "metric": state.job["best"]["metric"], "value": ranking.score(state, best)},
        "evals": _evals(state, is_live),
        "exports": [_export(store, state, result) for result in published_exports(state).values()],
        "failed_exports": [
            _failed_export(store, state, result) for result in exports(state) if result.state == "failed"
        ],
        "parent": state.parent and {key: state.parent[key] for key in ("run", "run_id", "step")},
        "changes": state.changes,
        "warnings": list(state.warnings.values()),
        "facts": state.facts | {"peak_memory": peak_memory, "phases": last.phases},
        "content": state.content,
        "settings": as_shown(state.job),
    }


def waiting_for(store: Store, state: RunState) -> str:
    """Why a scheduler has not started the run, as far as the command that follows it has heard."""
    said = state.queued and store.read_json(layout.waiting(state.claim + 1))
    return str(said["reason"]) if said and said["handle"] == state.queued else ""


def _attempt(state: RunState, attempt: Attempt, progress: Progress, is_live: bool) -> Json:
    found = {key: getattr(attempt, key) for key in ("number", "outcome", "message", "pids", "ranks", "resumes")}
    is_open = attempt is state.attempt
    # The next supervisor will record just this.
    found |= {"outcome": "lost", "message": ABANDONED} if is_open and not is_live else {}
    return found | {
        "cause": str(attempt.cause or ""),
        "started": attempt.started,
        "ended": attempt.ended,
        "last_seen": last_seen(attempt, progress),
        "step": progress.step if progress else None,
        "lost_steps": 0 if is_open and is_live else lost_steps(state, attempt, progress),
    }


def last_seen(attempt: Attempt, progress: Progress) -> float:
    """When it ended. One that is open or lost has only a last sign of life, and another node's clock may be wrong."""
    if attempt.ended and attempt.outcome != "lost":
        return attempt.ended
    return min(max(attempt.started, attempt.pids_known, progress.time), attempt.ended or math.inf)


def lost_steps(state: RunState, attempt: Attempt, progress: Progress) -> int:
    """Those that it is known to have taken, and that must be taken again."""
    if attempt.void_after is None and state.trained:
        return 0
    kept = state.step if attempt.void_after is None else attempt.void_after
    return max(0, progress.step - max(kept, attempt.resumes))


def exports(state: RunState) -> list[Result]:
    """For each of the job's exports, that of the checkpoint to ship, or else its newest."""
    shipped = ranking.chosen(state)
    made = [r for r in state.results.values() if r.work.kind == "export" and state.is_current(r.work)]
    newest = {r.work.name: r for r in sorted(made, key=lambda r: bool(shipped and r.work.step == shipped.step))}
    return [newest[name] for name in state.job["exports"] if name in newest]


def published_exports(state: RunState) -> dict[str, Result]:
    return {result.work.name: result for result in exports(state) if result.state == "completed"}


def checkpoint_status(store: Store, state: RunState, checkpoint: CheckpointCommitted) -> Json:
    path, metrics = checkpoint.location or store.location(checkpoint.path), scores(state, checkpoint.step)
    copied = {key: getattr(checkpoint, key) for key in ("step", "name", "size", "milestone")}
    return copied | {"path": path, "metrics": checkpoint.metrics | metrics}


def scores(
    state: RunState, step: int, of_export: int | None = None, part: Literal["metrics", "spread"] = "metrics"
) -> Json:
    """Every eval's metrics (or spread) for one model, as `<eval>/<metric>`."""
    results = (state.results.get(state.work("eval", name, step, of_export).id) for name in state.job["evals"])
    return {f"{r.work.name}/{name}": value for r in results if r for name, value in r.score.get(part, {}).items()}


def scores_by_step(status: Json) -> dict[int, Json]:
    """The same, from a status, as rows to lay over those of the metrics."""
    rows: dict[int, Json] = {}
    for result in status["evals"]:
        named = {f"{result['name']}/{name}": value for name, value in result["metrics"].items()}
        rows.setdefault(result["step"], {"step": result["step"]}).update(named)
    return rows


def with_scores(rows: Iterable[Json], scores: dict[int, Json]) -> Iterator[Json]:
    ours = {name for row in scores.values() for name in row} - {"step"}
    return ((row if ours.isdisjoint(row) else renamed(row, ours)) | scores.get(row["step"], {}) for row in rows)


def _evals(state: RunState, is_live: bool) -> list[Json]:
    found: dict[Work, Json] = {}
    for checkpoint in state.checkpoints:
        found |= {work: {"state": "pending", "metrics": {}} for work in state.unscored(checkpoint)}
    found |= {started.work: {"state": "running" if is_live else "pending", "metrics": {}} for started in state.running}
    for result in state.results.values():
        details = {key: result.score.get(key, empty) for key, empty in (("metrics", {}), ("spread", {}), ("notes", []))}
        found[result.work] = {"state": result.state, "message": result.message, "time": result.time, **details}
    return [
        {"name": work.name, "step": work.step, **found[work]}
        for work in sorted(found, key=lambda work: (work.step, work.name))
        if work.kind == "eval" and not work.of_export and state.is_current(work)
    ]


def _export(store: Store, state: RunState, result: Result) -> Json:
    return {
        "name": result.work.name,
        "format": state.job["exports"][result.work.name]["format"],
        "step": result.work.step,
        "path": store.location(layout.exported(result.path)),
        "size": sum(file["size"] for file in result.files.values()),
        "metrics": scores(state, result.work.step, result.number),
        "spread": scores(state, result.work.step, result.number, "spread"),
    }


def _failed_export(store: Store, state: RunState, result: Result) -> Json:
    kept = state.unscored_exports.get(result.work.id)
    return {"name": result.work.name, "message": result.message, "path": kept and store.location(layout.exported(kept))}


def _progresses(state: RunState, progress: Progress) -> list[Progress]:
    return [attempt.progress or (progress if attempt is state.attempt else Progress()) for attempt in state.attempts]


def speed_of(state: RunState, progress: Progress) -> Json:
    last = next((each for each in reversed(_progresses(state, progress)) if each.step_seconds), Progress())
    facts, rate, pace = state.known, last.tokens_per_second, last.step_seconds
    flops, peak = facts.flops_per_token, facts.matrix_rate
    if (state.job.get("train") or {}).get("rewards"):
        flops = None  # Its tokens are generated, and only some of them then get a backward pass.
    return {
        "step_seconds": pace,
        "tokens_per_second": rate,
        "matrix_share": rate * flops / (peak * (facts.ranks or 1)) if rate and flops and peak else None,  # MFU
        "seconds_left": (facts.steps - last.step) * pace if facts.steps and pace and progress else None,
    }


def _time_spent(state: RunState, progress: Progress, is_live: bool) -> Json:
    """Where the wall time went. Goodput is the time of kept steps over the time from the first step to the last."""
    spent = dict.fromkeys(("training", "data", "setup", "blocked", "lost", "restarts", "paused"), 0.0)
    spent["setup"] = state.known.prepare_seconds
    first = last = previous = None
    for attempt, each in zip(state.attempts, _progresses(state, progress), strict=True):
        if each.began is None:
            continue
        stepping = each.stepping_seconds
        kept = stepping if attempt is state.attempt and is_live else attempt.kept_seconds
        spent["training"] += kept
        spent["lost"] += max(0, stepping - kept)
        spent["data"] += each.phases.get(WAIT_FOR_DATA, 0)  # a part of the steps' time
        spent["blocked"] += each.blocked_seconds
        if last is None or previous is None:
            spent["setup"] += each.began - state.attempts[0].started
        else:
            spent["restarts" if attempt.claim == previous.claim else "paused"] += max(0, each.began - last)
        first, last, previous = first or each.began, each.began + stepping + each.blocked_seconds, attempt
    wall = last - first if first and last else 0
    return spent | {"goodput": min(1.0, spent["training"] / wall) if wall > 0 else None}
