"""The `loss` eval: the job's training objective, measured on rows that the job does not train on."""

import math
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import PurePath
from typing import NotRequired, TypedDict

import numpy as np
import xxhash
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.data.formats.origin import RowOrigin
from outlast.data.sampling.training_data import load_examples, load_held_out
from outlast.data.tokenize.examples import Example, Examples, TextWindows
from outlast.data.tokenize.loaded_source import SourcedExamples, length_warnings
from outlast.devices.base import Device
from outlast.errors import InputError
from outlast.evals.base import EvalInputs, PreparedEval, digest_of
from outlast.grading.results import EvalResult
from outlast.job.resolved import DataSpec
from outlast.job.settings.evals import LossEval
from outlast.job.settings.training import SplitName
from outlast.models.chat.byte_level import token_bytes
from outlast.models.sample import Sample
from outlast.stats import intervals
from outlast.storage.records import Json

_EXCERPT_TOKENS = 40
_MAX_SNAPSHOT_TOKENS = 4_000_000

ExampleSums = dict[str, float]
"""One example's sum for each metric, its `weight`, and for running text the `bytes` of its scored tokens."""


class _Snapshot(TypedDict):
    """The eval's examples as JSON. Each sample of an example is a pair of its tokens and its loss mask."""

    sets: dict[str, list[list[tuple[list[int], list[int]]]]]
    digest: str
    is_text: bool
    origins: NotRequired[dict[str, list[RowOrigin]]]


class PreparedLoss(PreparedEval):
    """A `loss` eval with its examples tokenized. Several sets of examples are scored together, and each by itself."""

    def __init__(self, spec: LossEval, inputs: EvalInputs, key: str, snapshot: _Snapshot | None) -> None:
        self._batch_size = spec.batch_size
        self._tokenizer = inputs.tokenizer
        self._sets: Mapping[str, Examples | list[Example]]
        if snapshot:
            self._sets = _restore_examples(snapshot)
            self._is_text = snapshot["is_text"]
            self.digest = snapshot["digest"]
            self._origins = snapshot.get("origins", {})
        else:
            whole_sets = _load_example_sets(spec, inputs.data, inputs.tokenizer, key)
            parts = [part for examples in whole_sets.values() for part in examples.parts]
            self._sets = {name: _apply_limit(examples, spec.limit) for name, examples in whole_sets.items()}
            self._origins = {
                name: [examples.origin(index, self._tokenizer) for index in range(len(self._sets[name]))]
                for name, examples in whole_sets.items()
            }
            self._is_text = all(isinstance(part.all_examples, TextWindows) for part in parts)
            self.digest = digest_of({name: _hash_examples(examples) for name, examples in self._sets.items()})
            if spec.data:
                self.warnings = [
                    warning for part in parts for warning in length_warnings(f"{key}.data", part.all_examples)
                ]

        self._scorers = {name: inputs.scorer(examples) for name, examples in self._sets.items()}
        self._first_scorer = next(iter(self._scorers.values()))
        if any(scorer.metrics != self._first_scorer.metrics for scorer in self._scorers.values()):
            raise InputError(f"{key}.data mixes preference pairs with other rows. Give each kind its own eval.", key)
        self._reports_bits_per_byte = self._is_text and bool(self._first_scorer.log_perplexity)
        self.metrics = self._metric_names()
        own_files = list(spec.data.values()) if isinstance(spec.data, dict) else spec.data
        self.files = own_files or inputs.data.paths_behind(spec.split)

    def before_loading(self, precision: str, device: Device) -> None:
        for scorer in self._scorers.values():
            scorer.before_loading(precision, device)

    def score(self, model: PreTrainedModel, backend: str) -> EvalResult:
        sums_by_set = {name: scorer.score(model, backend, self._batch_size) for name, scorer in self._scorers.items()}
        if self._reports_bits_per_byte:
            self._add_byte_counts(sums_by_set)
        result = EvalResult()
        origins = {name: self._origins_of(name, len(set_sums)) for name, set_sums in sums_by_set.items()}
        all_sums = [sums for set_sums in sums_by_set.values() for sums in set_sums]
        self._add_metrics(result, "", all_sums, [origin for of_set in origins.values() for origin in of_set])
        for name, set_sums in sums_by_set.items():
            prefix = f"{name}/" if name else ""
            if name:
                self._add_metrics(result, prefix, set_sums, origins[name])
            for index, (sums, origin) in enumerate(zip(set_sums, origins[name], strict=True)):
                row = _result_row(f"{prefix}{index}", self._sets[name][index], sums, self._tokenizer)
                result.rows.append(row | origin._asdict())
        return result

    def snapshot(self) -> _Snapshot | None:
        """Return the examples as JSON, or None if they have too many tokens to keep a copy of."""
        snapshot: _Snapshot = {"sets": {}, "digest": self.digest, "is_text": self._is_text, "origins": self._origins}
        token_count = 0
        for name, examples in self._sets.items():
            snapshot["sets"][name] = []
            for example in examples:
                token_count += sum(len(sample.tokens) for sample in example)
                if token_count > _MAX_SNAPSHOT_TOKENS:
                    return None
                samples = [(sample.tokens.tolist(), sample.loss_mask.astype(int).tolist()) for sample in example]
                snapshot["sets"][name].append(samples)
        return snapshot

    def _metric_names(self) -> list[str]:
        names = list(self._first_scorer.metrics)
        if self._first_scorer.log_perplexity:
            names.append("perplexity")
        if self._reports_bits_per_byte:
            names.append("bits_per_byte")
        prefixes = ["", *(f"{set_name}/" for set_name in self._sets if set_name)]
        return [prefix + name for prefix in prefixes for name in names]

    def _add_byte_counts(self, sums_by_set: dict[str, list[ExampleSums]]) -> None:
        """Add to each example's sums how many bytes of text its scored tokens stand for."""
        bytes_per_token = token_bytes(self._tokenizer)
        for name, set_sums in sums_by_set.items():
            for sums, (window,) in zip(set_sums, self._sets[name], strict=True):
                scored_tokens = window.tokens[window.loss_mask]
                sums["bytes"] = int(bytes_per_token.take(scored_tokens, mode="clip").sum())

    def _origins_of(self, name: str, count: int) -> list[RowOrigin]:
        """Return the origin of each of a set's `count` examples. An earlier release's snapshot has only empty ones."""
        return [RowOrigin(*origin) for origin in self._origins.get(name) or [RowOrigin()] * count]

    def _add_metrics(
        self, result: EvalResult, prefix: str, examples: list[ExampleSums], origins: list[RowOrigin]
    ) -> None:
        """Add each metric's weighted mean over these examples to `result`, and perplexity and bits per byte if due."""
        scorer = self._first_scorer
        weights = [example["weight"] for example in examples]
        # Copies of one row have the same loss, and so are no further evidence.
        groups = [origin.key or index for index, origin in enumerate(origins)]
        for name in scorer.metrics:
            sums = [example[name] for example in examples]
            estimate = _weighted_mean(sums, weights, groups)
            result.add(prefix + name, estimate, lower_is_better=name in scorer.lower_is_better)
            if name != scorer.log_perplexity:
                continue
            result.add(f"{prefix}perplexity", estimate.map(intervals.perplexity_of), lower_is_better=True)
            byte_counts = [example.get("bytes", 0) for example in examples]
            if sum(byte_counts):
                bits = [nats / math.log(2) for nats in sums]
                result.add(f"{prefix}bits_per_byte", intervals.ratio(bits, byte_counts, groups), lower_is_better=True)


