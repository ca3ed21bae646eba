"""One source of a job, as examples of at most `seq_len` tokens."""

from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.formats.interpret import Kind
from outlast.data.tokenize.examples import Conversations, Windows
from outlast.data.tokenize.token_cache import Prepared
from outlast.data.tokenize.truncation import Shortener
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.text import counted


@dataclass
class Loaded:
    """One source: its cached tokens, and those as examples of at most `seq_len`."""

    prepared: Prepared
    whole: Windows | Conversations
    kind: Kind


def as_examples(prepared: Prepared, data: DataSpec, tokenizer: PreTrainedTokenizerBase) -> Loaded:
    source = prepared.source
    if prepared.kind == "text":
        vocabulary = data.vocab_size or len(tokenizer)
        for shard in prepared.shards:
            if shard.largest >= vocabulary:
                cause = f"{shard.name}: it holds token {shard.largest:,}, but the vocabulary has {vocabulary:,}."
                raise InputError(f"{cause} Set model.tokenizer to the one that made the shard.", source.key)
        windows = Windows([prepared.tokens, *prepared.shards], min(data.window or data.seq_len, data.seq_len))
        if not len(windows):
            raise InputError(f"{source.path}: there is no text to learn from.", source.key)
        return Loaded(prepared, windows, "text")
    pairs = prepared.kind == "preference" and data.pairs
    rows = Conversations(prepared.records, prepared.tokens, prepared.loss_mask, Shortener.of(data, tokenizer), pairs)
    if not len(rows):
        cause = f"{source.path}: no row fits data.seq_len={data.seq_len} with its whole answer."
        fix = f"Raise data.seq_len: the longest row has {row_lengths(prepared, pairs).max():,} tokens."
        other_fix = "" if data.truncate == "prompt" else " Or shorten long prompts with data.truncate=prompt."
        raise InputError(f"{cause} {fix}{other_fix}", "data.seq_len")
    return Loaded(prepared, rows, "preference" if pairs else "supervised")


def row_lengths(prepared: Prepared, pairs: bool) -> np.ndarray:
    """The tokens in each row or document before any cut. With `pairs`, a pair counts as its longer side."""
    records = prepared.records
    return np.maximum(records["length"], records["second"]) if pairs else records["length"]


def length_warnings(path: str, rows: Windows | Conversations) -> list[str]:
    """What `seq_len` costs a source."""
    if not isinstance(rows, Conversations) or not (rows.shortened or len(rows.dropped)):
        return []
    noun = "pair" if rows.pairs else "row"
    cuts_prompts = rows.shortener.cuts_prompts
    loss = "the middle of the prompt" if cuts_prompts else "whole later turns"
    costs = []
    if rows.shortened:
        costs.append(f"cuts {counted(rows.shortened, noun)} (losing {loss})")
    if len(rows.dropped):
        costs.append(f"leaves out {counted(len(rows.dropped), noun)} (a reply would be cut)")
    fix = "raise it" if cuts_prompts else "raise it, or set data.truncate=prompt"
    return [
        f"{path}: of {len(rows.records):,}, data.seq_len={rows.seq_len} {' and '.join(costs)}. To keep more, {fix}."
    ]
