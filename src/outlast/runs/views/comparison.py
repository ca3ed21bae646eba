"""Which figure several runs can be ranked by.

A figure has a basis: all that decides its value, apart from the trained weights. Runs share a figure only if they
share its basis. A loss per token falls with a smaller vocabulary, and any score moves with the rows that it is of.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from outlast.job.identity import is_scored_as_now, rows_key
from outlast.job.settings.job import Job
from outlast.storage.records import Json

Basis = dict[str, object]
"""Each part under the words that tell a user what differs."""

_PER_TOKEN = re.compile(r"(.*_)?(loss|perplexity|ppl|nll|kl|entropy)")
_LOSS_SETTINGS = {
    "dpo": ("beta", "label_smoothing"),
    "distill": ("kd_ratio", "temperature"),
    "grpo": ("rewards", "generations", "max_new_tokens", "top_p", "top_k", "skip_truncated", "beta", "temperature"),
}
_OTHER_MODEL = {"dpo": "model.pretrained", "distill": "train.teacher"}
# In place of a `loss` eval's loss. Each depends on fewer settings than the loss does.
_STAND_INS = ("perplexity", "bits_per_byte", "reward_accuracy")
_INCIDENTAL = ("every", "timeout", "compute", "baseline", "batch_size")
_HOW_ROWS_ARE_ASKED = ("system", "chat_template", "template_kwargs")
_HOW_ROWS_ARE_CUT = ("seq_len", "window", "truncate")
_HOW_ROWS_ARE_TAKEN = ("train", "validation", "shuffle", "skip_steps", "split")


@dataclass(frozen=True)
class Entrant:
    """A run that is compared with others."""

    status: Json
    keys: Mapping[str, str]
    """Its work keys, which hash each eval's settings and tokens."""
    evals: Json
    """The settings of its evals, with paths that mean the same for all the runs."""


@dataclass(frozen=True)
class Figure:
    metric: str
    value: float
    lower_is_better: bool
    bases: list[Basis]
    """Runs share the figure if they agree in any one of these. The last is the least strict."""


@dataclass(frozen=True)
class Comparison:
    figures: list[Figure | None]
    """One for each run that has a score."""
    is_shared: bool
    differing: list[str]
    """What keeps the runs from sharing their first figure. They may still share a stand-in."""


def compare(entrants: Sequence[Entrant]) -> Comparison:
    """The first figure that all the runs share. Failing that, each run's own first."""
    offers = [list(figures_of(entrant)) for entrant in entrants]
    firsts = [offer[0] if offer else None for offer in offers]
    scored = [first for first in firsts if first]
    if _are_shared(scored):
        return Comparison(firsts, True, [])
    differing = _differing(scored)
    for metric in dict.fromkeys(figure.metric for offer in offers for figure in offer):
        chosen = [next((figure for figure in offer if figure.metric == metric), None) for offer in offers]
        found = [figure for figure in chosen if figure]
        if len(found) == len(scored) and _are_shared(found):
            return Comparison(chosen, True, differing)
    return Comparison(firsts, False, differing)


def _are_shared(figures: list[Figure]) -> bool:
    if len({(figure.metric, figure.lower_is_better, len(figure.bases)) for figure in figures}) > 1:
        return False
    each_basis = zip(*(figure.bases for figure in figures), strict=True)
    return not figures or any(all(basis == bases[0] for basis in bases) for bases in each_basis)


def _differing(figures: list[Figure]) -> list[str]:
    named = [{"the metric": (figure.metric, figure.lower_is_better)} | figure.bases[-1] for figure in figures]
    labels = dict.fromkeys(label for basis in named for label in basis)
    return [label for label in labels if any(basis.get(label) != named[0].get(label) for basis in named)]


def figures_of(entrant: Entrant) -> Iterator[Figure]:
    """The score of the checkpoint that the run ships, and then those that may stand in for it."""
    status = entrant.status
    if "settings" not in status:
        return
    best = status["settings"]["best"]
    evals = status["settings"]["evals"]
    # With rewards, the loss is near 0 whatever is learned.
    reported = "reward" if _objective(status) == "grpo" else "loss"
    name, _, metric = (best["metric"] if best else next(iter(evals), "")).partition("/")
    if name not in evals:
        metric = best["metric"] if best else reported
        value = (status["best"] or {}).get("value") if best else status["latest"].get(metric)
        is_lower = best["mode"] != "max" if best else metric == "loss"
        if value is not None:
            yield Figure(metric, value, is_lower, [_reported_basis(status, is_last_step=not best)])
        return
    result = _shipped_result(status, name)
    metrics = result.get("metrics", {})
    metric = metric or ("loss" if "loss" in metrics else next(iter(metrics), ""))
    if metrics.get(metric) is None:
        return
    is_lower = best["mode"] != "max" if best else _is_lower_better(result, metric)
    yield Figure(f"{name}/{metric}", metrics[metric], is_lower, eval_bases(entrant, result, metric))
    part, slash, ending = metric.rpartition("/")
    if evals[name]["type"] == "loss" and ending in ("loss", "perplexity", "cross_entropy"):
        for other in (part + slash + each for each in _STAND_INS):
            if metrics.get(other) is not None:
                bases = eval_bases(entrant, result, other)
                yield Figure(f"{name}/{other}", metrics[other], _is_lower_better(result, other), bases)


