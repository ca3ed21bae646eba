"""Deciding which figure several runs can fairly be ranked by.

A figure is one run's value of a metric. Its basis is everything that decides that value, apart from the trained
weights. Runs share a figure only if they share its basis: a loss per token falls with a smaller vocabulary, for
example, and any score moves with the rows that it is computed on.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from outlast.job.identity import is_scored_as_now, rows_key
from outlast.job.settings.job import Job
from outlast.runs.views.quoted import main_metric
from outlast.storage.records import Json

Basis = dict[str, object]
"""The things that a figure depends on, each under the words that tell a user what differs between two runs."""

_PER_TOKEN_METRIC = re.compile(r"(.*_)?(loss|perplexity|ppl|nll|kl|entropy)")
_SETTINGS_OF_THE_LOSS = {
    "dpo": ("beta", "label_smoothing"),
    "distill": ("kd_ratio", "temperature"),
    "grpo": ("rewards", "generations", "max_new_tokens", "top_p", "top_k", "skip_truncated", "beta", "temperature"),
}
# The setting that names the model which an objective's loss compares with.
_REFERENCE_MODEL = {"dpo": "model.pretrained", "distill": "train.teacher"}
# Metrics that can stand in for a `loss` eval's loss. Each depends on fewer settings than the loss does.
_STAND_INS = ("perplexity", "bits_per_byte", "reward_accuracy")
# Settings of an eval that cannot change its score.
_INCIDENTAL = ("every", "timeout", "compute", "baseline", "batch_size")
# Groups of `data` settings.
_HOW_ROWS_ARE_ASKED = ("system", "chat_template", "template_kwargs")
_HOW_ROWS_ARE_CUT = ("seq_len", "window", "truncate")
_HOW_ROWS_ARE_TAKEN = ("train", "validation", "test", "stratify", "shuffle", "skip_steps", "split")


@dataclass(frozen=True)
class ComparedRun:
    """A run that is compared with others."""

    status: Json
    keys: Mapping[str, str]
    """The run's work keys, which hash each eval's settings and tokens."""
    evals: Json
    """The settings of the run's evals, with paths that mean the same for all the runs."""


@dataclass(frozen=True)
class Figure:
    """One run's value of a metric, with what that value depends on."""

    metric: str
    value: float
    lower_is_better: bool
    bases: list[Basis]
    """Runs share the figure if they agree in any one of these. The last is the least strict."""
    result: Json = field(default_factory=dict)
    """The item of the status's `evals` that has the value. It is empty for a metric that the loop reports."""


@dataclass(frozen=True)
class Comparison:
    """The figures to show for several runs, and whether the runs may be ranked by them."""

    figures: list[Figure | None]
    """A figure for each run in order, or None for a run that has no score."""
    is_shared: bool
    differing: list[str]
    """What keeps the runs from sharing their main figure. They may still share a stand-in."""


def compare(entrants: Sequence[ComparedRun], by: str | None = None) -> Comparison:
    """Choose the first figure that all scored runs share. If they share none, choose each run's own main figure.

    `by` names an eval's metric to take as every run's main figure.
    """
    figures_by_run = [list(_figures_of(entrant, by)) for entrant in entrants]
    main_figures = [figures[0] if figures else None for figures in figures_by_run]
    scored = [figure for figure in main_figures if figure]
    if _are_shared(scored):
        return Comparison(main_figures, is_shared=True, differing=[])
    differing = _differences(scored)
    for metric in dict.fromkeys(figure.metric for figures in figures_by_run for figure in figures):
        candidates = [_figure_for(metric, figures) for figures in figures_by_run]
        found = [figure for figure in candidates if figure]
        if len(found) == len(scored) and _are_shared(found):
            return Comparison(candidates, is_shared=True, differing=differing)
    return Comparison(main_figures, is_shared=False, differing=differing)


def _figure_for(metric: str, figures: list[Figure]) -> Figure | None:
    return next((figure for figure in figures if figure.metric == metric), None)


def _are_shared(figures: list[Figure]) -> bool:
    """Return whether several runs' figures are of the same metric, and all agree in at least one of their bases."""
    if not figures:
        return True
    if len({(figure.metric, figure.lower_is_better, len(figure.bases)) for figure in figures}) > 1:
        return False
    bases_by_strictness = zip(*(figure.bases for figure in figures), strict=True)
    return any(_are_all_equal(bases) for bases in bases_by_strictness)


def _are_all_equal(bases: Sequence[Basis]) -> bool:
    return all(basis == bases[0] for basis in bases)


