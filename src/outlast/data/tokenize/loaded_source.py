"""One source of a job, as examples of at most `seq_len` tokens."""

from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.formats.conversation import RowKind
from outlast.data.formats.origin import RowOrigin
from outlast.data.tokenize.examples import ConversationExamples, Examples, SourceSubset, TextWindows
from outlast.data.tokenize.token_cache import PreparedSource
from outlast.data.tokenize.truncation import Truncator
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.text import counted


@dataclass
class LoadedSource:
    """A source's cached tokens, and all the examples that they give, before any are held out."""

    prepared: PreparedSource
    all_examples: TextWindows | ConversationExamples
    kind: RowKind
    """What the source is learned as. Preference pairs are `supervised` if the objective reads only the chosen side."""

    @property
    def name(self) -> str:
        """What messages call the source."""
        return self.prepared.source.name


class SourcedExamples(Examples):
    """Examples that can say which rows they come from. `parts` has a subset of each of the `sources`."""

    def __init__(self, sources: list[LoadedSource], parts: list[SourceSubset]) -> None:
        super().__init__(parts)
        self.sources = sources

    def origin(self, index: int, tokenizer: PreTrainedTokenizerBase) -> RowOrigin:
        """Return the file, the line and the key of an example's row. The tokenizer decodes a window of running text."""
        number, index_in_source = self.locate(index)
        prepared = self.sources[number].prepared
        examples = self.parts[number].all_examples
        if isinstance(examples, TextWindows):
            (window,) = examples.example(index_in_source)
            return RowOrigin.of_text(prepared.source.name, tokenizer.decode(window.tokens.tolist()))
        record = examples.record_of(index_in_source)
        keys = prepared.prompt_keys[examples.record_indices(index_in_source)]
        return RowOrigin.of_row(prepared.source, int(record["file"]), int(record["line"]), int(keys["row"]))


def as_examples(prepared: PreparedSource, data: DataSpec, tokenizer: PreTrainedTokenizerBase) -> LoadedSource:
    """Fit a tokenized source to the job's `seq_len`. Raises `InputError` if that leaves no example."""
    if prepared.kind == "text":
        return LoadedSource(prepared, _text_windows(prepared, data, tokenizer), "text")
    pairs = prepared.kind == "preference" and data.pairs
    truncator = Truncator.of(data, tokenizer)
    examples = ConversationExamples(prepared.records, prepared.tokens, prepared.loss_mask, truncator, pairs)
    if not len(examples):
        cause = f"{prepared.source.name}: no row fits data.seq_len={data.seq_len} with its whole answer."
        fix = f"Raise data.seq_len: the longest row has {row_lengths(prepared, pairs).max():,} tokens."
        other_fix = "" if data.truncate == "prompt" else " Or shorten long prompts with data.truncate=prompt."
        raise InputError(f"{cause} {fix}{other_fix}", "data.seq_len")
    return LoadedSource(prepared, examples, "preference" if pairs else "supervised")


def _text_windows(prepared: PreparedSource, data: DataSpec, tokenizer: PreTrainedTokenizerBase) -> TextWindows:
    """Cut a source's documents and token shards into windows, after checking that the shards suit the vocabulary."""
    source = prepared.source
    vocab_size = data.vocab_size or len(tokenizer)
    for shard in prepared.shards:
        if shard.largest_token >= vocab_size:
            cause = f"{shard.name}: it holds token {shard.largest_token:,}, but the vocabulary has {vocab_size:,}."
            raise InputError(f"{cause} Set model.tokenizer to the one that made the shard.", source.key)
    windows = TextWindows([prepared.tokens, *prepared.shards], min(data.window or data.seq_len, data.seq_len))
    if not len(windows):
        raise InputError(f"{source.name}: there is no text to learn from.", source.key)
    return windows


def row_lengths(prepared: PreparedSource, pairs: bool) -> np.ndarray:
    """Return the tokens in each row or document before truncation. With `pairs`, a pair counts as its longer side."""
    records = prepared.records
    return np.maximum(records["length"], records["second"]) if pairs else records["length"]


def length_warnings(path: str, examples: TextWindows | ConversationExamples) -> list[str]:
    """Return a warning if `seq_len` shortens or drops some rows of the source at `path`, and else an empty list."""
    if not isinstance(examples, ConversationExamples) or not (examples.shortened or len(examples.dropped)):
        return []
    noun = "pair" if examples.pairs else "row"
    cuts_prompts = examples.truncator.may_cut_prompts
    costs = []
    if examples.shortened:
        loss = "the middle of the prompt" if cuts_prompts else "whole later turns"
        costs.append(f"cuts {counted(examples.shortened, noun)} (losing {loss})")
    if len(examples.dropped):
        costs.append(f"leaves out {counted(len(examples.dropped), noun)} (a reply would be cut)")
    fix = "raise it" if cuts_prompts else "raise it, or set data.truncate=prompt"
    cost = " and ".join(costs)
    return [f"{path}: of {len(examples.records):,}, data.seq_len={examples.seq_len} {cost}. To keep more, {fix}."]
