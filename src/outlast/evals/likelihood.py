"""Computing how likely a model finds given continuations of given contexts.

What the requests of one row share, such as the examples and the question of a multiple-choice row, is computed once,
and logits are computed only where they are scored. The fused kernels do both by themselves. On other backends the row
becomes one tree of tokens, and the model's own forward pass runs with a mask that lets a token see only its ancestors.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from outlast.devices.hardware import PRECISIONS, hardware_of
from outlast.kernels.backends import BACKENDS
from outlast.kernels.forward import Forward
from outlast.models.families import family_of
from outlast.models.sample import Sample

_LOGIT_CHUNK_ROWS = 128
_ROOT = -1

Tokens = tuple[int, ...]


class LikelihoodRequest(NamedTuple):
    """The tokens of a context, and of a continuation whose likelihood after that context is wanted."""

    context: tuple[int, ...]
    continuation: tuple[int, ...]

    def trimmed_to(self, max_length: int) -> "LikelihoodRequest":
        """Drop tokens from the start of the context until the request has at most `max_length` tokens."""
        return self._replace(context=self.context[len(self.continuation) - max_length :])


class Likelihood(NamedTuple):
    """How a model rates one continuation."""

    log_prob: float
    """The sum of the log-probabilities of the continuation's tokens."""
    greedy_tokens: tuple[int, ...]
    """The model's likeliest token at each position of the continuation."""


Group = list[LikelihoodRequest]
"""Requests that go through the model together, so that their common prefix is computed once."""


@torch.no_grad()
def likelihoods(
    model: PreTrainedModel, backend: str, rows: Sequence[Sequence[LikelihoodRequest]], batch_size: int | None
) -> list[list[Likelihood]]:
    """Return a likelihood for each request of each row. Equal requests are scored once, so they tie exactly."""
    results: dict[LikelihoodRequest, Likelihood] = {}
    for requests, logits in _logit_batches(model, backend, rows, batch_size):
        results.update(zip(requests, _likelihoods_from_logits(logits, requests), strict=True))
    return [[results[request] for request in row] for row in rows]


@torch.no_grad()
def next_token_log_probs(
    model: PreTrainedModel, backend: str, rows: Sequence[Mapping[Tokens, Sequence[int]]]
) -> dict[Tokens, list[float]]:
    """Return the log-probability of some next tokens after each context. A row maps contexts to those tokens."""
    wanted = {context: tokens for row in rows for context, tokens in row.items()}
    requests_by_row = [[LikelihoodRequest(context, (tokens[0],)) for context, tokens in row.items()] for row in rows]
    results: dict[Tokens, list[float]] = {}
    for requests, logit_chunks in _logit_batches(model, backend, requests_by_row, None):
        contexts = (request.context for request in requests)
        for logits in logit_chunks:
            of_chunk = list(islice(contexts, len(logits)))
            results.update(zip(of_chunk, log_probs_of(logits, [wanted[context] for context in of_chunk]), strict=True))
    return results


def log_probs_of(logits: Tensor, tokens: Sequence[Sequence[int]]) -> list[list[float]]:
    """Return, for each row of `logits`, the log-probabilities of that row's `tokens`."""
    rows = [row for row, of_row in enumerate(tokens) for _ in of_row]
    columns = [token for of_row in tokens for token in of_row]
    values = iter(logits.log_softmax(-1, dtype=torch.float32)[rows, columns].tolist())
    return [list(islice(values, len(of_row))) for of_row in tokens]


def _logit_batches(
    model: PreTrainedModel, backend: str, rows: Sequence[Sequence[LikelihoodRequest]], batch_size: int | None
) -> Iterator[tuple[Group, Iterable[Tensor]]]:
    """Yield the distinct requests of each batch, with the logits that predict their continuations, in chunks."""
    fused_forward = None
    if BACKENDS[backend].shares_prefixes and model.device.type == "cpu":
        fused_forward = Forward(model, precision_of(model), backend)
    max_shared_length = math.inf if fused_forward else max_tree_depth(model.config)
    for groups in _group_requests(rows, max_shared_length):
        for batch in _batches(groups, batch_size, hardware_of(model.device).scoring_batch_tokens):
            requests = [request for group in batch for request in group]
            if fused_forward:
                yield requests, _fused_logits(fused_forward, requests)
            else:
                yield requests, _tree_logits(model, [_TokenTree(group) for group in batch])


