"""What a run's stored rows say about the model that it ships: against its baselines, its start, and another run."""

from collections import Counter
from dataclasses import asdict

from outlast.errors import InputError
from outlast.job.identity import rows_key
from outlast.runs.views.comparison import objective_basis
from outlast.runs.views.label_scores import overall_metrics, scores_by_label
from outlast.runs.views.pairing import SETTINGS_THAT_JUDGE, Scored, pair_by_content, pair_by_id, paired_metric
from outlast.runs.views.quoted import rows_kind
from outlast.runs.views.reader import RunReader
from outlast.runs.views.verdict import verdicts
from outlast.storage.records import Json


def results_of(run: RunReader) -> Json:
    """Return the verdicts on the model that a run ships, its classifiers' details, and its answers before and after.

    Evals of the test rows come first.
    """
    evals = run.settings["evals"]
    trains = run.settings["entrypoint"] or run.settings["data"]["train"]
    results: Json = {"verdicts": [asdict(verdict) for verdict in verdicts(run)], "classifiers": [], "drift": []}
    for name in sorted(evals, key=lambda name: evals[name].get("split") != "test"):
        try:
            result = run.result_of(name, None if trains else 0)
        except InputError:
            continue
        step = result.work.step
        spread = result.score.get("spread", {})
        overall = {metric: result.metrics[metric] for metric in overall_metrics(result.metrics)}
        found = {"eval": name, "step": step, "metrics": overall, "spread": {key: spread.get(key) for key in overall}}
        if evals[name]["type"] == "drift":
            rows = [row for row in run.predictions(name, step) if "prediction" in row]
            results["drift"].append(found | {"rows": rows})
        elif labels := scores_by_label(result.metrics, spread):
            details = run.details(name, step)
            found |= {"labels": labels, "confusions": details.get("confusions"), "coverage": details.get("coverage")}
            found["calibration_rows"] = details.get("classifier", {}).get("calibration", {}).get("rows")
            results["classifiers"].append(found)
    return results


def without_label_metrics(status: Json) -> Json:
    """Return a status without the precision and recall of each label, which `results_of` gives for one model."""
    bulky = set()
    evals = []
    for result in status["evals"]:
        kept = overall_metrics(result["metrics"])
        bulky |= {f"{result['name']}/{metric}" for metric in result["metrics"].keys() - kept}
        evals.append(_without(result, result["metrics"].keys() - kept))
    checkpoints = [_without(checkpoint, bulky) for checkpoint in status["checkpoints"]]
    exports = [_without(export, bulky) for export in status["exports"]]
    return status | {"evals": evals, "checkpoints": checkpoints, "exports": exports}


def _without(scored: Json, metrics: set[str]) -> Json:
    """Return a copy of a part of a status, whose `metrics` and any `spread` lack these names."""
    parts = [part for part in ("metrics", "spread") if part in scored]
    return scored | {
        part: {name: value for name, value in scored[part].items() if name not in metrics} for part in parts
    }


def difference_between(a: RunReader, b: RunReader) -> Json:
    """Compare what two runs ship by A's quoted score, row by row. If that cannot be done, `problem` says why.

    Only rows that both runs held out are paired. Finding those among other rows takes `outlast diff`, which reads the
    data and may load the models.
    """
    statuses = a.status(), b.status()
    quoted, quoted_b = (status["quoted"] for status in statuses)
    if not quoted or not quoted_b:
        return {"problem": "One of them has no score yet."}
    name = quoted["eval"]
    metric = quoted["metric"]
    settings = a.settings["evals"][name]
    settings_b = b.settings["evals"].get(name, {})
    if any(settings.get(key) != settings_b.get(key) for key in SETTINGS_THAT_JUDGE):
        return {"problem": f"They do not both have the eval {name}, with the same way of judging."}
    try:
        scored = _scored(a, name, quoted["step"])
        scored_b = _scored(b, name, quoted_b["step"])
    except InputError:
        return {"problem": f"One of them has not been scored by {name} yet."}

    has_same_tokens = len({rows_key(run.read_state().keys[f"eval/{name}"]) for run in (a, b)}) == 1
    keys = Counter(row.get("key") for row in scored.rows)
    has_same_rows = None not in keys and keys == Counter(row.get("key") for row in scored_b.rows)
    if not (has_same_tokens or has_same_rows):
        return {"problem": f"They were scored on different rows by {name}."}
    if "own" in (rows_kind(settings), rows_kind(settings_b)):
        return {"problem": f"{name} has files of its own, which one of them may have trained on."}
    if settings["type"] == "loss":
        bases = [objective_basis(status, with_settings=True) for status in statuses]
        if not has_same_tokens or bases[0] != bases[1]:
            return {"problem": "Their losses are over different tokens, or of different objectives."}

    pairs = pair_by_content(scored.rows, scored_b.rows) if has_same_rows else pair_by_id(scored.rows, scored_b.rows)
    if any(pair.a.get("answer") != pair.b.get("answer") for pair in pairs):
        return {"problem": "They expect different answers to the same rows."}
    difference = paired_metric(metric, scored, pairs)
    if not difference:
        return {"problem": f"The stored rows do not give {name}/{metric}."}
    lower_is_better = scored.is_lower_better(metric)
    found = asdict(difference) | {"metric": f"{name}/{metric}", "better": difference.better(lower_is_better)}
    if lower_is_better:
        found |= {"wins": difference.losses, "losses": difference.wins}
    return found


def _scored(run: RunReader, eval_name: str, step: int) -> Scored:
    samples = run.settings["evals"][eval_name].get("samples", 1)
    return Scored(run.result_of(eval_name, step).score, run.predictions(eval_name, step), samples)
