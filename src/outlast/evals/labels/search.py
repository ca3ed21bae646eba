"""Finding a model's likeliest label by a best-first walk of the labels' trie, whose cost does not grow with the labels.

A label can be no likelier than its first tokens. So a branch that is less likely than a whole label is never opened.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedModel

from outlast.evals.labels.next_tokens import Query, branch_scorer
from outlast.evals.labels.trie import Node
from outlast.evals.likelihood import Tokens

MAX_SEARCHED_TOKENS = 64
"""How many tokens of the trie are computed for one row, before the search settles for the best label so far."""
_BRANCHES_AT_ONCE = 3
_CHAIN_TOKENS = 8
"""How many tokens of a branch that does not fork are computed together."""
_IMPOSSIBLE = -1e4
_NEGLIGIBLE = math.log(1e-4)


class Branch(NamedTuple):
    """A node of the trie, and the log-probability that the model's answer begins with the node's tokens."""

    log_prob: float
    node: Node


class Walk:
    """What is known of one row's probabilities. Its `branches` are whole labels and unopened nodes."""

    def __init__(self, root: Node) -> None:
        self.branches = [Branch(0.0, root)]
        self.latest = self.branches
        """The branches that the last opening added."""
        self.computed_tokens = 0

    def best_label(self) -> Branch | None:
        """Return the likeliest of the whole labels that have been reached."""
        return max((branch for branch in self.branches if not branch.node.children), key=_log_prob, default=None)

    def open(self, branch: Branch, chain: list[Node], log_probs: list[list[float]]) -> None:
        """Replace a branch by the children of the last node of its `chain`. `log_probs` has each node's children's."""
        # The weights of a model that has diverged give NaN, which cannot be ranked.
        *forced, of_children = (np.nan_to_num(row, nan=_IMPOSSIBLE, neginf=_IMPOSSIBLE).tolist() for row in log_probs)
        so_far = branch.log_prob + sum(value for (value,) in forced)
        children = chain[-1].children.values()
        self.latest = [Branch(so_far + value, child) for value, child in zip(of_children, children, strict=True)]
        self.branches = [other for other in self.branches if other is not branch] + self.latest
        self.computed_tokens += len(chain)


Policy = Callable[[Walk], list[Branch]]
"""Returns the branches of a walk to open next, or none if the walk is over."""


def towards_likeliest_label(walk: Walk) -> list[Branch]:
    """Open the branches that may hold a likelier label than any so far. Past the budget, only reach some label."""
    best = walk.best_label()
    if walk.computed_tokens >= MAX_SEARCHED_TOKENS:
        return [] if best else [max(walk.latest, key=_log_prob)]
    threshold = best.log_prob if best else -math.inf
    return _likeliest([branch for branch in walk.branches if branch.node.children and branch.log_prob > threshold])


def towards_all_labels(walk: Walk) -> list[Branch]:
    """Open the likelier branches that several labels share, to tell those labels apart."""
    if walk.computed_tokens >= MAX_SEARCHED_TOKENS // 2:
        return []
    threshold = max(map(_log_prob, walk.branches)) + _NEGLIGIBLE
    shared = [branch for branch in walk.branches if branch.node.children and len(branch.node.labels) > 1]
    return _likeliest([branch for branch in shared if branch.log_prob > threshold])


def walk_trie(
    model: PreTrainedModel, backend: str, contexts: list[Tokens], root: Node, policy: Policy
) -> Iterator[Walk]:
    """Yield the finished walk after each context, in order. The walks of many rows advance together."""
    if not contexts:
        return
    max_queries = MAX_SEARCHED_TOKENS + _BRANCHES_AT_ONCE * _CHAIN_TOKENS + root.height
    scorer = branch_scorer(model, backend, contexts, max_queries)
    for start in range(0, len(contexts), scorer.rows_at_once):
        walks = {row: Walk(root) for row in range(start, min(start + scorer.rows_at_once, len(contexts)))}
        while openings := [(row, branch, _chain(branch.node)) for row in walks for branch in policy(walks[row])]:
            results = iter(scorer.log_probs([Query(row, node) for row, _, chain in openings for node in chain]))
            for row, branch, chain in openings:
                walks[row].open(branch, chain, [next(results) for _ in chain])
        scorer.forget_rows()
        yield from walks.values()


def _chain(node: Node) -> list[Node]:
    """Return a node, and the nodes that must follow it up to the next fork or the last token of a label."""
    chain = [node]
    while len(chain) < _CHAIN_TOKENS and len(chain[-1].children) == 1:
        (child,) = chain[-1].children.values()
        if not child.children:
            break
        chain.append(child)
    return chain


def _likeliest(branches: Sequence[Branch]) -> list[Branch]:
    return sorted(branches, key=_log_prob, reverse=True)[:_BRANCHES_AT_ONCE]


def _log_prob(branch: Branch) -> float:
    return branch.log_prob
