"""Loading a job's data: its training, validation and test examples, and the order in which they are trained on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.formats.columns import Columns, quoted_names, refers_to_column
from outlast.data.formats.conversation import RowKind
from outlast.data.formats.source import Source
from outlast.data.readers.rows import MAX_EXAMPLE_CHARS
from outlast.data.sampling.order import Order
from outlast.data.sampling.split import (
    Ancestry,
    JobSources,
    choose_splits,
    scored_part,
    splits_still_apply,
    training_part,
)
from outlast.data.tokenize.examples import Examples, SourceSubset
from outlast.data.tokenize.loaded_source import LoadedSource, SourcedExamples, as_examples, length_warnings
from outlast.data.tokenize.source_warnings import source_warnings
from outlast.data.tokenize.token_cache import PreparedSource, prepare_source, tokenizer_digests
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.job.settings.training import Split, SplitName
from outlast.job.stored.files import StoredFile
from outlast.storage.cache import hash_values
from outlast.text import counted, did_you_mean

CHARS_PER_TOKEN = 8  # more than any tokenizer averages, so that a row which fits data.seq_len is within the limit


@dataclass
class TrainingData:
    """A job's data, ready to train on."""

    train: Examples
    validation: SourcedExamples | None
    test: SourcedExamples | None
    kind: RowKind
    order: Order
    content: dict[str, str]
    """A hash of each thing that decides the tokens, by its label. These are a part of the run's identity."""
    warnings: list[str]
    sources: list[LoadedSource]
    held_out_files: list[LoadedSource]
    """The files of `data.validation`, and then those of `data.test`."""
    splits: list[Split]
    """The job's own `data.split` if that was chosen for these files, and else splits that were chosen now."""

    @property
    def fingerprint(self) -> str:
        """A hash of the training examples, which also changes if the same files are read in another way."""
        return hash_values([source.prepared.tokens_hash for source in self.sources], len(self.train), self.train.tokens)

    @property
    def epoch(self) -> int:
        """The number of examples in one epoch."""
        return len(self.train)

    def held_out(self, split: SplitName) -> SourcedExamples | None:
        """Return `validation` or `test`. Its `sources` are its own files, or without any the very list `sources`."""
        return self.test if split == "test" else self.validation

    def indices(self, start: int, stop: int) -> list[int]:
        """Return the indices in `train` of the examples at these positions. Epochs follow without a break."""
        return list(self.order.at(np.arange(start, stop)).tolist())

    def position_after(self, tokens: float, start: int = 0) -> int:
        """Return the first position at which at least `tokens` have been trained on since the position `start`."""
        are_all_equally_long = self.train.tokens == self.train.longest * len(self.train)
        if are_all_equally_long:
            return start + max(math.ceil(tokens / self.train.longest), 0)

        # Whole epochs hold the same tokens, unless sources are mixed by weight.
        can_skip_epochs = len(self.order.sizes) == 1 and start == 0
        whole_epochs = int(max(tokens, 0) // self.train.tokens) if can_skip_epochs else 0
        position = start + whole_epochs * self.epoch
        tokens_seen = whole_epochs * self.train.tokens
        stretch = 1024
        while tokens_seen < tokens:
            lengths = self.train.lengths(self.order.at(np.arange(position, position + stretch)))
            running_total = tokens_seen + np.cumsum(lengths)
            if running_total[-1] >= tokens:
                return position + int(np.searchsorted(running_total, tokens)) + 1
            position += stretch
            tokens_seen = int(running_total[-1])
            stretch = min(2 * stretch, 1 << 19)
        return position

    def check_cache(self) -> None:
        """Repair any of the sources' cache entries that has been damaged or removed since it was opened."""
        for entry in dict.fromkeys(source.prepared.entry for source in self.sources + self.held_out_files):
            entry.check()


def load_data(
    data: DataSpec,
    tokenizer: PreTrainedTokenizerBase,
    dates: Sequence[str | None] = (),
    ancestry: Callable[[list[LoadedSource]], Ancestry] = lambda _: Ancestry(),
) -> TrainingData:
    """Tokenize a job's sources or find them in the cache, hold out its validation and test rows, and set its order.

    `dates` has, for each training source, the time that the chat template was told when the run first tokenized it.
    `ancestry` tells what earlier runs have trained on. It is called with all sources, if a split must be chosen.
    """
    prepared = prepare_data(data, tokenizer, dates)
    sources = JobSources(*([as_examples(source, data, tokenizer) for source in part] for part in prepared))
    kind = _common_kind(sources.train, "data.train")
    _common_kind(sources.train + sources.validation, "data.validation")
    _common_kind(sources.all, "data.test")

    splits = data.split or []
    if not splits_still_apply(splits, sources, data):
        splits = choose_splits(sources, data, ancestry(sources.all))
    train = Examples(list(map(training_part, sources.train, splits)))
    validation = _held_out_examples(sources, splits, "validation")
    test = _held_out_examples(sources, splits, "test")

    warnings = []
    for source in sources.all:
        warnings += source_warnings(source.prepared, source.kind)
        warnings += length_warnings(source.name, source.all_examples)
    warnings += _held_out_file_warnings(sources, train, validation, test, data)
    return TrainingData(
        train=train,
        validation=validation or None,
        test=test or None,
        kind=kind,
        order=_initial_order(data, train),
        content=_content_hashes(sources, tokenizer),
        warnings=warnings,
        sources=sources.train,
        held_out_files=sources.validation + sources.test,
        splits=splits,
    )


def _held_out_examples(sources: JobSources, splits: list[Split], name: SplitName) -> SourcedExamples:
    """Return the validation or the test examples: of their own files, or else those held out of training's."""
    files = sources.test if name == "test" else sources.validation
    first_file = len(sources.train) + (len(sources.validation) if name == "test" else 0)
    scored_sources = files or sources.train
    their_splits = splits[first_file:] if files else splits
    parts = [scored_part(source, split, name) for source, split in zip(scored_sources, their_splits, strict=False)]
    return SourcedExamples(scored_sources, parts)


def prepare_data(
    data: DataSpec, tokenizer: PreTrainedTokenizerBase, dates: Sequence[str | None] = ()
) -> tuple[list[PreparedSource], list[PreparedSource], list[PreparedSource]]:
    """Tokenize the training sources, the validation files and the test files, without fitting them to `seq_len`."""
    tokenizer_digest, _ = tokenizer_digests(tokenizer)
    train = [
        prepare_source(source, tokenizer, tokenizer_digest, dates[index] if dates else None)
        for index, source in enumerate(training_sources(data))
    ]
    _require_named_columns(train)
    validation = [prepare_source(source, tokenizer, tokenizer_digest) for source in file_sources(data, "validation")]
    test = [prepare_source(source, tokenizer, tokenizer_digest) for source in file_sources(data, "test")]
    return train, validation, test


def load_held_out(data: DataSpec, tokenizer: PreTrainedTokenizerBase, split: SplitName) -> SourcedExamples | None:
    """Return a job's validation or test examples, or None if it has none. A job that does not train may have files."""
    if data.train:
        return load_data(data, tokenizer).held_out(split)
    paths = data.files_of(split)
    return load_examples(paths, data, tokenizer, f"data.{split}") if paths else None


def file_sources(data: DataSpec, split: SplitName) -> list[Source]:
    """Return a `Source` for each path of `data.validation` or `data.test`. A share has none."""
    return [source_at(path, data, f"data.{split}") for path in data.files_of(split)]


def load_examples(paths: list[str], data: DataSpec, tokenizer: PreTrainedTokenizerBase, key: str) -> SourcedExamples:
    """Return every example in the files at `paths`, which the setting `key` names, read with the job's settings."""
    tokenizer_digest, _ = tokenizer_digests(tokenizer)
    sources = []
    for path in paths:
        prepared = prepare_source(source_at(path, data, key), tokenizer, tokenizer_digest)
        sources.append(as_examples(prepared, data, tokenizer))
    _common_kind(sources, key)
    return SourcedExamples(sources, [SourceSubset(source.all_examples) for source in sources])


def training_sources(data: DataSpec) -> Iterator[Source]:
    """Yield a `Source` for each item of `data.train`, with any settings of its own in place of the job's."""
    for index, settings in enumerate(data.train):
        # Messages call a frame by its key, and the user wrote no index for a single one.
        is_only_frame = len(data.train) == 1 and StoredFile.named_by(settings.path)
        source = source_at(settings.path, data, "data.train" if is_only_frame else f"data.train.{index}")
        source.encoding = settings.encoding or data.encoding
        if settings.columns is not None or settings.format is not None:
            source.columns = replace(
                source.columns, renamed=settings.columns or {}, formats=settings.format or {}, strict=True
            )
        else:
            # Among several sources, data.columns and data.format may be meant for only some.
            source.columns = replace(source.columns, strict=len(data.train) == 1)
        yield source


def source_at(path: str, data: DataSpec, key: str) -> Source:
    """Return a `Source` that reads `path` with the job's data settings. `key` is the setting that names the path.

    Its rows may have the columns that the job names, or our own field names, as validation and eval files may.
    """
    return Source(
        path,
        key,
        Columns.of(data),
        skip_bad_rows=data.on_bad_row == "skip",
        max_chars=max(MAX_EXAMPLE_CHARS, CHARS_PER_TOKEN * (data.seq_len or 0)),
        prompts_only=data.prompts and key.startswith("data."),
        encoding=data.encoding,
    )


def _initial_order(data: DataSpec, train: Examples) -> Order:
    """Return the order from a run's start: a stream for each source if they have weights, and else one for all."""
    weights = [source.stages[0][1] for source in data.train if source.weight]
    if weights:
        return Order([len(part) for part in train.parts], weights, data.seed, data.shuffle)
    return Order([len(train)], [1.0], data.seed, data.shuffle)


def _content_hashes(sources: JobSources, tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    """Return `TrainingData.content`."""
    _, behaviour_digest = tokenizer_digests(tokenizer)
    hashes = {
        "data.train": hash_values([source.prepared.content for source in sources.train]),
        "tokenizer": behaviour_digest,
        "chat template": hash_values(tokenizer.chat_template),
    }
    for key, files in (("data.validation", sources.validation), ("data.test", sources.test)):
        if files:
            hashes[key] = hash_values([source.prepared.content for source in files])
    return hashes


def _require_named_columns(sources: list[PreparedSource]) -> None:
    """Raise `InputError` if `data.columns` or `data.format` names a column that no file has which it applies to.

    A source's own settings apply to its files, and the job's settings to all sources that have none of their own.
    """
    for prepared in sources:
        columns = prepared.source.columns
        with_same_settings = [other for other in sources if other.source.columns == columns]
        present = dict.fromkeys(column for other in with_same_settings for column in other.columns)
        for key, names in (("data.columns", columns.renamed.values()), ("data.format", columns.pattern_columns)):
            for name in names:
                if not any(refers_to_column(name, column) for column in present):
                    cause = f"{key} names {name!r}, which no training file has."
                    raise InputError(
                        f"{cause}{did_you_mean(name, present)} The columns are {quoted_names(present)}.", key
                    )


def _held_out_file_warnings(
    sources: JobSources, train: Examples, validation: SourcedExamples, test: SourcedExamples, data: DataSpec
) -> list[str]:
    """Warn of the examples that training or a score leaves out because a held-out file shares their prompts."""
    held_out = {"data.validation": validation, "data.test": test}
    files = {key: examples for key, examples in held_out.items() if examples.sources is not sources.train}
    shares = [examples for key, examples in held_out.items() if key not in files]
    # Several sources may withhold more than the default share scores, and the count below would include those rows.
    scores_whole_share = data.validation is not None or len(sources.train) == 1
    warnings = []
    for index, (source, part) in enumerate(zip(sources.train, train.parts, strict=True)):
        given_up = len(part.held_out) - sum(len(examples.parts[index]) for examples in shares)
        if files and source.kind != "text" and given_up and scores_whole_share:
            count = counted(given_up, "example")
            warnings.append(f"{source.name}: training leaves out {count} whose prompts are in {' or '.join(files)}.")
    for examples in files.values():
        also_tested = " or that data.test has" if examples is validation and sources.test else ""
        for source, part in zip(examples.sources, examples.parts, strict=True):
            if len(part) < len(part.all_examples):
                count = counted(len(part.all_examples) - len(part), "example")
                cause = f"that the model is trained on{also_tested}"
                warnings.append(f"{source.name}: the score leaves out {count} {cause}.")
    return warnings


def _common_kind(sources: list[LoadedSource], key: str) -> RowKind:
    """Return the kind of data that these sources make together. Preference pairs cannot be mixed with other rows."""
    name_by_kind = {source.kind: source.name for source in sources}
    if "preference" in name_by_kind and len(name_by_kind) > 1:
        pairs = name_by_kind["preference"]
        other = name_by_kind.get("supervised") or name_by_kind["text"]
        cause = f"{pairs} holds preference pairs and {other} does not, and one objective cannot use both."
        raise InputError(f"{cause} Use two jobs, or set train.objective=next_token to learn the chosen replies.", key)
    return "supervised" if "supervised" in name_by_kind else next(iter(name_by_kind))
