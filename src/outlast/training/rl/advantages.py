"""From rewarded answers to samples. An answer's advantage is how far its reward lies above its group's mean."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev

import numpy as np

from outlast.data.sampling.batches import Batch
from outlast.data.tokenize.examples import Example
from outlast.models.sample import Sample
from outlast.training.rl.environment import Rollout

# Added to the standard deviation, so that nearly equal rewards do not give huge advantages.
_STD_EPSILON = 1e-4


@dataclass(frozen=True)
class Group:
    """The answers that were sampled for one prompt."""

    prompt_tokens: list[int]
    rollouts: list[Rollout]

    @cached_property
    def reward_std(self) -> float:
        return stdev(rollout.reward for rollout in self.rollouts)

    @cached_property
    def advantages(self) -> list[float]:
        """Each answer's reward less the group's mean, in standard deviations. All are 0 if the rewards are equal."""
        if not self.reward_std:
            return [0.0] * len(self.rollouts)
        mean = fmean(rollout.reward for rollout in self.rollouts)
        return [(rollout.reward - mean) / (self.reward_std + _STD_EPSILON) for rollout in self.rollouts]

    @property
    def tokens(self) -> int:
        """The tokens in all the answers, each with its prompt."""
        return sum(len(self.prompt_tokens) + len(rollout.tokens) for rollout in self.rollouts)


def batch_of_groups(
    groups: Sequence[Group], max_example_tokens: int, skip_truncated: bool, keep_zero_advantages: bool
) -> Batch:
    """Return a step's answers as a batch of samples with advantages.

    An answer with an advantage of 0 has no policy gradient. It is left out unless `keep_zero_advantages`, but its
    tokens still count in the batch's weight. With `skip_truncated`, an answer that reached the limit counts nowhere.
    """
    examples: list[Example] = []
    weight = 0
    for group in groups:
        samples = []
        for rollout, advantage in zip(group.rollouts, group.advantages, strict=True):
            if skip_truncated and not rollout.finished:
                continue
            weight += len(rollout.tokens)
            if advantage or keep_zero_advantages:
                samples.append(_sample_of(group.prompt_tokens, rollout, advantage))
        examples += _bundle(samples, max_example_tokens)
    return Batch(examples, list(range(len(examples))), weight=weight)


def _sample_of(prompt_tokens: list[int], rollout: Rollout, advantage: float) -> Sample:
    tokens = np.array(prompt_tokens + rollout.tokens, np.int64)
    loss_mask = np.arange(len(tokens)) >= len(prompt_tokens)
    return Sample(tokens, loss_mask, advantages=np.full(len(rollout.tokens), advantage, np.float32))


def _bundle(samples: Sequence[Sample], max_tokens: int) -> Iterator[Example]:
    """Yield one group's samples in order, in examples of at most `max_tokens`, or of one sample if that is longer.

    An example's samples stay in one micro-batch, where a backend can compute their common prompt only once.
    """
    bundle: list[Sample] = []
    tokens = 0
    for sample in samples:
        if bundle and tokens + len(sample.tokens) > max_tokens:
            yield tuple(bundle)
            bundle = []
            tokens = 0
        bundle.append(sample)
        tokens += len(sample.tokens)
    if bundle:
        yield tuple(bundle)