def _differences(figures: list[Figure]) -> list[str]:
    """Return the words for each thing in which the figures' metrics or least strict bases differ."""
    bases = [{"the metric": (figure.metric, figure.lower_is_better)} | figure.bases[-1] for figure in figures]
    labels = dict.fromkeys(label for basis in bases for label in basis)
    return [label for label in labels if any(basis.get(label) != bases[0].get(label) for basis in bases)]


def _figures_of(entrant: ComparedRun, by: str | None) -> Iterator[Figure]:
    """Yield a run's main figure, which is the score of the checkpoint that it ships, and then any stand-ins for it.

    The main figure is that of `best.metric`; or else of the task's own metric, such as accuracy; or else of the first
    eval; or else the loop's last reported loss. It is never of the test rows.
    """
    if "settings" not in entrant.status:  # The run never started.
        return
    settings = entrant.status["settings"]
    evals = {
        name: spec
        for name, spec in settings["evals"].items()
        if spec.get("split") != "test" and spec["type"] != "drift"
    }
    unfair = entrant.status["facts"].get("evals_of_trained_rows", ())
    answering = {name: spec for name, spec in evals.items() if spec["type"] == "generate" and name not in unfair}
    metrics = {name: _shipped_result(entrant.status, name).get("metrics", {}) for name in answering}
    of_task = main_metric(answering, metrics)
    chosen = by or (settings["best"] or {}).get("metric") or "/".join(of_task or ()) or next(iter(evals), "")
    eval_name, _, metric = chosen.partition("/")
    if eval_name in settings["evals"]:
        yield from _eval_figures(entrant, eval_name, metric)
    elif not by and (figure := _reported_figure(entrant.status)):
        yield figure
    if of_task and not by and settings["evals"].get(eval_name, {}).get("type") == "loss":
        yield from _eval_figures(entrant, *of_task)


def _reported_figure(status: Json) -> Figure | None:
    """Return the figure of a metric that the loop reports: the best `best.metric`, or else the last loss or reward."""
    if best := status["settings"]["best"]:
        metric = best["metric"]
        value = (status["best"] or {}).get("value")
        lower_is_better = best["mode"] != "max"
    else:
        # With rewards, the loss stays near 0 whatever the model learns.
        metric = "reward" if _objective(status) == "grpo" else "loss"
        value = status["latest"].get(metric)
        lower_is_better = metric == "loss"
    if value is None:
        return None
    return Figure(metric, value, lower_is_better, [_reported_basis(status, is_last_step=not best)])


def _eval_figures(entrant: ComparedRun, eval_name: str, metric: str) -> Iterator[Figure]:
    """Yield the figure of an eval's metric, and then its stand-ins. An empty `metric` means the eval's main one."""
    settings = entrant.status["settings"]
    result = _shipped_result(entrant.status, eval_name)
    metrics = result.get("metrics", {})
    if not metric:
        metric = "loss" if "loss" in metrics else next(iter(metrics), "")
    if metrics.get(metric) is None:
        return
    best = settings["best"]
    full_name = f"{eval_name}/{metric}"
    has_mode = best and best["metric"] == full_name
    lower_is_better = best["mode"] != "max" if has_mode else _is_lower_better(result, metric)
    yield Figure(full_name, metrics[metric], lower_is_better, eval_bases(entrant, result, metric), result)

    prefix, slash, last_part = metric.rpartition("/")
    if settings["evals"][eval_name]["type"] != "loss" or last_part not in ("loss", "perplexity", "cross_entropy"):
        return
    for name in _STAND_INS:
        stand_in = prefix + slash + name
        if metrics.get(stand_in) is not None:
            bases = eval_bases(entrant, result, stand_in)
            lower_is_better = _is_lower_better(result, stand_in)
            yield Figure(f"{eval_name}/{stand_in}", metrics[stand_in], lower_is_better, bases, result)


def _shipped_result(status: Json, eval_name: str) -> Json:
    """Return an eval's completed result for the checkpoint that the run ships, or an empty dict if there is none.

    The starting model's result, at step 0, counts only in a run that never trains.
    """
    results = [result for result in status["evals"] if result["name"] == eval_name and result["state"] == "completed"]
    if status["attempts"] and status["settings"]["best"]:
        best_step = (status["best"] or {}).get("step")
        results = [result for result in results if result["step"] == best_step]
    elif status["attempts"]:
        results = [result for result in results if result["step"] > 0]
    return results[-1] if results else {}


def _is_lower_better(result: Json, metric: str) -> bool:
    return metric == "loss" or bool(result["spread"].get(metric, {}).get("lower_is_better"))


