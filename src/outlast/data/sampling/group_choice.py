"""Choosing which groups of conversations make up a held-out share: evenly over each source, or over each label."""

from dataclasses import dataclass

import numpy as np

from outlast.data.sampling.order import spaced_indices, splitmix64
from outlast.data.sampling.prompt_groups import NO_GROUPS, PromptGroups
from outlast.data.tokenize.examples import ConversationExamples

_RECORDS_READ_TOGETHER = 1024
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class GroupChoice:
    """The rules for choosing one part of a split: the validation rows, or the test rows."""

    taken: np.ndarray
    """The groups that training has already given up, to the other part or to files of held-out rows."""
    barred: np.ndarray
    """Further groups that cannot be chosen, such as those that an earlier run has trained on."""
    inherited: np.ndarray
    """The groups that an earlier run had in this part. They are chosen before any others."""
    keeps_inherited: bool
    """Whether all of `inherited` are chosen, even if they are more than the share."""
    stratify: bool

    def choose(self, sources: list[PromptGroups], counts: list[int]) -> np.ndarray:
        """Return groups that make up about `counts` rows of each source. A group leaves every source that has it."""
        conversations = [
            (prompts, count) for prompts, count in zip(sources, counts, strict=True) if prompts.has_conversations
        ]
        chosen = NO_GROUPS
        for prompts, count in conversations:
            if count:
                chosen = np.union1d(chosen, self._choose_in(prompts, count))
        for prompts, _ in conversations:
            remaining = prompts.groups[~np.isin(prompts.groups, self.taken)]
            if len(remaining) and np.isin(remaining, chosen).all():  # the source must keep something to train on
                chosen = chosen[chosen != remaining[0]]
        return chosen

    def _choose_in(self, prompts: PromptGroups, row_count: int) -> np.ndarray:
        """Choose groups of one source, evenly over its files, that have about `row_count` rows in all."""
        groups, first_rows, sizes = np.unique(prompts.groups, return_index=True, return_counts=True)
        in_file_order = np.argsort(first_rows)
        groups = groups[in_file_order]
        sizes = sizes[in_file_order]
        is_taken = np.isin(groups, self.taken)
        is_allowed = ~is_taken & ~np.isin(groups, self.barred)
        is_kept = is_allowed & np.isin(groups, self.inherited)
        # A prompt that fills much of the file would be most of the score, and training would miss it.
        is_eligible = is_allowed & (sizes <= max(row_count, 2 * sizes.mean()))
        if not self.keeps_inherited and sizes[is_kept].sum() > 2 * row_count:
            is_eligible &= is_kept
            is_kept = np.zeros_like(is_kept)
        if not is_eligible.any():
            return groups[is_kept]

        wanted = max(round(row_count / sizes[is_eligible].mean()), 1)
        labels = np.zeros(len(groups), np.int64)
        if self.stratify:
            labels = _label_numbers(prompts)[first_rows[in_file_order]]
        label_count = labels.max() + 1
        kept_counts = np.bincount(labels[is_kept], minlength=label_count)
        is_new = is_eligible & ~is_kept
        # Each label keeps a group to train on.
        spare = np.bincount(labels[~is_taken & ~is_kept], minlength=label_count) - 1
        room = np.minimum(np.bincount(labels[is_new], minlength=label_count), spare).clip(0)
        quotas = _quotas(wanted, np.bincount(labels), kept_counts, kept_counts + room)

        chosen = [groups[is_kept]]
        for label in np.flatnonzero(quotas > kept_counts):
            candidates = groups[is_new & (labels == label)]
            chosen.append(candidates[spaced_indices(len(candidates), quotas[label] - kept_counts[label])])
        return np.concatenate(chosen)


def _quotas(total: int, sizes: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Divide `total` among labels in proportion to their `sizes`, within each label's `least` and `most`.

    If there is enough to go round, every label gets at least one. The result may then exceed `total` a little. If there
    is not, ties between labels are broken evenly over their order, since a file is often sorted by label.
    """
    fair = total * sizes / sizes.sum()
    quotas = np.floor(fair).astype(np.int64)
    if total >= len(sizes):
        quotas = quotas.clip(1)
    else:
        fair -= 1e-9 * (np.arange(len(sizes)) * _GOLDEN_RATIO % 1)
    quotas = quotas.clip(least, most)
    while quotas.sum() < min(total, most.sum()):
        quotas[np.where(quotas < most, fair - quotas, -np.inf).argmax()] += 1
    return quotas


def _label_numbers(prompts: PromptGroups) -> np.ndarray:
    """Number the different answers of a source in the order in which they first occur, and return each row's number.

    If most rows have an answer of their own, as where each gives its reasoning, all rows count as one label.
    """
    examples = prompts.source.all_examples
    assert isinstance(examples, ConversationExamples)
    _, first_examples = np.unique(examples.row_ids(), return_index=True)
    answers = _answer_hashes(examples)[examples.record_indices(first_examples)]
    _, first_rows, numbers, counts = np.unique(answers, return_index=True, return_inverse=True, return_counts=True)
    if 2 * (counts == 1).sum() > len(answers):
        return np.zeros(len(answers), np.int64)
    # The hashes depend on the tokenizer, and the split must not.
    return np.asarray(np.argsort(np.argsort(first_rows))[numbers])


def _answer_hashes(examples: ConversationExamples) -> np.ndarray:
    """Return a hash of each record's learned tokens, in their order."""
    hashes = []
    for first in range(0, len(examples.records), _RECORDS_READ_TOGETHER):
        records = examples.records[first : first + _RECORDS_READ_TOGETHER]
        sizes = records["length"] + records["second"]
        span = slice(int(records["start"][0]), int(records["start"][-1] + sizes[-1]))
        starts = records["start"] - span.start
        is_learned = examples.loss_mask[span]
        learned_before = np.cumsum(is_learned) - is_learned
        places = learned_before - np.repeat(learned_before[starts], sizes)
        token_hashes = splitmix64((places << 32) + examples.tokens[span].astype(np.int64))
        hashes.append(np.add.reduceat(token_hashes * is_learned, starts))
    return np.concatenate(hashes)
