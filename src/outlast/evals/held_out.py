"""The `loss` eval: the job's objective on rows that it does not train on."""

import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from outlast.errors import InputError
from outlast.evals.likelihood import precision_of
from outlast.evals.results import Prepared, Scored, digest_of, ratio_stderr
from outlast.job.eval_settings import LossEval
from outlast.job.settings import Job
from outlast.training.data import Example, Examples, load_data, load_examples
from outlast.training.objectives import Distill, Dpo, NextToken
from outlast.training.validation import cache_reference, evaluate_examples

_LOWER_IS_BETTER = ("loss", "cross_entropy", "kl", "reward_rejected")
_SHOWN_TOKENS = 40


def prepare_loss(spec: LossEval, job: Job, tokenizer: Any, key: str) -> Prepared:
    sets = _example_sets(spec, job, tokenizer, key)
    chosen: dict[str, Any] = {
        name: [examples[index] for index in range(spec.limit)]
        if spec.limit and spec.limit < len(examples)
        else examples
        for name, examples in sets.items()
    }
    pairs = {job.train.objective == "dpo" and len(examples[0]) == 2 for examples in sets.values()}
    if len(pairs) > 1:
        raise InputError(f"{key}.data mixes preference pairs with other rows. Give each kind its own eval.", key)
    values = Dpo.metrics if True in pairs else Distill.metrics if job.train.teacher else NextToken.metrics
    per_token = None if True in pairs else "cross_entropy" if job.train.teacher else "loss"
    names = [*values, *(["perplexity"] if per_token else [])]
    prefixes = ["", *(f"{name}/" for name in sets if name)]

    def score(model: Any, kernels: str) -> Scored:
        scoring_job = job.changed(train={"kernels": "plain"}) if kernels == "plain" else job
        scored, parts, precision = Scored(), {}, precision_of(model)
        for name, examples in chosen.items():
            size = spec.batch_size
            parts[name] = evaluate_examples(scoring_job, tokenizer, model, examples, precision, model.device, size)
        _summarize(scored, "", [row for rows in parts.values() for row in rows], values, per_token)
        for name, rows in parts.items():
            if name:
                _summarize(scored, f"{name}/", rows, values, per_token)
            scored.rows += [
                _stored_row(f"{name}/{index}" if name else str(index), chosen[name][index], row, tokenizer)
                for index, row in enumerate(rows)
            ]
        return scored

    def before_loading(precision: str, device: Any) -> None:
        for examples in chosen.values():
            cache_reference(job, tokenizer, examples, precision, device)

    digest = digest_of({name: examples.digest for name, examples in sets.items()})
    return Prepared([prefix + name for prefix in prefixes for name in names], digest, [], score, before_loading)


def _example_sets(spec: LossEval, job: Job, tokenizer: Any, key: str) -> dict[str, Examples]:
    """By the name that its metrics get; a single unnamed set has none."""
    if not spec.data:
        held_out: Examples | None = None
        if job.trains:
            held_out = load_data(job, tokenizer).validation
        elif isinstance(job.data.validation, list):
            held_out = load_examples(job.data.validation, job, tokenizer, "data.validation")
        if not held_out:
            raise InputError(f"{key} has no rows to score. Give it data, or give the job data.validation.", key)
        return {"": held_out}
    if isinstance(spec.data, dict):
        files = spec.data
    else:
        files = {PurePath(path).name.partition(".")[0] if len(spec.data) > 1 else "": path for path in spec.data}
        if len(files) < len(spec.data):
            raise InputError(f"two files of {key}.data have one name. Name them, as data: {{a: ..., b: ...}}.", key)
    return {name: load_examples([path], job, tokenizer, f"{key}.data") for name, path in files.items()}


def _summarize(
    scored: Scored, prefix: str, rows: list[dict[str, float]], values: Sequence[str], per_token: str | None
) -> None:
    weights = [row["weight"] for row in rows]
    for name in values:
        sums = [row[name] for row in rows]
        mean, stderr = sum(sums) / sum(weights), ratio_stderr(sums, weights)
        scored.add(prefix + name, mean, len(rows), stderr, name in _LOWER_IS_BETTER)
        if name == per_token:
            perplexity = math.inf if mean > 700 else math.exp(mean)
            scored.add(f"{prefix}perplexity", perplexity, len(rows), stderr and stderr * perplexity, True)


def _stored_row(name: str, example: Example, sums: dict[str, float], tokenizer: Any) -> dict[str, Any]:
    tokens, start = example[0].tokens, int(example[0].learned.argmax())
    # Rows often begin alike, with a system prompt, so show where the learned text starts.
    excerpt = tokens[max(0, start - _SHOWN_TOKENS) : start + _SHOWN_TOKENS].tolist()
    means = {key: total / sums["weight"] for key, total in sums.items() if key != "weight" and math.isfinite(total)}
    return {"id": name, "input": tokenizer.decode(excerpt), "weight": sums["weight"], **means}
