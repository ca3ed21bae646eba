"""The `loss` eval: the job's objective on rows that it does not train on."""

import math
from collections.abc import Iterable
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash

from outlast.data.tokenize.examples import Example, Examples, Windows
from outlast.data.tokenize.source import length_warnings
from outlast.data.training_data import load_data, load_examples
from outlast.errors import InputError
from outlast.evals.results import Inputs, Prepared, Scored, Scorer, digest_of, ratio_stderr
from outlast.job.resolved import DataSpec
from outlast.job.settings.evals import LossEval
from outlast.models.chat.byte_level import token_bytes
from outlast.models.sample import Sample

_BITS = "bits_per_byte"
_SHOWN_TOKENS = 40
_MOST_KEPT_TOKENS = 4_000_000


def prepare_loss(spec: LossEval, inputs: Inputs, key: str, kept: Any) -> Prepared:
    tokenizer = inputs.tokenizer
    sets = {} if kept else _example_sets(spec, inputs.data, tokenizer, key)
    chosen, digest, is_text = _restored(kept) if kept else _chosen(sets, spec.limit)
    own = [part for examples in sets.values() for part in examples.parts if spec.data]
    warnings = [warning for part in own for warning in length_warnings(f"{key}.data", part.whole)]
    scorers = {name: inputs.scorer(examples) for name, examples in chosen.items()}
    first, *others = scorers.values()
    if any(other.metrics != first.metrics for other in others):
        raise InputError(f"{key}.data mixes preference pairs with other rows. Give each kind its own eval.", key)
    in_bits = is_text and first.log_perplexity
    names = [*first.metrics, *(["perplexity"] if first.log_perplexity else []), *([_BITS] if in_bits else [])]
    prefixes = ["", *(f"{name}/" for name in chosen if name)]

    def score(model: Any, kernels: str) -> Scored:
        scored, parts = Scored(), {name: each.score(model, kernels, spec.batch_size) for name, each in scorers.items()}
        if in_bits:
            sizes = token_bytes(tokenizer)
            for name, rows in parts.items():
                for row, (window,) in zip(rows, chosen[name], strict=True):
                    row["bytes"] = int(sizes.take(window.tokens[window.loss_mask], mode="clip").sum())
        _summarize(scored, "", [row for rows in parts.values() for row in rows], first)
        for name, rows in parts.items():
            if name:
                _summarize(scored, f"{name}/", rows, first)
            scored.rows += [
                _stored_row(f"{name}/{index}" if name else str(index), chosen[name][index], row, tokenizer)
                for index, row in enumerate(rows)
            ]
        return scored

    def before_loading(precision: str, device: Any) -> None:
        for each in scorers.values():
            each.before_loading(precision, device)

    metrics = [prefix + name for prefix in prefixes for name in names]
    files = list(spec.data.values()) if isinstance(spec.data, dict) else spec.data
    files = files or validation_files(inputs.data)
    return Prepared(metrics, digest, warnings, score, files, lambda: _to_keep(chosen, digest, is_text), before_loading)


def validation_files(data: DataSpec) -> list[str]:
    return data.validation if isinstance(data.validation, list) else [source.path for source in data.train]


def _chosen(sets: dict[str, Examples], limit: int | None) -> tuple[dict[str, Any], str, bool]:
    """The examples to score, by set; their hash; and whether all are running text."""
    is_text = all(isinstance(part.whole, Windows) for each in sets.values() for part in each.parts)
    most = limit or math.inf
    chosen = {name: list(islice(each, limit)) if most < len(each) else each for name, each in sets.items()}
    return chosen, digest_of({name: _hash_of(examples) for name, examples in chosen.items()}), is_text


def _hash_of(examples: Iterable[Example]) -> str:
    """Of the tokens alone, so that no upgrade of a library or of the cache voids a result."""
    hashed = xxhash.xxh3_128()
    for example in examples:
        for row in example:
            hashed.update(f"{len(example)},{len(row.tokens)};".encode())
            hashed.update(row.tokens.astype("<i8").tobytes() + row.loss_mask.tobytes())
    return hashed.hexdigest()


def _to_keep(chosen: dict[str, Any], digest: str, is_text: bool) -> Any:
    sets: dict[str, list[Any]] = {name: [] for name in chosen}
    tokens = 0
    for name, examples in chosen.items():
        for example in examples:
            if (tokens := tokens + sum(len(row.tokens) for row in example)) > _MOST_KEPT_TOKENS:
                return None
            sets[name].append([(row.tokens.tolist(), row.loss_mask.astype(int).tolist()) for row in example])
    return {"sets": sets, "digest": digest, "is_text": is_text}


def _restored(kept: Any) -> tuple[dict[str, Any], str, bool]:
    def example(rows: Any) -> Example:
        return tuple(Sample(np.array(tokens, np.int64), np.array(learned, bool)) for tokens, learned in rows)

    sets = {name: list(map(example, examples)) for name, examples in kept["sets"].items()}
    return sets, kept["digest"], kept["is_text"]


def _example_sets(spec: LossEval, data: DataSpec, tokenizer: Any, key: str) -> dict[str, Examples]:
    """By the name that its metrics get; a single unnamed set has none."""
    if not spec.data:
        held_out: Examples | None = None
        if data.train:
            held_out = load_data(data, tokenizer).validation
        elif isinstance(data.validation, list):
            held_out = load_examples(data.validation, data, tokenizer, "data.validation")
        if not held_out:
            raise InputError(f"{key} has no rows to score. Give it data, or give the job data.validation.", key)
        return {"": held_out}
    if isinstance(spec.data, dict):
        files = spec.data
    else:
        files = {PurePath(path).name.partition(".")[0] if len(spec.data) > 1 else "": path for path in spec.data}
        if len(files) < len(spec.data):
            raise InputError(f"two files of {key}.data have one name. Name them, as data: {{a: ..., b: ...}}.", key)
    return {name: load_examples([path], data, tokenizer, f"{key}.data") for name, path in files.items()}


def _summarize(scored: Scored, prefix: str, rows: list[dict[str, float]], scorer: Scorer) -> None:
    weights = [row["weight"] for row in rows]
    for name in scorer.metrics:
        sums = [row[name] for row in rows]
        mean, stderr = sum(sums) / sum(weights), ratio_stderr(sums, weights)
        scored.add(prefix + name, mean, len(rows), stderr, name in scorer.lower_is_better)
        if name == scorer.log_perplexity:
            perplexity = math.inf if mean > 700 else math.exp(mean)
            scored.add(f"{prefix}perplexity", perplexity, len(rows), stderr and stderr * perplexity, True)
            if sum(sizes := [row.get("bytes", 0) for row in rows]):
                bits = [nats / math.log(2) for nats in sums]
                scored.add(prefix + _BITS, sum(bits) / sum(sizes), len(rows), ratio_stderr(bits, sizes), True)


def _stored_row(name: str, example: Example, sums: dict[str, float], tokenizer: Any) -> dict[str, Any]:
    tokens, start = example[0].tokens, int(example[0].loss_mask.argmax())
    # Rows often begin alike, with a system prompt, so show where the learned text starts.
    excerpt = tokens[max(0, start - _SHOWN_TOKENS) : start + _SHOWN_TOKENS].tolist()
    totals = {key: total for key, total in sums.items() if key not in ("weight", "bytes") and math.isfinite(total)}
    means = {key: total / sums["weight"] for key, total in totals.items()}
    return {"id": name, "input": tokenizer.decode(excerpt), "weight": sums["weight"], **means}
