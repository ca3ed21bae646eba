"""The `BatchSource` whose samples are the model's own answers.

The answers follow from the weights, the seed and the step, so a checkpoint needs to hold nothing of them. Their last
bits may also depend on how many are generated at once, so the run records each step from which that number was lowered.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean

from torch import Tensor

from outlast.context import Checkpoint, Context
from outlast.data.prompting.prompts import Prompt
from outlast.data.sampling.batches import Batch
from outlast.inference.responses import Response
from outlast.inference.sampler import Sampler
from outlast.job.settings.matches import LEARNING_STEPS
from outlast.runs.journal.metadata import RunMetadata
from outlast.storage.records import Json
from outlast.training.batch_source import StepSamples
from outlast.training.rl.advantages import Group, batch_of_groups
from outlast.training.rl.environment import Environment, Rollout


class RolloutSource:
    """Has `sampler`, which reads the weights in training, answer each step's prompts, and gives the answers as samples.

    `max_example_tokens`, `skip_truncated` and `keep_zero_advantages` are as for `batch_of_groups`.
    """

    def __init__(
        self,
        ctx: Context,
        environment: Environment,
        sampler: Sampler,
        *,
        max_example_tokens: int,
        skip_truncated: bool,
        keep_zero_advantages: bool,
    ) -> None:
        self._ctx = ctx
        self._environment = environment
        self._sampler = sampler
        self._max_example_tokens = max_example_tokens
        self._skip_truncated = skip_truncated
        self._keep_zero_advantages = keep_zero_advantages
        self._learning_steps = _learning_steps_at(ctx.checkpoint)
        self._batch_limits = RunMetadata.load(ctx.facts).rollout_batch_limits

    def prepare(self, positions: range) -> dict[str, Tensor]:
        return {}

    def draw(self, step: int, rows: Batch) -> StepSamples:
        """Answer the rows' prompts, shared among the ranks, and return all the answers as samples on every rank."""
        prompts = [self._environment.prompt(index) for index in rows.indices]
        own_rollouts, generate_seconds = self._roll_out_own_prompts(step, prompts)
        groups = self._gather(prompts, own_rollouts)
        batch = batch_of_groups(groups, self._max_example_tokens, self._skip_truncated, self._keep_zero_advantages)

        # A KL term alone has no gradient until a reward has moved the model, so only advantages count as learning.
        has_advantage = any(sample.advantages is not None and sample.advantages.any() for sample in batch.samples)
        if step > 0 and has_advantage:
            self._learning_steps += 1

        metrics = _metrics_of(groups) | {"generate_seconds": generate_seconds, LEARNING_STEPS: self._learning_steps}
        return StepSamples(batch, sum(group.tokens for group in groups), metrics, _shown_rollouts(prompts, groups))

    def _roll_out_own_prompts(self, step: int, prompts: list[Prompt]) -> tuple[list[list[Rollout]], float]:
        """Return the rewarded answers to this rank's share of the prompts, and the seconds that generating took.

        The prompts are dealt to the ranks in turn. Each is seeded by its place in the step, whichever rank answers it.
        """
        places = range(self._ctx.rank, len(prompts), self._ctx.world_size)
        own_prompts = [prompts[place] for place in places]
        seeds: list[tuple[int, ...]] = [(self._ctx.seed, step, place) for place in places]
        began = time.monotonic()
        responses_by_prompt = self._generate(step, own_prompts, seeds)
        seconds = time.monotonic() - began
        rollouts = []
        for prompt, responses in zip(own_prompts, responses_by_prompt, strict=True):
            rollouts.append([self._environment.score(prompt, response) for response in responses])
        return rollouts, seconds

    def _generate(self, step: int, prompts: list[Prompt], seeds: list[tuple[int, ...]]) -> list[list[Response]]:
        """Return the answers to this rank's prompts, batched as any later attempt will batch them at this step.

        If a rank runs out of memory, its sampler goes on with smaller batches, which a resume could not repeat. So that
        size is recorded for all ranks from this step on, and the step's answers are generated again with it.
        """
        while True:
            limit = min((size for first_step, size in self._batch_limits if first_step <= step), default=None)
            self._sampler.max_batch_size = limit
            responses = self._environment.generate(self._sampler, prompts, seeds)
            sizes = [self._ctx.broadcast(self._sampler.max_batch_size, rank) for rank in range(self._ctx.world_size)]
            lowered = [size for size in sizes if size and size != limit]
            if not lowered:
                return responses
            self._batch_limits = [*self._batch_limits, [step, min(lowered)]]
            self._ctx.record(rollout_batch_limits=self._batch_limits)

    def _gather(self, prompts: list[Prompt], own_rollouts: list[list[Rollout]]) -> list[Group]:
        """Exchange the ranks' answers, and return the group of every prompt, in the order of the prompts."""
        ranks = self._ctx.world_size
        message = [[asdict(rollout) for rollout in rollouts] for rollouts in own_rollouts]
        by_rank = [self._ctx.broadcast(message, rank) for rank in range(ranks)]
        groups = []
        for place, prompt in enumerate(prompts):
            turn, rank = divmod(place, ranks)
            groups.append(Group(prompt.tokens, [Rollout(**fields) for fields in by_rank[rank][turn]]))
        return groups


def _learning_steps_at(checkpoint: Checkpoint | None) -> int:
    """Return how many of the run's steps up to `checkpoint` had a gradient from their rewards.

    The count is a metric, so the checkpoint holds it. If it does not, every step is taken to have had one.
    """
    if not checkpoint or checkpoint.branched:
        return 0
    return int(checkpoint.metrics.get(LEARNING_STEPS, checkpoint.step))


def _metrics_of(groups: Sequence[Group]) -> dict[str, float]:
    """Return the mean of each reward over a step's answers, with the rewards' variety and the answers' lengths."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    answer_tokens = sum(len(rollout.tokens) for rollout in rollouts)
    mean_rewards = {name: fmean(rollout.rewards[name] for rollout in rollouts) for name in rollouts[0].rewards}
    return mean_rewards | {
        "reward_std": fmean(group.reward_std for group in groups),
        "equal_groups": fmean(group.reward_std == 0 for group in groups),
        "answer_tokens": answer_tokens / len(rollouts),
        "truncated": fmean(not rollout.finished for rollout in rollouts),
        "entropy": sum(rollout.entropy for rollout in rollouts) / answer_tokens,
    }


def _shown_rollouts(prompts: Sequence[Prompt], groups: Sequence[Group]) -> list[Json]:
    """Return one group's answers for the dashboard: the first group whose rewards differ, or else the first group."""
    place = next((place for place, group in enumerate(groups) if any(group.advantages)), 0)
    prompt = prompts[place]
    group = groups[place]
    shown = []
    for rollout, advantage in zip(group.rollouts, group.advantages, strict=True):
        row: Json = {"row": prompt.place.rpartition("/")[2], "input": prompt.text}
        if rollout.reasoning:
            row["reasoning"] = rollout.reasoning
        row |= {"answer": rollout.answer, "finished": rollout.finished, "advantage": advantage}
        shown.append(row | rollout.rewards)
    return shown