def _shipped_result(status: Json, name: str) -> Json:
    """Step 0 counts only in a run that never trains."""
    done = [each for each in status["evals"] if each["name"] == name and each["state"] == "completed"]
    if status["attempts"] and status["settings"]["best"]:
        done = [each for each in done if each["step"] == (status["best"] or {}).get("step")]
    elif status["attempts"]:
        done = [each for each in done if each["step"]]
    return done[-1] if done else {}


def _is_lower_better(result: Json, metric: str) -> bool:
    return metric == "loss" or bool(result["spread"].get(metric, {}).get("lower_is_better"))


def eval_bases(entrant: Entrant, result: Json, metric: str) -> list[Basis]:
    """The same tokens, or else the same rows: right answers and bits per byte do not depend on the tokens."""
    status = entrant.status
    spec = entrant.evals[result["name"]]
    ending = metric.rpartition("/")[2]
    common: Basis = {"the eval's settings": {name: spec[name] for name in spec if name not in _INCIDENTAL}}
    is_of_tokens = spec["type"] == "loss" and ending != "bits_per_byte"
    if is_of_tokens or (spec["type"] != "harness" and _PER_TOKEN.fullmatch(ending)):
        common["the tokenizer"] = status["content"].get("tokenizer")
    if spec["type"] == "loss" and ending not in ("perplexity", "cross_entropy", "bits_per_byte"):
        common |= _objective_basis(status, with_settings=ending != "reward_accuracy")
    key = entrant.keys.get(f"eval/{result['name']}")
    job = Job.model_validate(status["settings"])
    common["the way that adapters are scored"] = not key or is_scored_as_now(job, result["name"], key)
    same_tokens = common | {"the tokens that are scored": key and rows_key(key)}
    if is_of_tokens:
        return [same_tokens]
    return [same_tokens, common | _rows_basis(status, spec, result["spread"].get(metric, {}).get("rows"))]


def _rows_basis(status: Json, spec: Json, rows: int | None) -> Basis:
    if spec["type"] not in ("loss", "generate") or spec.get("prompts"):
        return {"the rows that are scored": rows}
    data = status["settings"]["data"]
    content = status["content"]
    apart = (*_HOW_ROWS_ARE_ASKED, *_HOW_ROWS_ARE_CUT, *_HOW_ROWS_ARE_TAKEN)
    reading = {key: value for key, value in data.items() if key not in apart}
    is_held_out = not spec["data"] and not isinstance(data["validation"], list)
    scored: list[object] = [] if spec["data"] else [content.get("data.validation")]
    if is_held_out:
        sources = [{key: each[key] for key in each.keys() - {"path", "weight"}} for each in data["train"]]
        scored += [content.get("data.train"), sources, data["validation"], status["facts"].get("examples")]
    elif spec["type"] == "generate":
        # The wording of the prompt is the run's own. Among held-out rows, it also decides which they are.
        reading["format"] = {key: text for key, text in data["format"].items() if key in ("completion", "output")}
    if spec["type"] == "generate":
        scored.append(rows)
    else:
        # Running text is held out, and limited, in windows of tokens. Another tokenizer gives other stretches of it.
        scored += [data.get(key) for key in _HOW_ROWS_ARE_CUT]
        scored.append(content.get("tokenizer") if is_held_out or spec["limit"] else None)
    label = "the held-out rows" if is_held_out else "the rows that are scored"
    return {label: scored, "how rows are read": reading}


def _reported_basis(status: Json, is_last_step: bool) -> Basis:
    """What a step reports is of that step's own batch. Of a user's loop, only its name is known."""
    settings = status["settings"]
    if not settings.get("model"):
        return {"the loop": str(settings.get("entrypoint")).rpartition("/")[2]}
    data = {key: value for key, value in settings["data"].items() if key not in ("train", "chat_template")}
    data["validation"] = status["content"].get("data.validation", data["validation"])
    sources = [{key: each[key] for key in each.keys() - {"path"}} for each in settings["data"]["train"]]
    return _objective_basis(status, with_settings=True) | {
        "the tokenizer": status["content"].get("tokenizer"),
        "the training data": [status["content"].get(key) for key in ("data.train", "chat template")] + [data, sources],
        "the rows of a step": [settings["seed"], settings["train"]["batch_size"], is_last_step and status["step"]],
    }


def _objective_basis(status: Json, with_settings: bool) -> Basis:
    objective = _objective(status)
    basis: Basis = {"the objective": objective}
    if with_settings:
        basis |= {f"train.{key}": status["settings"]["train"][key] for key in _LOSS_SETTINGS.get(objective, ())}
    if objective in _OTHER_MODEL:
        basis[_OTHER_MODEL[objective]] = status["content"].get(_OTHER_MODEL[objective])
    return basis


def _objective(status: Json) -> str:
    return str(status["settings"].get("train", {}).get("objective") or "next_token")
