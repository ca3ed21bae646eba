"""What `outlast check` says about a job's data, as plain values."""

from itertools import groupby
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.tokenize.examples import Conversations, chunks
from outlast.data.tokenize.source import Loaded, row_lengths
from outlast.data.training_data import TrainingData
from outlast.models.sample import Sample

BINS = 10
LISTED = 3


def describe_source(source: Loaded) -> dict[str, Any]:
    prepared, whole = source.prepared, source.whole
    return {
        "path": prepared.source.path,
        "files": len(prepared.source.files),
        "shapes": prepared.shapes | ({"token shard": len(prepared.shards)} if prepared.shards else {}),
        "rows": prepared.rows,
        "sequences": len(prepared.records),
        "unused_columns": prepared.unused_columns,
        "tokens": len(prepared.tokens) + sum(map(len, prepared.shards)),
        "examples": len(whole),
        "left_out": prepared.left_out,
        "bad_rows": {"count": prepared.bad_rows, "first": prepared.first_bad_rows},
    }


def _place(source: Loaded, record: Any) -> str:
    return source.prepared.source.place(int(record["file"]), int(record["line"]), int(record["number"]))


def lengths(sources: list[Loaded]) -> dict[str, Any] | None:
    """Tokens in each row or document before any cut. A pair counts as its longer side."""
    found = np.concatenate([row_lengths(source.prepared, source.kind == "preference") for source in sources])
    if not len(found):
        return None
    seq_len = max(source.whole.seq_len for source in sources)
    least, most = int(found.min()), int(found.max())
    median, p90, p99 = map(int, np.quantile(found, [0.5, 0.9, 0.99], method="inverted_cdf"))
    # The bins are spent on the bulk of the rows; a long tail gets one. seq_len is an edge, so no bin is partly cut.
    width = next(w for power in range(19) for w in (10**power, 2 * 10**power, 5 * 10**power) if w * BINS >= p99 - least)
    edges = {*range((least - 1) // width * width, p99 + width, width), *([seq_len] if least <= seq_len < most else [])}
    tops = [*sorted(edge for edge in edges if least <= edge < most), most]
    counts = np.bincount(np.searchsorted(tops, found), minlength=len(tops))
    bins = zip([least, *(top + 1 for top in tops)], tops, counts.tolist(), strict=False)
    histogram = [{"from": low, "to": high, "rows": rows} for low, high, rows in bins]
    return {"min": least, "median": median, "p90": p90, "p99": p99, "max": most, "histogram": histogram}


def truncation(sources: list[Loaded]) -> dict[str, Any]:
    """What seq_len costs. Running text is split and loses nothing."""
    totals = dict.fromkeys(("shortened", "dropped", "learned_tokens", "learned_tokens_lost"), 0)
    places: list[str] = []
    for source in sources:
        rows = source.whole
        if not isinstance(rows, Conversations):
            totals["learned_tokens"] += len(source.prepared.tokens) + sum(map(len, source.prepared.shards))
            continue
        totals["shortened"] += rows.shortened
        totals["dropped"] += len(rows.dropped)
        totals["learned_tokens_lost"] += rows.learned_tokens_lost
        places += [_place(source, rows.records[index]) for index in rows.dropped[:LISTED]]
        for indices in chunks(len(rows.records)):
            records = rows.records[indices]
            starts = records["start"]
            stops = starts + records["length"] + (records["second"] if rows.pairs else 0)
            for start, stop in zip(starts, stops, strict=True):
                totals["learned_tokens"] += int(np.count_nonzero(rows.loss_mask[start:stop]))
    return {**totals, "first_dropped": places[:LISTED]}


def duplicates(sources: list[Loaded]) -> dict[str, Any]:
    """Rows whose tokens an earlier row also has."""
    hashes = np.concatenate([source.prepared.records["hash"] for source in sources])
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[groups] != np.arange(len(hashes)))

    def place(index: int) -> str:
        for source in sources:
            if index < len(source.prepared.records):
                break
            index -= len(source.prepared.records)
        return _place(source, source.prepared.records[index])

    first = [{"row": place(index), "same_as": place(firsts[groups[index]])} for index in repeats[:LISTED]]
    return {"count": len(repeats), "first": first}


def samples(data: TrainingData, tokenizer: PreTrainedTokenizerBase, count: int) -> list[dict[str, Any]]:
    """The first examples that training takes; and one of each source, if those leave it out."""
    chosen = list(dict.fromkeys(data.indices(0, min(count, data.epoch))))
    seen = {data.train.locate(index)[0] for index in chosen}
    chosen += [int(first) for number, first in enumerate(data.train.firsts[:-1]) if count and number not in seen]
    return [{"place": place_of(data, n), "rows": [_shown(row, tokenizer) for row in data.train[n]]} for n in chosen]


def place_of(data: TrainingData, index: int) -> str:
    """Where a training example comes from."""
    number, inner = data.train.locate(index)
    if isinstance((source := data.sources[number]).whole, Conversations):
        return _place(source, source.whole.records_at(inner))
    return f"{source.prepared.source.path}, window {inner:,}"


def _shown(row: Sample, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    tokens, pieces, at, before = row.tokens.tolist(), [], 0, ""
    for learned, group in groupby(row.loss_mask.tolist()):
        at += len(list(group))
        # Decoded alone, a piece can lose its leading space, or split a character.
        text = tokenizer.decode(tokens[:at], clean_up_tokenization_spaces=False)
        text = text.rstrip("\ufffd") if at < len(tokens) else text
        pieces.append({"text": text[len(before) :], "learned": learned})
        before = text
    return {"tokens": tokens, "learned": row.loss_mask.tolist(), "pieces": pieces}
