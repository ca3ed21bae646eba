"""A job's data, ready to train on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.formats.columns import Columns, listed, names_column
from outlast.data.formats.interpret import Kind
from outlast.data.formats.stream import Source
from outlast.data.readers.rows import MAX_EXAMPLE_CHARS
from outlast.data.sampling.order import Order
from outlast.data.sampling.split import Ancestry, choose_splits, is_split_of, training_part, validation_part
from outlast.data.source_warnings import warnings_of
from outlast.data.tokenize.examples import Examples, Part
from outlast.data.tokenize.source import Loaded, as_examples, length_warnings
from outlast.data.tokenize.token_cache import Prepared, prepare, tokenizer_digests
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.job.settings.training import Split
from outlast.storage.cache import digest
from outlast.text import counted, did_you_mean

CHARS_PER_TOKEN = 8  # more than any tokenizer averages, so that a row which fits data.seq_len is within the limit


@dataclass
class TrainingData:
    train: Examples
    validation: Examples | None
    kind: Kind
    order: Order
    content: dict[str, str]
    """Hashes of everything that decides the tokens, by label. Part of the run's identity."""
    warnings: list[str]
    sources: list[Loaded]
    validation_sources: list[Loaded]
    splits: list[Split]
    """The job's own `data.split` if that is of these files, and else one that was chosen now."""

    @property
    def fingerprint(self) -> str:
        """A hash of the training examples, which changes if the same files are read otherwise."""
        return digest([source.prepared.tokens_hash for source in self.sources], len(self.train), self.train.tokens)

    @property
    def epoch(self) -> int:
        return len(self.train)

    def indices(self, start: int, stop: int) -> list[int]:
        """The examples at these positions. Each epoch follows the last without a break."""
        return list(self.order.at(np.arange(start, stop)).tolist())

    def position_after(self, tokens: float, start: int = 0) -> int:
        """The first position at which that many tokens have been seen since `start`."""
        if self.train.tokens == self.train.longest * len(self.train):
            return start + max(math.ceil(tokens / self.train.longest), 0)
        # Whole epochs hold the same tokens, unless sources are mixed by weight.
        epochs = int(max(tokens, 0) // self.train.tokens) if len(self.order.sizes) == 1 and not start else 0
        start, seen, size = start + epochs * self.epoch, epochs * self.train.tokens, 1024
        while seen < tokens:
            sums = seen + np.cumsum(self.train.lengths(self.order.at(np.arange(start, start + size))))
            if sums[-1] >= tokens:
                return start + int(np.searchsorted(sums, tokens)) + 1
            start, seen, size = start + size, int(sums[-1]), min(2 * size, 1 << 19)
        return start

    def check_cache(self) -> None:
        for entry in dict.fromkeys(source.prepared.entry for source in self.sources + self.validation_sources):
            entry.check()


def load_data(
    data: DataSpec,
    tokenizer: PreTrainedTokenizerBase,
    dates: Sequence[str | None] = (),
    ancestry: Callable[[list[Loaded]], Ancestry] = lambda _: Ancestry(),
) -> TrainingData:
    """`dates` are those that the run's sources were first prepared with.

    `ancestry` is called with the sources, and only if a split has to be chosen.
    """
    sources, files = (
        [as_examples(each, data, tokenizer) for each in prepared] for prepared in prepare_data(data, tokenizer, dates)
    )
    kind = _common_kind(sources, "data.train")
    _common_kind(sources + files, "data.validation")
    content = {"data.train": _content(sources), "tokenizer": tokenizer_digests(tokenizer)[1]}
    content["chat template"] = digest(tokenizer.chat_template)
    if files:
        content["data.validation"] = _content(files)

    splits = data.split or []
    share = 0 if isinstance(data.validation, list) else data.validation
    if not is_split_of(splits, sources + files, share):
        splits = choose_splits(sources, files, share, ancestry(sources + files))
    scored = files or sources
    train = Examples(list(map(training_part, sources, splits)))
    validation = Examples(list(map(validation_part, scored, splits[-len(scored) :])))

    weights = [source.stages[0][1] for source in data.train if source.weight]
    sizes = [len(part) for part in train.parts] if weights else [len(train)]
    order = Order(sizes, weights or [1.0], data.seed, data.shuffle)
    warnings = []
    for each in sources + files:
        warnings += warnings_of(each.prepared, each.kind)
        warnings += length_warnings(each.prepared.source.path, each.whole)
    if files:
        warnings += _left_out_for_validation(sources, train, files, validation)
    return TrainingData(train, validation or None, kind, order, content, warnings, sources, scored, splits)


def prepare_data(
    data: DataSpec, tokenizer: PreTrainedTokenizerBase, dates: Sequence[str | None] = ()
) -> tuple[list[Prepared], list[Prepared]]:
    """The sources of `data.train` and the files of `data.validation`, tokenized and not yet cut."""
    exact, _ = tokenizer_digests(tokenizer)
    sources = [
        prepare(source, tokenizer, exact, dates[index] if dates else None)
        for index, source in enumerate(training_sources(data))
    ]
    _require_columns(sources)
    paths = data.validation if isinstance(data.validation, list) else []
    return sources, [prepare(other_source(path, data, "data.validation"), tokenizer, exact) for path in paths]


def training_sources(data: DataSpec) -> Iterator[Source]:
    for index, given in enumerate(data.train):
        source = other_source(given.path, data, f"data.train.{index}")
        source.encoding = given.encoding or data.encoding
        # Among several sources, data.columns and data.format may be meant for only some.
        if given.columns is not None or given.format is not None:
            renamed, formats = given.columns or {}, given.format or {}
            source.columns = replace(source.columns, renamed=renamed, formats=formats, strict=True)
        source.columns = replace(source.columns, strict=source.columns.strict or len(data.train) == 1)
        yield source


def load_examples(paths: list[str], data: DataSpec, tokenizer: PreTrainedTokenizerBase, key: str) -> Examples:
    exact, _ = tokenizer_digests(tokenizer)
    sources = [as_examples(prepare(other_source(path, data, key), tokenizer, exact), data, tokenizer) for path in paths]
    _common_kind(sources, key)
    return Examples([Part(source.whole) for source in sources])


def other_source(path: str, data: DataSpec, key: str) -> Source:
    """Validation and eval files may have the training files' columns, or our own names."""
    limit = max(MAX_EXAMPLE_CHARS, CHARS_PER_TOKEN * (data.seq_len or 0))
    columns = Columns.of(data)
    is_prompts = data.prompts and key.startswith("data.")
    return Source(path, key, columns, data.on_bad_row == "skip", limit, is_prompts, data.encoding)


def _require_columns(sources: list[Prepared]) -> None:
    """A source's own settings are about its files, and the job's about any that they reach."""
    for each in sources:
        columns = each.source.columns
        found = dict.fromkeys(name for it in sources if it.source.columns == columns for name in it.columns)
        for name, setting in columns.named:
            if not any(names_column(name, column) for column in found):
                cause = f"data.{setting} names {name!r}, which no training file has."
                raise InputError(
                    f"{cause}{did_you_mean(name, found)} The columns are {listed(found)}.", f"data.{setting}"
                )


def _left_out_for_validation(
    sources: list[Loaded], train: Examples, files: list[Loaded], scored: Examples
) -> list[str]:
    warnings = []
    for source, part in zip(sources, train.parts, strict=True):
        if len(part.left_out):
            path = source.prepared.source.path
            count = counted(len(part.left_out), "example")
            warnings.append(f"{path}: training leaves out {count} whose prompts are in data.validation.")
    for source, part in zip(files, scored.parts, strict=True):
        if len(part) < len(part.whole):
            path = source.prepared.source.path
            count = counted(len(part.whole) - len(part), "example")
            warnings.append(f"{path}: the score leaves out {count} that the model is trained on.")
    return warnings


def _content(sources: list[Loaded]) -> str:
    return digest([source.prepared.content for source in sources])


def _common_kind(sources: list[Loaded], key: str) -> Kind:
    paths = {source.kind: source.prepared.source.path for source in sources}
    if "preference" in paths and len(paths) > 1:
        other = paths.get("supervised") or paths["text"]
        cause = f"{paths['preference']} holds preference pairs and {other} does not, and one objective cannot use both."
        raise InputError(f"{cause} Use two jobs, or set train.objective=next_token to learn the chosen replies.", key)
    return "supervised" if "supervised" in paths else next(iter(paths))
