"""A run's state as `outlast status --json` shows it."""

from collections.abc import Iterable, Iterator

from outlast.runs import layout, ranking
from outlast.runs.entries import CheckpointCommitted, Json, Work
from outlast.runs.state import Result, RunState
from outlast.runs.store import Store
from outlast.runs.streams import renamed


def open_progress(store: Store, state: RunState) -> Json:
    """The open attempt's progress, or nothing."""
    return (state.attempt and store.read_json(layout.progress(state.attempt.number))) or {}


def status_of(store: Store, state: RunState, progress: Json, supervised: bool) -> Json:
    """`progress` is the open attempt's, or empty."""
    last = progress or (state.attempts[-1].progress if state.attempts else {})
    best = ranking.chosen(state) if state.job.get("best") else None
    name = (
        state.ended.state if state.ended else "queued" if state.queued else "running" if supervised else "interrupted"
    )
    return {
        "name": state.job["name"],
        "run_id": state.run_id,
        "path": store.url,
        "state": name,
        "message": state.ended.message if state.ended else "",
        "step": max(state.step, last.get("step", 0) if name == "running" or state.trained else 0),
        "steps": state.facts.get("steps"),
        "used_seconds": state.used_seconds + progress.get("seconds", 0),
        "created": state.created,
        "updated": max(state.updated, progress.get("time", 0)),
        "supervisor_pid": state.holder.get("pid"),
        "supervisor_host": state.holder.get("host"),
        "latest": last.get("metrics", {}),
        "speed": speed_of(state, progress),
        "time": _time_spent(state, progress),
        "attempts": [
            {key: getattr(attempt, key) for key in _ATTEMPT_KEYS} | {"step": attempt.progress.get("step")}
            for attempt in state.attempts
        ],
        "checkpoints": [checkpoint_status(store, state, checkpoint) for checkpoint in state.checkpoints],
        "damaged": [{"step": c.step, "path": store.location(c.path)} for c in state.damaged],
        "last_commit": state.last_commit,
        "best": best
        and {"step": best.step, "metric": state.job["best"]["metric"], "value": ranking.score(state, best)},
        "evals": _evals(state),
        "exports": [_export(store, state, result) for result in exports(state) if result.state == "completed"],
        "failed_exports": [
            _failed_export(store, state, result) for result in exports(state) if result.state == "failed"
        ],
        "parent": state.parent and {key: state.parent[key] for key in ("run", "run_id", "step")},
        "changes": state.changes,
        "warnings": list(state.warnings.values()),
        "facts": state.facts | {"peak_memory": _peak_memory(state, progress), "phases": last.get("phases", {})},
        "settings": state.job,
    }


_ATTEMPT_KEYS = ("number", "outcome", "cause", "message", "pids", "ranks", "resumes", "started", "ended")


def exports(state: RunState) -> list[Result]:
    """For each of the job's exports, that of the checkpoint to ship, or else its newest."""
    shipped = ranking.chosen(state)
    made = [r for r in state.results.values() if r.work.kind == "export" and state.is_current(r.work)]
    newest = {r.work.name: r for r in sorted(made, key=lambda r: bool(shipped and r.work.step == shipped.step))}
    return [newest[name] for name in state.job["exports"] if name in newest]


def checkpoint_status(store: Store, state: RunState, checkpoint: CheckpointCommitted) -> Json:
    return {
        "step": checkpoint.step,
        "path": checkpoint.location or store.location(checkpoint.path),
        "name": checkpoint.name,
        "size": checkpoint.size,
        "milestone": checkpoint.milestone,
        "metrics": checkpoint.metrics | scores(state, checkpoint.step),
    }


def scores(state: RunState, step: int, of_export: int | None = None, part: str = "metrics") -> Json:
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


def _evals(state: RunState) -> list[Json]:
    found: dict[Work, Json] = {}
    for checkpoint in state.checkpoints:
        found |= {work: {"state": "pending", "metrics": {}} for work in state.unscored(checkpoint)}
    found |= {started.work: {"state": "running", "metrics": {}} for started in state.running}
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


def _progresses(state: RunState, progress: Json) -> list[Json]:
    return [attempt.progress or (progress if attempt is state.attempt else {}) for attempt in state.attempts]


def _peak_memory(state: RunState, progress: Json) -> int | None:
    return max((each.get("peak_memory", 0) for each in _progresses(state, progress)), default=0) or None


def speed_of(state: RunState, progress: Json) -> Json:
    last = next((each for each in reversed(_progresses(state, progress)) if each.get("step_seconds")), {})
    rate, flops, peak = (
        last.get("tokens_per_second"),
        state.facts.get("flops_per_token"),
        state.facts.get("matrix_rate"),
    )
    steps = state.facts.get("steps")
    return {
        "step_seconds": last.get("step_seconds"),
        "tokens_per_second": rate,
        "matrix_share": rate * flops / (peak * state.facts.get("ranks", 1)) if rate and flops and peak else None,
        "seconds_left": (steps - last["step"]) * last["step_seconds"] if steps and last and progress else None,
    }


def _time_spent(state: RunState, progress: Json) -> Json:
    """Where the wall time went. Goodput is the time of kept steps over the time from the first step to the last."""
    spent = dict.fromkeys(("training", "setup", "blocked", "lost", "restarts", "paused"), 0.0)
    spent["setup"] = state.facts.get("prepare_seconds", 0)
    first = last = previous = None
    for attempt, each in zip(state.attempts, _progresses(state, progress), strict=True):
        if "began" not in each:
            continue
        stepping = each["stepping_seconds"]
        kept = stepping if attempt is state.attempt else attempt.kept_seconds
        spent["training"] += kept
        spent["lost"] += max(0, stepping - kept)
        spent["blocked"] += each["blocked_seconds"]
        if last is None or previous is None:
            spent["setup"] += each["began"] - state.attempts[0].started
        else:
            spent["restarts" if attempt.claim == previous.claim else "paused"] += max(0, each["began"] - last)
        first, last, previous = first or each["began"], each["began"] + stepping + each["blocked_seconds"], attempt
    wall = last - first if first and last else 0
    return spent | {"goodput": min(1.0, spent["training"] / wall) if wall > 0 else None}
