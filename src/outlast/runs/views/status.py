"""A run's state as `outlast status --json` shows it. The keys of these dicts are part of the public interface.

The journal has an attempt's progress only once the attempt has ended. So most functions here also take `progress`: the
latest `Progress` of the open attempt, which is empty if there is no such attempt.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal

from outlast.job.recorded import without_bulky_settings
from outlast.runs import layout, ranking
from outlast.runs.journal.entries import CheckpointCommitted, Work
from outlast.runs.journal.messages import ABANDONED, WAIT_FOR_DATA, Progress
from outlast.runs.journal.state import Attempt, Result, RunState
from outlast.runs.views.quoted import quoted_score
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.storage.streams import rename_reserved


def open_progress(store: Store, state: RunState) -> Progress:
    """Return the latest progress of the run's open attempt, or an empty `Progress` if no attempt is open."""
    return stored_progress(store, state.attempt.number) if state.attempt else Progress()


def stored_progress(store: Store, attempt: int) -> Progress:
    """Return the progress that an attempt's rank 0 wrote last, or an empty `Progress` if it has written none."""
    return store.read_message(layout.progress(attempt), Progress) or Progress()


def status_of(store: Store, state: RunState, progress: Progress, supervised: bool) -> Json:
    """Return a run's whole status, given its open attempt's `progress` and whether its supervisor is alive."""
    state_name = _state_name(state, supervised)
    is_live = state_name == "running"
    attempts = _attempts_with_progress(state, progress)
    latest = progress
    if not latest and state.attempts:
        latest = state.attempts[-1].progress
    speed = speed_of(state, progress)
    if not is_live:
        speed["seconds_left"] = None
    peak_memory = max((attempt_progress.peak_memory for _, attempt_progress in attempts), default=0)
    failed_exports = [result for result in exports(state) if result.state == "failed"]
    evals = _eval_statuses(state, is_live)
    return {
        "name": state.job["name"],
        "run_id": state.run_id,
        "path": store.url,
        "state": state_name,
        "message": state.ended.message if state.ended else "",
        "waiting": waiting_for(store, state),
        "step": max(state.step, latest.step) if is_live or state.trained else state.step,
        "reached_step": max(state.step, latest.step),
        "saved_step": state.step,
        "steps": state.metadata.steps,
        "used_seconds": state.used_seconds + progress.seconds,
        "created": state.created,
        "updated": max(state.updated, progress.time),
        "supervisor_pid": state.holder["pid"] or None,
        "supervisor_host": state.holder["host"] or None,
        "latest": latest.metrics,
        "speed": speed,
        "time": _time_spent(state, progress, is_live),
        "attempts": [_attempt_status(state, attempt, its_progress, is_live) for attempt, its_progress in attempts],
        "checkpoints": [_checkpoint_status(store, state, checkpoint) for checkpoint in state.stored],
        "freed": bool(state.freed),
        "damaged": [{"step": damaged.step, "path": store.location(damaged.path)} for damaged in state.damaged],
        "last_commit": state.last_commit,
        "best": _best_status(state),
        "quoted": _quoted_status(state, evals),
        "evals": evals,
        "exports": [_export_status(store, state, result) for result in published_exports(state).values()],
        "failed_exports": [_failed_export_status(store, state, result) for result in failed_exports],
        "parent": {key: state.parent[key] for key in ("run", "run_id", "step")} if state.parent else None,
        "changes": state.changes,
        "warnings": list(state.warnings.values()),
        "facts": state.facts | {"peak_memory": peak_memory or None, "phases": latest.phases},
        "content": state.content,
        "settings": without_bulky_settings(state.job),
    }


def _state_name(state: RunState, supervised: bool) -> str:
    """Return how the run ended, or else `queued`, `running`, or `interrupted` if its supervisor has died."""
    if state.ended:
        return state.ended.state
    if state.queued:
        return "queued"
    return "running" if supervised else "interrupted"


def waiting_for(store: Store, state: RunState) -> str:
    """Return the scheduler's reason for not having started a queued run, or an empty string if none is known.

    The reason is what the command that follows the run last heard and stored.
    """
    if not state.queued:
        return ""
    report = store.read_json(layout.waiting(state.claim + 1))
    is_about_this_job = report and report["handle"] == state.queued
    return str(report["reason"]) if is_about_this_job else ""


def _attempts_with_progress(state: RunState, progress: Progress) -> list[tuple[Attempt, Progress]]:
    """Pair each attempt with its last progress: `progress` for the open attempt, and the journal's for the others."""
    return [(attempt, progress if attempt is state.attempt else attempt.progress) for attempt in state.attempts]


