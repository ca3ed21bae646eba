"""Asking a model how likely each branch of the labels' trie is, without computing a prompt more often than need be."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from transformers import PreTrainedModel

from outlast.evals.labels.trie import Node, shared_length
from outlast.evals.likelihood import Tokens, log_probs_of, next_token_log_probs
from outlast.kernels.backends import decoder_for
from outlast.kernels.cpu.decoder import FusedDecoder
from outlast.kernels.decoding import KvCache, Span

_ROWS_AT_ONCE = 64
_CACHE_BYTES = 1 << 30
_PASS_TOKENS = 256


class Query(NamedTuple):
    """Asks for the log-probability of each child of a node, after one of the contexts and the node's own tokens."""

    row: int
    node: Node


class BranchScorer(Protocol):
    """Answers queries about a fixed list of contexts, for `rows_at_once` of them at a time."""

    rows_at_once: int

    def log_probs(self, queries: Sequence[Query]) -> list[list[float]]:
        """Answer each query. A node must be asked about once for a row, and after its parent."""

    def forget_rows(self) -> None:
        """Free whatever is kept for the rows that have been asked about so far."""


def branch_scorer(model: PreTrainedModel, backend: str, contexts: list[Tokens], max_queries: int) -> BranchScorer:
    """Return the fastest scorer for a model, for contexts of which none gets more than `max_queries`."""
    # A context's last token is never shared, because computing it gives the logits of a label's first token.
    shared = shared_length([context[:-1] for context in contexts])
    tokens_per_row = max(map(len, contexts)) - shared + max_queries
    if decoder := cpu_decoder(model, backend):
        return _CachedScorer(decoder, contexts, shared, tokens_per_row)
    return _TreeScorer(model, backend, contexts, rows_per_tree=max(1, shared // tokens_per_row))


def cpu_decoder(model: PreTrainedModel, backend: str) -> FusedDecoder | None:
    """Return our CPU decoder for a model that may have peft adapters, or None if that decoder does not cover it."""
    decoder = decoder_for(model.get_base_model() if hasattr(model, "peft_config") else model, model.dtype, backend)
    return decoder if isinstance(decoder, FusedDecoder) else None


class _TreeScorer:
    """Works for any model on any device, and keeps nothing: each call is one forward pass over trees of tokens."""

    rows_at_once = _ROWS_AT_ONCE

    def __init__(self, model: PreTrainedModel, backend: str, contexts: list[Tokens], rows_per_tree: int) -> None:
        self._model = model
        self._backend = backend
        self._contexts = contexts
        self._rows_per_tree = rows_per_tree

    def log_probs(self, queries: Sequence[Query]) -> list[list[float]]:
        sequences = [self._contexts[row] + node.tokens for row, node in queries]
        trees: dict[int, dict[Tokens, list[int]]] = {}
        for (row, node), sequence in zip(queries, sequences, strict=True):
            trees.setdefault(row // self._rows_per_tree, {})[sequence] = list(node.children)
        results = next_token_log_probs(self._model, self._backend, list(trees.values()))
        return [results[sequence] for sequence in sequences]

    def forget_rows(self) -> None:
        return None


class _CachedScorer:
    """Keeps keys and values in our CPU decoder's cache, so a query costs one token. The shared prefix stays there."""

    def __init__(self, decoder: FusedDecoder, contexts: list[Tokens], shared: int, tokens_per_row: int) -> None:
        fitting_rows = _CACHE_BYTES // (decoder.slot_bytes * tokens_per_row)
        self.rows_at_once = max(1, min(fitting_rows, _ROWS_AT_ONCE))
        self._decoder = decoder
        self._contexts = contexts
        self._shared_slots = np.arange(shared, dtype=np.int32)
        self._slots: dict[tuple[int, Tokens], np.ndarray] = {}
        """The slots of each row's context and node that has been asked about."""
        self._next_slot = shared
        self._cache = KvCache(shared + self.rows_at_once * tokens_per_row)
        for start in range(0, shared, _PASS_TOKENS):
            stop = min(start + _PASS_TOKENS, shared)
            self._run([Span(contexts[0][start:stop], self._shared_slots[:stop], logit_count=0)])

    def log_probs(self, queries: Sequence[Query]) -> list[list[float]]:
        results: list[list[float]] = []
        spans: list[Span] = []
        for number, query in enumerate(queries, 1):
            spans.append(self._place(query))
            if number == len(queries) or sum(len(span.tokens) for span in spans) >= _PASS_TOKENS:
                wanted = [list(node.children) for _, node in queries[len(results) : number]]
                results += log_probs_of(self._run(spans), wanted)
                spans = []
        return results

    def forget_rows(self) -> None:
        self._slots.clear()
        self._next_slot = len(self._shared_slots)

    def _place(self, query: Query) -> Span:
        """Give slots to the tokens that a query adds: the row's own part of its context, or else the node's last."""
        row, node = query
        if node.tokens:
            earlier = self._slots[row, node.tokens[:-1]]
            tokens = node.tokens[-1:]
        else:
            earlier = self._shared_slots
            tokens = self._contexts[row][len(earlier) :]
        slots = np.concatenate([earlier, self._next_slot + np.arange(len(tokens), dtype=np.int32)])
        self._next_slot += len(tokens)
        self._slots[row, node.tokens] = slots
        return Span(tokens, slots)

    @torch.no_grad()
    def _run(self, spans: list[Span]) -> torch.Tensor:
        return self._decoder.logits(spans, self._cache)
