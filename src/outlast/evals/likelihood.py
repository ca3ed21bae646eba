"""How likely a model finds given continuations.

What the requests of one row share (the examples and the question of a multiple-choice row) is computed once, and logits
only where they are scored. The fused kernels do that by themselves. Elsewhere the row becomes one tree of tokens, and
the model's own forward pass runs with a mask that lets each token see only its ancestors.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from outlast.devices.hardware import PRECISIONS
from outlast.kernels.forward import Forward
from outlast.models.families import family_of
from outlast.models.sample import Sample

# On a CPU, larger batches leave the cache and gain nothing.
_BATCH_TOKENS = {"cpu": 512, "cuda": 8192}
_LOGIT_ROWS = 128


class Request(NamedTuple):
    context: tuple[int, ...]
    continuation: tuple[int, ...]


class Likelihood(NamedTuple):
    log_prob: float
    """Summed over the continuation."""
    greedy: tuple[int, ...]
    """The likeliest token at each of its positions."""


class _Tree:
    def __init__(self, requests: Iterable[Request]) -> None:
        self.requests = list(requests)
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.paths: list[list[int]] = []
        nodes: dict[tuple[int, int], int] = {}
        for context, continuation in self.requests:
            path, node = [], -1
            for position, token in enumerate(context + continuation[:-1]):
                node = nodes.setdefault((node, token), len(nodes))
                if node == len(self.tokens):
                    self.tokens.append(token)
                    self.positions.append(position)
                path.append(node)
            self.paths.append(path)

    @property
    def branches(self) -> bool:
        return self.positions[-1] + 1 != len(self.tokens)

    def visible(self, width: int) -> np.ndarray:
        """[i, j]: whether token j is i or an ancestor of it. Padding sees only itself."""
        on_path = np.zeros((len(self.paths), width), dtype=bool)
        through = np.zeros(width, dtype=int)
        for index, path in enumerate(self.paths):
            on_path[index, path], through[path] = True, index
        return np.tril(on_path[through]) | np.eye(width, dtype=bool)


@torch.no_grad()
def likelihoods(
    model: Any, kernels: str, rows: Sequence[Sequence[Request]], batch_size: int | None
) -> list[list[Likelihood]]:
    """One result for each request of each row. Equal requests are scored once, so they tie exactly."""
    fused = Forward(model, precision_of(model), kernels) if kernels == "fused" and model.device.type == "cpu" else None
    reach = math.inf if fused else _sharing_reach(model.config)
    shared: list[list[Request]] = []
    alone: list[list[Request]] = []
    for requests in (list(dict.fromkeys(row)) for row in rows):
        if all(len(context) + len(continuation) - 1 <= reach for context, continuation in requests):
            shared.append(requests)
        else:
            alone += [[request] for request in requests]
    results: dict[Request, Likelihood] = {}
    for groups in (shared, alone):
        for batch in _batches(groups, batch_size, _BATCH_TOKENS[model.device.type]):
            requests = [request for group in batch for request in group]
            logits = _fused_logits(fused, requests) if fused else _tree_logits(model, list(map(_Tree, batch)))
            results.update(zip(requests, _read_off(logits, requests), strict=True))
    return [[results[request] for request in row] for row in rows]


def precision_of(model: Any) -> str:
    return PRECISIONS[model.dtype]


def _sharing_reach(config: Any) -> float:
    """The longest request that a tree scores exactly: our mask has no window, and some rotations depend on length."""
    if not family_of(config).shares_prefixes:
        return 0
    limits = (getattr(config, name, None) for name in ("sliding_window", "original_max_position_embeddings"))
    return min(limit or math.inf for limit in limits)


def _batches(groups: list[list[Request]], batch_size: int | None, tokens: int) -> Iterator[list[list[Request]]]:
    # Longest first: padding is small, and too little memory shows at once.
    sized = sorted(((len(_Tree(group).tokens), group) for group in groups), key=lambda pair: -pair[0])
    start = 0
    while start < len(sized):
        count = batch_size or max(1, tokens // sized[start][0])
        yield [group for _, group in sized[start : start + count]]
        start += count


def _read_off(logits: Iterable[torch.Tensor], requests: list[Request]) -> Iterator[Likelihood]:
    """`logits` come in chunks, with a row for each token of each continuation."""
    targets = [token for request in requests for token in request.continuation]
    log_probs: list[float] = []
    greedy: list[int] = []
    for chunk in logits:
        wanted = targets[len(greedy) : len(greedy) + len(chunk)]
        log_probs += chunk.log_softmax(-1, dtype=torch.float32)[range(len(chunk)), wanted].tolist()
        greedy += chunk.argmax(-1).tolist()
    stop = 0
    for request in requests:
        start, stop = stop, stop + len(request.continuation)
        yield Likelihood(sum(log_probs[start:stop]), tuple(greedy[start:stop]))


def _fused_logits(forward: Forward, requests: list[Request]) -> Iterable[torch.Tensor]:
    rows = [
        Sample(np.array(context + continuation), np.arange(len(context) + len(continuation)) >= len(context))
        for context, continuation in requests
    ]
    return map(forward.logits, forward.hidden_states(rows).split(_LOGIT_ROWS))


def _tree_logits(model: Any, batch: list[_Tree]) -> Iterable[torch.Tensor]:
    width = len(batch[0].tokens)

    def padded(lists: list[list[int]]) -> torch.Tensor:
        return torch.tensor([values + [0] * (width - len(values)) for values in lists], device=model.device)

    # Padding comes last, so under a causal mask nothing sees it.
    inputs = {"input_ids": padded([tree.tokens for tree in batch])}
    if any(tree.branches for tree in batch):
        hidden = torch.from_numpy(~np.stack([tree.visible(width) for tree in batch])).to(model.device)
        mask = torch.zeros(hidden.shape, dtype=model.dtype, device=model.device)
        inputs["attention_mask"] = mask.masked_fill_(hidden, torch.finfo(model.dtype).min)[:, None]
        inputs["position_ids"] = padded([tree.positions for tree in batch])
    places = [
        number * width + node
        for number, tree in enumerate(batch)
        for path, request in zip(tree.paths, tree.requests, strict=True)
        for node in path[-len(request.continuation) :]
    ]
    distinct, slots = torch.tensor(places, device=model.device).unique(return_inverse=True)
    logits = _logits_at(model, inputs, distinct)
    return (logits[chunk] for chunk in slots.split(_LOGIT_ROWS))


def _logits_at(model: Any, inputs: dict[str, torch.Tensor], places: torch.Tensor) -> torch.Tensor:
    """A hook, not `lm_head(hidden)`, so that whatever the model then does to its logits (scaling, capping) is done."""
    narrowed = []

    def narrow(_: Any, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        narrowed.append(True)
        return arguments[0].flatten(0, 1)[places.to(arguments[0].device)][None]

    with model.get_output_embeddings().register_forward_pre_hook(narrow):
        logits = model(**inputs, use_cache=False).logits
    return logits[0] if narrowed else logits.flatten(0, 1)[places]