def precision_of(model: PreTrainedModel) -> str:
    """Return the name of the precision of a model's weights, such as `bf16`."""
    return PRECISIONS[model.dtype]


class _TokenTree:
    """A group's input tokens as a prefix tree, flattened to one sequence in which a shared prefix appears once."""

    def __init__(self, requests: Group) -> None:
        self.requests = requests
        self.tokens: list[int] = []
        self.positions: list[int] = []
        """Each token's position within its own request, which is its depth in the tree."""
        self.paths: list[list[int]] = []
        """For each request, the indices of its tokens in `tokens`."""
        children: dict[tuple[int, int], int] = {}
        for context, continuation in requests:
            path = []
            node = _ROOT
            # The last token is only predicted, so it is not an input.
            for position, token in enumerate(context + continuation[:-1]):
                if (node, token) not in children:
                    children[node, token] = len(self.tokens)
                    self.tokens.append(token)
                    self.positions.append(position)
                node = children[node, token]
                path.append(node)
            self.paths.append(path)

    @property
    def has_branches(self) -> bool:
        """Whether the tree is more than one plain sequence, and so needs its own mask and positions."""
        return self.positions[-1] + 1 != len(self.tokens)

    def attention_mask(self, width: int) -> np.ndarray:
        """Return a `width` by `width` matrix that is true at [i, j] if token j is token i or one of its ancestors.

        The positions after the tree's own tokens are padding, which no token of the tree attends to.
        """
        is_on_path = np.zeros((len(self.paths), width), dtype=bool)
        path_through_token = np.zeros(width, dtype=int)
        for index, path in enumerate(self.paths):
            is_on_path[index, path] = True
            path_through_token[path] = index
        return np.tril(is_on_path[path_through_token]) | np.eye(width, dtype=bool)


def max_tree_depth(config: PretrainedConfig) -> float:
    """Return the length of the longest request that a token tree scores exactly for this model, or 0 if none.

    The tree's mask has no sliding window, and some rotary embeddings change once a sequence passes a certain length.
    """
    if not family_of(config).shares_prefixes:
        return 0
    sliding_window = getattr(config, "sliding_window", None) or math.inf
    rope_length = getattr(config, "original_max_position_embeddings", None) or math.inf
    return min(sliding_window, rope_length)


def _group_requests(
    rows: Sequence[Sequence[LikelihoodRequest]], max_shared_length: float
) -> tuple[list[Group], list[Group]]:
    """Return the rows whose requests can share their prefix, and the other rows' requests as groups of one.

    The two kinds must not meet in a batch, because a tree's mask replaces the model's own for the whole batch.
    """
    shared: list[Group] = []
    single: list[Group] = []
    for row in rows:
        requests = list(dict.fromkeys(row))
        if all(len(context) + len(continuation) - 1 <= max_shared_length for context, continuation in requests):
            shared.append(requests)
        else:
            single += [[request] for request in requests]
    return shared, single