def _attempt_status(state: RunState, attempt: Attempt, progress: Progress, is_live: bool) -> Json:
    is_open = attempt is state.attempt
    # An open attempt that has no supervisor is shown as the next supervisor will record it.
    is_abandoned = is_open and not is_live
    return {
        "number": attempt.number,
        "outcome": "lost" if is_abandoned else attempt.outcome,
        "message": ABANDONED if is_abandoned else attempt.message,
        "pids": attempt.pids,
        "ranks": attempt.ranks,
        "resumes": attempt.resumes,
        "cause": str(attempt.cause or ""),
        "started": attempt.started,
        "ended": attempt.ended,
        "last_seen": last_seen(attempt, progress),
        "step": progress.step if progress else None,
        "lost_steps": 0 if is_open and is_live else lost_steps(state, attempt, progress),
    }


def last_seen(attempt: Attempt, progress: Progress) -> float:
    """Return when an attempt ended, or the time of its last sign of life if it is open or was lost."""
    if attempt.ended and attempt.outcome != "lost":
        return attempt.ended
    last_sign_of_life = max(attempt.started, attempt.pids_known, progress.time)
    # The time in `progress` comes from another node's clock, which may be ahead.
    return min(last_sign_of_life, attempt.ended or math.inf)


def lost_steps(state: RunState, attempt: Attempt, progress: Progress) -> int:
    """Return the number of steps that an attempt is known to have taken, and that have to be taken again."""
    if attempt.void_after is None and state.trained:
        return 0
    kept_step = state.step if attempt.void_after is None else attempt.void_after
    return max(0, progress.step - max(kept_step, attempt.resumes))


def _best_status(state: RunState) -> Json | None:
    best = ranking.checkpoint_to_ship(state) if state.job.get("best") else None
    if not best:
        return None
    return {"step": best.step, "metric": state.job["best"]["metric"], "value": ranking.score(state, best)}


def _quoted_status(state: RunState, evals: list[Json]) -> Json | None:
    """Return the score to quote: of the checkpoint to ship, or of the model of a job that trains nothing."""
    if shipped := ranking.checkpoint_to_ship(state):
        return quoted_score(state.fair_evals, evals, shipped.step)
    only_scores = state.job.get("model") and not state.job["data"]["train"]
    return quoted_score(state.fair_evals, evals, 0) if only_scores else None


def exports(state: RunState) -> list[Result]:
    """Return one result, completed or failed, for each of the job's exports that has any.

    It is the result for the checkpoint to ship, or else the export's newest result.
    """
    shipped = ranking.checkpoint_to_ship(state)
    newest = {}
    of_shipped = {}
    for result in state.results.values():
        work = result.work
        if work.kind == "export" and state.is_current(work):
            newest[work.name] = result
            if shipped and work.step == shipped.step:
                of_shipped[work.name] = result
    return [of_shipped.get(name, newest[name]) for name in state.job["exports"] if name in newest]


def published_exports(state: RunState) -> dict[str, Result]:
    """Return the job's exports that are ready to use, by name."""
    return {result.work.name: result for result in exports(state) if result.state == "completed"}


def _checkpoint_status(store: Store, state: RunState, checkpoint: CheckpointCommitted) -> Json:
    return {
        "step": checkpoint.step,
        "name": checkpoint.name,
        "size": checkpoint.size,
        "milestone": checkpoint.milestone,
        "path": checkpoint.location or store.location(checkpoint.path),
        "metrics": checkpoint.metrics | scores(state, checkpoint.step),
    }


def scores(
    state: RunState, step: int, of_export: int | None = None, part: Literal["metrics", "spread"] = "metrics"
) -> Json:
    """Return every eval's metrics for one model, under names of the form `<eval>/<metric>`.

    The model is the checkpoint at `step`, or its export by the try numbered `of_export`. With `part="spread"`, the
    values are the metrics' statistics instead.
    """
    values = {}
    for eval_name in state.job["evals"]:
        if result := state.results.get(state.work("eval", eval_name, step, of_export).id):
            for name, value in result.score.get(part, {}).items():
                values[f"{eval_name}/{name}"] = value
    return values


def scores_by_step(status: Json) -> dict[int, Json]:
    """Return the evals' metrics in a status as one row for each step, with `step` and names like `<eval>/<metric>`."""
    rows: dict[int, Json] = {}
    for result in status["evals"]:
        row = rows.setdefault(result["step"], {"step": result["step"]})
        for name, value in result["metrics"].items():
            row[f"{result['name']}/{name}"] = value
    return rows


def with_scores(rows: Iterable[Json], scores: dict[int, Json]) -> Iterator[Json]:
    """Yield each row of training metrics with the eval scores of its step added, from `scores_by_step`.

    A training metric that has the name of a score gets an underscore after its name.
    """
    score_names = {name for row in scores.values() for name in row} - {"step"}
    for row in rows:
        metrics = row if score_names.isdisjoint(row) else rename_reserved(row, score_names)
        yield metrics | scores.get(row["step"], {})