def _weighted_mean(sums: list[float], weights: list[float], groups: intervals.Groups) -> intervals.Estimate:
    """Return a metric's mean. If each example counts once, as a preference pair does, the mean may be a share."""
    if all(weight == 1 for weight in weights):
        return intervals.mean(sums, groups)
    return intervals.ratio(sums, weights, groups)


def _load_example_sets(
    spec: LossEval, data: DataSpec, tokenizer: PreTrainedTokenizerBase, key: str
) -> dict[str, SourcedExamples]:
    """Load the eval's examples, keyed by the name under which each set's metrics appear. A lone set is named ""."""
    if not spec.data:
        return {"": _load_held_out(data, tokenizer, spec.split, key)}
    if isinstance(spec.data, dict):
        files = spec.data
    elif len(spec.data) == 1:
        files = {"": spec.data[0]}
    else:
        files = {PurePath(path).name.partition(".")[0]: path for path in spec.data}
        if len(files) < len(spec.data):
            raise InputError(f"two files of {key}.data have one name. Name them, as data: {{a: ..., b: ...}}.", key)
    return {name: load_examples([path], data, tokenizer, f"{key}.data") for name, path in files.items()}


def _load_held_out(data: DataSpec, tokenizer: PreTrainedTokenizerBase, split: SplitName, key: str) -> SourcedExamples:
    examples = load_held_out(data, tokenizer, split)
    if not examples:
        raise InputError(f"{key} has no rows to score. Give it data, or give the job data.{split}.", key)
    return examples


def _apply_limit(examples: Examples, limit: int | None) -> Examples | list[Example]:
    if limit and limit < len(examples):
        return list(islice(examples, limit))
    return examples


def _hash_examples(examples: Iterable[Example]) -> str:
    """Hash only the examples' tokens and loss masks, so that no upgrade of a library or of the cache voids a result."""
    hasher = xxhash.xxh3_128()
    for example in examples:
        for sample in example:
            hasher.update(f"{len(example)},{len(sample.tokens)};".encode())
            hasher.update(sample.tokens.astype("<i8").tobytes() + sample.loss_mask.tobytes())
    return hasher.hexdigest()


def _restore_examples(snapshot: _Snapshot) -> dict[str, list[Example]]:
    """Return each set's examples, rebuilt from a snapshot."""

    def restore(samples: list[tuple[list[int], list[int]]]) -> Example:
        return tuple(Sample(np.array(tokens, np.int64), np.array(loss_mask, bool)) for tokens, loss_mask in samples)

    return {name: list(map(restore, examples)) for name, examples in snapshot["sets"].items()}


def _result_row(row_id: str, example: Example, sums: ExampleSums, tokenizer: PreTrainedTokenizerBase) -> Json:
    """Return what is stored about one example: an excerpt of its text, its weight, and each finite metric's mean."""
    sample = example[0]
    # Rows often begin alike, with a system prompt, so the excerpt is centred on the first token that is scored.
    first_scored = int(sample.loss_mask.argmax())
    excerpt = sample.tokens[max(0, first_scored - _EXCERPT_TOKENS) : first_scored + _EXCERPT_TOKENS].tolist()
    row = {"id": row_id, "input": tokenizer.decode(excerpt), "weight": sums["weight"]}
    for name, total in sums.items():
        if name == "bytes":
            row[name] = total
        elif name != "weight" and math.isfinite(total):
            row[name] = total / sums["weight"]
    return row
