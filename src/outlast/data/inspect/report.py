"""The figures and samples that `outlast check` shows of a job's data, as values that can be written as JSON."""

from itertools import groupby

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.sampling.training_data import TrainingData
from outlast.data.tokenize.examples import ConversationExamples, chunks
from outlast.data.tokenize.loaded_source import LoadedSource, row_lengths
from outlast.models.sample import Sample
from outlast.storage.records import Json

_BINS = 10
_MAX_LISTED = 3


def describe_source(source: LoadedSource) -> Json:
    """Count a source's files, rows, tokens and examples, and what was left out of it."""
    prepared = source.prepared
    rows_by_format = dict(prepared.rows_by_format)
    if prepared.shards:
        rows_by_format["token shard"] = len(prepared.shards)
    return {
        "path": source.name,
        "files": len(prepared.source.files),
        "shapes": rows_by_format,
        "rows": prepared.rows,
        "sequences": len(prepared.records),
        "unused_columns": prepared.unused_columns,
        "tokens": prepared.total_tokens,
        "examples": len(source.all_examples),
        "left_out": prepared.rows_marked_bad,
        "bad_rows": {"count": prepared.bad_rows, "first": prepared.first_bad_rows},
    }


def describe_lengths(sources: list[LoadedSource]) -> Json | None:
    """Return quantiles and a histogram of the tokens in each row or document, before truncation.

    A pair counts as its longer side. The result is None if the sources are nothing but token shards.
    """
    tokens = np.concatenate([row_lengths(source.prepared, source.kind == "preference") for source in sources])
    if not len(tokens):
        return None
    median, p90, p99 = map(int, np.quantile(tokens, [0.5, 0.9, 0.99], method="inverted_cdf"))
    seq_len = max(source.all_examples.seq_len for source in sources)
    return {
        "min": int(tokens.min()),
        "median": median,
        "p90": p90,
        "p99": p99,
        "max": int(tokens.max()),
        "histogram": _histogram(tokens, p99, seq_len),
    }


def _histogram(row_tokens: np.ndarray, p99: int, seq_len: int) -> list[Json]:
    """Count rows by their length, in about ten bins of a round width up to `p99`, and one bin for the longer rows.

    `seq_len` is always the edge of a bin, so that no bin has both rows that fit and rows that do not.
    """
    shortest = int(row_tokens.min())
    longest = int(row_tokens.max())
    round_widths = (factor * 10**power for power in range(19) for factor in (1, 2, 5))
    width = next(width for width in round_widths if width * _BINS >= p99 - shortest)
    edges = {*range((shortest - 1) // width * width, p99 + width, width), seq_len}
    bin_ends = [*sorted(edge for edge in edges if shortest <= edge < longest), longest]
    bin_starts = [shortest, *(end + 1 for end in bin_ends[:-1])]
    counts = np.bincount(np.searchsorted(bin_ends, row_tokens), minlength=len(bin_ends)).tolist()
    return [
        {"from": start, "to": end, "rows": count}
        for start, end, count in zip(bin_starts, bin_ends, counts, strict=True)
    ]


def describe_truncation(sources: list[LoadedSource]) -> Json:
    """Count the rows and learned tokens that `seq_len` costs. Running text is split into windows, and loses nothing."""
    totals = {"shortened": 0, "dropped": 0, "learned_tokens": 0, "learned_tokens_lost": 0}
    dropped_places: list[str] = []
    for source in sources:
        examples = source.all_examples
        if not isinstance(examples, ConversationExamples):
            totals["learned_tokens"] += source.prepared.total_tokens
            continue
        totals["shortened"] += examples.shortened
        totals["dropped"] += len(examples.dropped)
        totals["learned_tokens"] += _learned_tokens_before_truncation(examples)
        totals["learned_tokens_lost"] += examples.learned_tokens_lost
        for index in examples.dropped[:_MAX_LISTED]:
            dropped_places.append(_place_of_record(source, examples.records[index]))
    return {**totals, "first_dropped": dropped_places[:_MAX_LISTED]}


def _learned_tokens_before_truncation(examples: ConversationExamples) -> int:
    total = 0
    for indices in chunks(len(examples.records)):
        for record in examples.records[indices]:
            total += int(np.count_nonzero(examples.loss_mask[examples.token_span(record)]))
    return total


def describe_duplicates(sources: list[LoadedSource]) -> Json:
    """Count the rows that have the same tokens as an earlier row, and give the places of the first few."""
    hashes = np.concatenate([source.prepared.records["hash"] for source in sources])
    _, first_of_group, group_of_row = np.unique(hashes, return_index=True, return_inverse=True)
    originals = first_of_group[group_of_row]
    repeats = np.flatnonzero(originals != np.arange(len(hashes)))
    first = [
        {"row": _place_among_all(sources, index), "same_as": _place_among_all(sources, originals[index])}
        for index in repeats[:_MAX_LISTED]
    ]
    return {"count": len(repeats), "first": first}


def describe_samples(data: TrainingData, tokenizer: PreTrainedTokenizerBase, count: int) -> list[Json]:
    """Show the first `count` examples that training takes, and an example of each source that is not among those."""
    if not count:
        return []
    indices = list(dict.fromkeys(data.indices(0, min(count, data.epoch))))
    sources_shown = {data.train.locate(index)[0] for index in indices}
    for source, first_index in enumerate(data.train.first_indices[:-1]):
        if source not in sources_shown:
            indices.append(int(first_index))
    return [
        {"place": place_of(data, index), "rows": [_describe_sample(sample, tokenizer) for sample in data.train[index]]}
        for index in indices
    ]


def place_of(data: TrainingData, index: int) -> str:
    """Return where a training example comes from: its file and line, or its source and window."""
    source_index, index_in_source = data.train.locate(index)
    source = data.sources[source_index]
    if isinstance(source.all_examples, ConversationExamples):
        return _place_of_record(source, source.all_examples.record_of(index_in_source))
    return f"{source.name}, window {index_in_source:,}"


def _place_of_record(source: LoadedSource, record: np.ndarray) -> str:
    return source.prepared.source.place(int(record["file"]), int(record["line"]), int(record["number"]))


def _place_among_all(sources: list[LoadedSource], index: int) -> str:
    """Return the place of a record, given its index among the records of all the sources, end to end."""
    for source in sources:
        if index < len(source.prepared.records):
            break
        index -= len(source.prepared.records)
    return _place_of_record(source, source.prepared.records[index])


def _describe_sample(sample: Sample, tokenizer: PreTrainedTokenizerBase) -> Json:
    """Return a sample's tokens and loss mask, and its text in pieces that are each either learned or not."""
    tokens = sample.tokens.tolist()
    loss_mask = sample.loss_mask.tolist()
    pieces = []
    end = 0
    text_before = ""
    for is_learned, run in groupby(loss_mask):
        end += len(list(run))
        # Decoded alone, a piece can lose its leading space, or split a character.
        text = tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        if end < len(tokens):
            text = text.rstrip("\ufffd")
        pieces.append({"text": text[len(text_before) :], "learned": is_learned})
        text_before = text
    return {"tokens": tokens, "learned": loss_mask, "pieces": pieces}