def eval_bases(entrant: ComparedRun, result: Json, metric: str) -> list[Basis]:
    """Return the bases of one metric in an eval's result, the strictest first.

    Runs always share the metric if they score the same tokens. For right answers and for bits per byte, which do not
    depend on the tokenizer, a second basis says that scoring the same rows is enough.
    """
    status = entrant.status
    eval_name = result["name"]
    settings = entrant.evals[eval_name]
    last_part = metric.rpartition("/")[2]
    is_loss_per_token = settings["type"] == "loss" and last_part != "bits_per_byte"
    key = entrant.keys.get(f"eval/{eval_name}")

    common: Basis = {"the eval's settings": {name: settings[name] for name in settings if name not in _INCIDENTAL}}
    if is_loss_per_token or (settings["type"] != "harness" and _PER_TOKEN_METRIC.fullmatch(last_part)):
        common["the tokenizer"] = status["content"].get("tokenizer")
    if settings["type"] == "loss" and last_part not in ("perplexity", "cross_entropy", "bits_per_byte"):
        common |= objective_basis(status, with_settings=last_part != "reward_accuracy")
    job = Job.model_validate(status["settings"])
    common["the way that adapters or labels are scored"] = not key or is_scored_as_now(job, eval_name, key)

    same_tokens = common | {"the tokens that are scored": rows_key(key) if key else key}
    if is_loss_per_token:
        return [same_tokens]
    row_count = result["spread"].get(metric, {}).get("rows")
    return [same_tokens, common | _rows_basis(status, settings, row_count)]


def _rows_basis(status: Json, eval_settings: Json, row_count: int | None) -> Basis:
    """Return what decides which rows an eval scores, and how they are read, whatever the tokenizer."""
    if eval_settings["type"] not in ("loss", "generate") or eval_settings.get("prompts"):
        return {"the rows that are scored": row_count}
    data = status["settings"]["data"]
    content = status["content"]
    not_about_reading = (*_HOW_ROWS_ARE_ASKED, *_HOW_ROWS_ARE_CUT, *_HOW_ROWS_ARE_TAKEN)
    reading = {key: value for key, value in data.items() if key not in not_about_reading}
    is_held_out = not eval_settings["data"] and not isinstance(data["validation"], list)
    rows: list[object] = [] if eval_settings["data"] else [content.get("data.validation")]
    if is_held_out:
        sources = [_without(source, "path", "weight") for source in data["train"]]
        rows += [content.get("data.train"), sources, data["validation"], status["facts"].get("examples")]
    elif eval_settings["type"] == "generate":
        # Each run may word its prompt as it likes. Only for held-out rows does the wording decide which rows they are.
        reading["format"] = {key: text for key, text in data["format"].items() if key in ("completion", "output")}
    if eval_settings["type"] == "generate":
        rows.append(row_count)
    else:
        # Running text is held out, and limited, in windows of tokens. Another tokenizer gives other stretches of it.
        rows += [data.get(key) for key in _HOW_ROWS_ARE_CUT]
        rows.append(content.get("tokenizer") if is_held_out or eval_settings["limit"] else None)
    label = "the held-out rows" if is_held_out else "the rows that are scored"
    return {label: rows, "how rows are read": reading}


def _reported_basis(status: Json, is_last_step: bool) -> Basis:
    """Return the basis of a metric that the loop reports, which is computed on one step's own batch.

    Of a user's loop, nothing is known but its name.
    """
    settings = status["settings"]
    if not settings.get("model"):
        return {"the loop": str(settings.get("entrypoint")).rpartition("/")[2]}
    content = status["content"]
    data = _without(settings["data"], "train", "chat_template")
    data["validation"] = content.get("data.validation", data["validation"])
    sources = [_without(source, "path") for source in settings["data"]["train"]]
    step = status["step"] if is_last_step else False
    return objective_basis(status, with_settings=True) | {
        "the tokenizer": content.get("tokenizer"),
        "the training data": [content.get("data.train"), content.get("chat template"), data, sources],
        "the rows of a step": [settings["seed"], settings["train"]["batch_size"], step],
    }


def objective_basis(status: Json, with_settings: bool) -> Basis:
    """Return a run's objective and the model that its loss compares with, and if asked, the settings of that loss."""
    objective = _objective(status)
    basis: Basis = {"the objective": objective}
    if with_settings:
        for key in _SETTINGS_OF_THE_LOSS.get(objective, ()):
            basis[f"train.{key}"] = status["settings"]["train"][key]
    if model_key := _REFERENCE_MODEL.get(objective):
        basis[model_key] = status["content"].get(model_key)
    return basis


def _objective(status: Json) -> str:
    return str(status["settings"].get("train", {}).get("objective") or "next_token")


def _without(settings: Json, *keys: str) -> Json:
    return {key: value for key, value in settings.items() if key not in keys}