def _batches(groups: list[Group], batch_size: int | None, batch_tokens: int) -> Iterator[list[Group]]:
    """Yield batches of `batch_size` groups, or else of as many groups as fit in `batch_tokens` with padding.

    The longest groups come first, so there is little padding, and a lack of memory shows at once.
    """
    sized_groups = [(len(_TokenTree(group).tokens), group) for group in groups]
    sized_groups.sort(key=lambda sized: -sized[0])
    start = 0
    while start < len(sized_groups):
        width = sized_groups[start][0]
        count = batch_size or max(1, batch_tokens // width)
        yield [group for _, group in sized_groups[start : start + count]]
        start += count


def _likelihoods_from_logits(logit_chunks: Iterable[Tensor], requests: Group) -> Iterator[Likelihood]:
    """Yield each request's likelihood. Together the chunks have one row of logits for each continuation token."""
    targets = [token for request in requests for token in request.continuation]
    log_probs: list[float] = []
    greedy_tokens: list[int] = []
    for logits in logit_chunks:
        chunk_targets = targets[len(log_probs) : len(log_probs) + len(logits)]
        log_probs += logits.log_softmax(-1, dtype=torch.float32)[range(len(logits)), chunk_targets].tolist()
        greedy_tokens += logits.argmax(-1).tolist()
    start = 0
    for request in requests:
        stop = start + len(request.continuation)
        yield Likelihood(sum(log_probs[start:stop]), tuple(greedy_tokens[start:stop]))
        start = stop


def _fused_logits(forward: Forward, requests: Group) -> Iterable[Tensor]:
    """Return the logits that predict each continuation token, in chunks, computed by the fused kernels."""
    samples = []
    for context, continuation in requests:
        tokens = np.array(context + continuation)
        samples.append(Sample(tokens, np.arange(len(tokens)) >= len(context)))
    return map(forward.logits, forward.hidden_states(samples).split(_LOGIT_CHUNK_ROWS))


def _tree_logits(model: PreTrainedModel, trees: list[_TokenTree]) -> Iterable[Tensor]:
    """Return the logits that predict each continuation token, in chunks. The first tree must be the longest."""
    width = len(trees[0].tokens)
    flat_indices = []
    for batch_row, tree in enumerate(trees):
        for path, request in zip(tree.paths, tree.requests, strict=True):
            predicting_nodes = path[-len(request.continuation) :]
            flat_indices += [batch_row * width + node for node in predicting_nodes]
    distinct_indices, inverse = torch.tensor(flat_indices, device=model.device).unique(return_inverse=True)
    logits = _logits_at(model, _tree_inputs(model, trees, width), distinct_indices)
    return (logits[chunk] for chunk in inverse.split(_LOGIT_CHUNK_ROWS))


def _tree_inputs(model: PreTrainedModel, trees: list[_TokenTree], width: int) -> dict[str, Tensor]:
    """Return the arguments of a forward pass over a batch of token trees, each padded on the right to `width`."""

    def padded(rows: list[list[int]]) -> Tensor:
        return torch.tensor([row + [0] * (width - len(row)) for row in rows], device=model.device)

    # Without branches the model's own causal mask will do, as no token attends to the padding after it.
    inputs = {"input_ids": padded([tree.tokens for tree in trees])}
    if any(tree.has_branches for tree in trees):
        is_masked = torch.from_numpy(~np.stack([tree.attention_mask(width) for tree in trees])).to(model.device)
        additive_mask = torch.zeros(is_masked.shape, dtype=model.dtype, device=model.device)
        inputs["attention_mask"] = additive_mask.masked_fill_(is_masked, torch.finfo(model.dtype).min)[:, None]
        inputs["position_ids"] = padded([tree.positions for tree in trees])
    return inputs


def _logits_at(model: PreTrainedModel, inputs: dict[str, Tensor], flat_indices: Tensor) -> Tensor:
    """Run the model, and return its logits only at these indices into the flattened [batch, sequence] positions.

    A hook narrows the input of the output layer. Calling that layer directly would miss whatever the model does to its
    logits afterwards, such as scaling or capping them.
    """
    was_narrowed = False

    def narrow(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        nonlocal was_narrowed
        was_narrowed = True
        hidden_states = arguments[0]
        return hidden_states.flatten(0, 1)[flat_indices.to(hidden_states.device)][None]

    with model.get_output_embeddings().register_forward_pre_hook(narrow):
        logits = model(**inputs, use_cache=False).logits
    if was_narrowed:
        return logits[0]
    # This model uses the output layer's weight without calling the layer, so it has computed all the logits.
    return logits.flatten(0, 1)[flat_indices]
