"""How likely a model finds given continuations.

The requests of one row become one tree of tokens, so that what they share (the examples and the question of a
multiple-choice row) is computed once. The model's own forward pass runs, with a mask that lets each token see only its
ancestors, and its output layer is given only the positions that are scored.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

# These take position from `position_ids` alone and obey a 4-D mask. Each has a test against the plain forward pass.
SHARING_MODEL_TYPES = frozenset(
    {"cohere", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2"}
    | {"phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"}
)
# On a CPU, larger batches leave the cache and gain nothing.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_SOFTMAX_ROWS = 64


class Request(NamedTuple):
    context: list[int]
    continuation: list[int]


class Likelihood(NamedTuple):
    log_prob: float
    """Summed over the continuation."""
    greedy: list[int]
    """The likeliest token at each of its positions."""


class _Tree:
    def __init__(self, requests: dict[tuple[int, int], Request]) -> None:
        self.requests = requests
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.paths: list[list[int]] = []
        nodes: dict[tuple[int, int], int] = {}
        for context, continuation in requests.values():
            path, node = [], -1
            for position, token in enumerate([*context, *continuation[:-1]]):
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


def likelihoods(model: Any, rows: Sequence[Sequence[Request]], batch_size: int | None) -> list[list[Likelihood]]:
    """One result for each request of each row."""
    reach = _sharing_reach(model.config)
    shared, alone = [], []
    for row, requests in enumerate(rows):
        numbered = {(row, index): request for index, request in enumerate(requests)}
        if all(len(context) + len(continuation) - 1 <= reach for context, continuation in requests):
            shared.append(_Tree(numbered))
            continue
        # Equal requests still go together, so that they tie exactly.
        equal: dict[Any, dict[tuple[int, int], Request]] = {}
        for key, request in numbered.items():
            equal.setdefault(tuple(map(tuple, request)), {})[key] = request
        alone += [_Tree(group) for group in equal.values()]
    results: dict[tuple[int, int], Likelihood] = {}
    for trees in (shared, alone):
        for batch in _batches(trees, batch_size, _BATCH_TOKENS.get(model.device.type, 1024)):
            results.update(_score(model, batch))
    return [[results[row, index] for index in range(len(requests))] for row, requests in enumerate(rows)]


def _sharing_reach(config: Any) -> float:
    """The longest request that a tree scores exactly: our mask has no window, and some rotations depend on length."""
    if config.model_type not in SHARING_MODEL_TYPES:
        return 0
    limits = (getattr(config, name, None) for name in ("sliding_window", "original_max_position_embeddings"))
    return min(limit or math.inf for limit in limits)


def _batches(trees: list[_Tree], batch_size: int | None, tokens: int) -> Iterator[list[_Tree]]:
    # Longest first: padding is small, and too little memory shows at once.
    trees = sorted(trees, key=lambda tree: -len(tree.tokens))
    start = 0
    while start < len(trees):
        count = batch_size or max(1, tokens // len(trees[start].tokens))
        yield trees[start : start + count]
        start += count


@torch.no_grad()
def _score(model: Any, batch: list[_Tree]) -> Iterator[tuple[tuple[int, int], Likelihood]]:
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

    places, targets = [], []
    for number, tree in enumerate(batch):
        for path, (_, continuation) in zip(tree.paths, tree.requests.values(), strict=True):
            places += [number * width + node for node in path[-len(continuation) :]]
            targets += continuation
    distinct, slots = torch.tensor(places, device=model.device).unique(return_inverse=True)
    logits = _logits_at(model, inputs, distinct)
    totals = torch.cat([chunk.float().logsumexp(-1) for chunk in logits.split(_SOFTMAX_ROWS)])
    log_probs = (logits[slots, targets].float() - totals[slots]).tolist()
    greedy = logits.argmax(-1)[slots].tolist()

    stop = 0
    for tree in batch:
        for key, (_, continuation) in tree.requests.items():
            start, stop = stop, stop + len(continuation)
            yield key, Likelihood(sum(log_probs[start:stop]), greedy[start:stop])


def _logits_at(model: Any, inputs: dict[str, torch.Tensor], places: torch.Tensor) -> torch.Tensor:
    """A hook, not `lm_head(hidden)`, so that whatever the model then does to its logits (scaling, capping) is done."""
    narrowed = []

    def narrow(_: Any, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        narrowed.append(True)
        return arguments[0].flatten(0, 1)[places][None]

    with model.get_output_embeddings().register_forward_pre_hook(narrow):
        logits = model(**inputs, use_cache=False).logits
    return logits[0] if narrowed else logits.flatten(0, 1)[places]