def _eval_statuses(state: RunState, is_live: bool) -> list[Json]:
    """Return the pending, running and finished evals of checkpoints under the current settings, by step and name."""
    details: dict[Work, Json] = {}
    for checkpoint in state.checkpoints:
        for work in state.unscored(checkpoint):
            details[work] = {"state": "pending", "metrics": {}}
    for started in state.running:
        details[started.work] = {"state": "running" if is_live else "pending", "metrics": {}}
    for result in state.results.values():
        details[result.work] = {
            "state": result.state,
            "message": result.message,
            "time": result.time,
            "metrics": result.metrics,
            "spread": result.score.get("spread", {}),
            "notes": result.score.get("notes", []),
        }
    evals = [work for work in details if work.kind == "eval" and not work.of_export and state.is_current(work)]
    evals.sort(key=lambda work: (work.step, work.name))
    return [{"name": work.name, "step": work.step, **details[work]} for work in evals]


def _export_status(store: Store, state: RunState, result: Result) -> Json:
    return {
        "name": result.work.name,
        "format": state.job["exports"][result.work.name]["format"],
        "step": result.work.step,
        "path": store.location(layout.exported(result.path)),
        "size": sum(file["size"] for file in result.files.values()),
        "metrics": scores(state, result.work.step, result.number),
        "spread": scores(state, result.work.step, result.number, "spread"),
        "notes": [
            note
            for scoring in state.results.values()
            if scoring.work.of_export == result.number and state.is_current(scoring.work)
            for note in scoring.score.get("notes", ())
        ],
    }


def _failed_export_status(store: Store, state: RunState, result: Result) -> Json:
    """Describe a failed export. Its `path` is set if its files were written whole, and only not published."""
    try_path = state.unscored_exports.get(result.work.id)
    path = store.location(layout.exported(try_path)) if try_path else None
    return {"name": result.work.name, "message": result.message, "path": path}


def speed_of(state: RunState, progress: Progress) -> Json:
    """Return the run's seconds a step, tokens a second, MFU (as `matrix_share`) and seconds left, or None for each.

    The figures come from the latest attempt that measured its speed.
    """
    measured = Progress()
    for _, attempt_progress in _attempts_with_progress(state, progress):
        if attempt_progress.step_seconds:
            measured = attempt_progress
    metadata = state.metadata
    seconds_left = None
    if progress and metadata.steps and measured.step_seconds:
        seconds_left = (metadata.steps - measured.step) * measured.step_seconds
    return {
        "step_seconds": measured.step_seconds,
        "tokens_per_second": measured.tokens_per_second,
        "matrix_share": _mfu(state, measured.tokens_per_second),
        "seconds_left": seconds_left,
    }


def _mfu(state: RunState, tokens_per_second: float | None) -> float | None:
    """Return the model's FLOP/s as a share of all ranks' peak FLOP/s, or None if that is not known."""
    if (state.job.get("train") or {}).get("rewards"):
        return None  # The tokens are generated, and only some of them then get a backward pass.
    metadata = state.metadata
    peak_flops = metadata.matrix_rate
    if not (tokens_per_second and metadata.flops_per_token and peak_flops):
        return None
    return tokens_per_second * metadata.flops_per_token / (peak_flops * (metadata.ranks or 1))


def _time_spent(state: RunState, progress: Progress, is_live: bool) -> Json:
    """Return the seconds of wall time that went to each purpose, and the goodput.

    `training` is the time of the steps that were kept, and `lost` of those that were not. `data` is a part of those
    two. Goodput is `training` divided by the time from the first step to the last.
    """
    spent = dict.fromkeys(("training", "data", "setup", "blocked", "scoring", "lost", "restarts", "paused"), 0.0)
    spent["setup"] = state.metadata.prepare_seconds
    first_step_began = 0.0
    last_step_ended = 0.0
    previous: Attempt | None = None
    for attempt, its_progress in _attempts_with_progress(state, progress):
        began = its_progress.began
        if began is None:
            continue
        stepping = its_progress.stepping_seconds
        kept = stepping if attempt is state.attempt and is_live else attempt.kept_seconds
        spent["training"] += kept
        spent["lost"] += max(0, stepping - kept)
        spent["data"] += its_progress.phases.get(WAIT_FOR_DATA, 0)
        spent["blocked"] += its_progress.blocked_seconds
        spent["scoring"] += its_progress.scoring_seconds
        if previous is None:
            spent["setup"] += began - state.attempts[0].started
            first_step_began = began
        else:
            # Under a new claim, the run had stopped until somebody repeated its command.
            gap = "restarts" if attempt.claim == previous.claim else "paused"
            spent[gap] += max(0, began - last_step_ended)
        last_step_ended = began + stepping + its_progress.blocked_seconds + its_progress.scoring_seconds
        previous = attempt
    wall_seconds = last_step_ended - first_step_began
    goodput = min(1.0, spent["training"] / wall_seconds) if wall_seconds > 0 else None
    return spent | {"goodput": goodput}
