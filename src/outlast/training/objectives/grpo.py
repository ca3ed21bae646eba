"""Group relative policy optimization: each prompt's samples are pushed apart by their rewards.

A step learns once from answers that the present weights have just given, so its ratio of probabilities is 1 and is
never clipped. The answers follow from the weights, the seed and the step, so a checkpoint needs nothing of them.
"""

import time
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from outlast.context import Context
from outlast.data.prompts import Prompt, TrainingPrompts
from outlast.data.sampling.batches import Batch
from outlast.data.tokenize.examples import Example, Examples
from outlast.data.training_data import TrainingData
from outlast.devices.hardware import DTYPES
from outlast.errors import InputError
from outlast.grading.rewards import Rewards
from outlast.inference.generation import generate
from outlast.inference.sampling import Sampling
from outlast.job.resolved import ModelSpec
from outlast.job.settings.matches import LEARNING_STEPS
from outlast.job.settings.training import Train
from outlast.kernels.backends import path_of
from outlast.kernels.forward import Forward
from outlast.kernels.packing import send
from outlast.models.chat.response_parser import PROMPT_END, response_parser_of
from outlast.models.chat.template import ChatTemplate
from outlast.models.loading.loader import load_trained
from outlast.models.sample import Sample
from outlast.training.objectives.base import Objective, Step, Values, without_dropout
from outlast.training.parallel.strategies import ParallelStrategy

if TYPE_CHECKING:
    from outlast.training.learner import Learner

Rollout = dict[str, Any]
"""One sampled answer, as JSON."""
_LEAST_SPREAD = 1e-4
_KEY = "train.rewards"


class Grpo(Objective):
    log_perplexity = None
    settings = ("rewards", "generations", "max_new_tokens", "top_p", "top_k", "skip_truncated", "beta", "temperature")
    most_epochs, most_examples, rates = 1, 8, (1e-6, 1e-5)
    may_shard = False

    def __init__(self, train: Train, spec: ModelSpec) -> None:
        super().__init__(train, spec)
        self.metrics = ("loss", "kl") if train.beta else ("loss",)
        self.other_models = {"model.pretrained": spec} if train.beta else {}
        self._advantages: list[list[float]] = []
        """Of each row of each example of the step."""
        self._learning_steps: int | None = None

    @staticmethod
    def suits(train: Train, has_pairs: bool) -> bool:
        return bool(train.rewards)

    def check(self, tokenizer: Any, data: TrainingData) -> None:
        if data.kind == "text":
            raise InputError("rewards need rows with a prompt. Name it, as in data.columns: {prompt: text}.", _KEY)
        if self.spec.is_sharded:
            raise InputError(
                "each rank generates with a whole model. Use ddp, with model.lora if need be.", "compute.parallelism"
            )
        self.bind(tokenizer, data)
        self._rewards.check(self._prompts[index] for index in range(len(data.train)))

    def longest(self, examples: Examples) -> int:
        return examples.longest + self.train.max_new_tokens

    def before_training(self, model: nn.Module, examples: int) -> None:
        without_dropout(model)

    def bind(self, tokenizer: Any, data: TrainingData) -> None:
        self._tokenizer, self._replies = tokenizer, response_parser_of(ChatTemplate(tokenizer))
        self._prompts, self._rewards = TrainingPrompts(data, tokenizer), Rewards(self.train.rewards, _KEY)

    def load(
        self, tokenizer: Any, config: Any, precision: str, device: torch.device, layout: ParallelStrategy | None = None
    ) -> None:
        if self.train.beta:
            model = load_trained(self.spec, tokenizer, None, precision, device).requires_grad_(False)
            self._reference = Forward(model, precision, path_of(model, self.spec))

    def step_of(self, ctx: Context, learner: "Learner", number: int, batch: Batch) -> Step:
        prompts, began = [self._prompts[index] for index in batch.indices], time.monotonic()
        places = range(ctx.rank, len(prompts), ctx.world_size)
        own = self._sampled(learner, number, prompts, places)
        seconds = time.monotonic() - began
        for place, group in zip(places, own, strict=True):
            for each in group:
                each["rewards"] = self._rewards(each["answer"], each["reasoning"], prompts[place])
        by_rank = [ctx.broadcast(own, rank) for rank in range(ctx.world_size)]
        groups = [by_rank[place % ctx.world_size][place // ctx.world_size] for place in range(len(prompts))]
        learned = self.batch_of([prompt.tokens for prompt in prompts], groups, learner.tuning.micro_batch_tokens)
        tokens = sum(
            len(prompt.tokens) + len(each["tokens"])
            for prompt, group in zip(prompts, groups, strict=True)
            for each in group
        )
        shown = next((place for place, group in enumerate(groups) if any(each["advantage"] for each in group)), 0)
        metrics = _metrics(groups) | {"generate_seconds": seconds, LEARNING_STEPS: self._count_step(ctx, number)}
        return Step(learned, tokens, metrics, _shown(prompts[shown], groups[shown]))

    def _count_step(self, ctx: Context, number: int) -> int:
        """How many of the run's steps had a gradient from their rewards, with the present one.

        The count is a metric, so the checkpoint that an attempt resumes from holds it.
        """
        if self._learning_steps is None:
            self._learning_steps = 0
            if ctx.checkpoint and not ctx.checkpoint.branched:
                self._learning_steps = int(ctx.checkpoint.metrics.get(LEARNING_STEPS, ctx.checkpoint.step))
        # Step 0 is only timed. The KL term alone has no gradient until a reward has moved the model.
        if number and any(map(any, self._advantages)):
            self._learning_steps += 1
        return self._learning_steps

    def _sampled(self, learner: "Learner", number: int, prompts: list[Prompt], places: range) -> list[list[Rollout]]:
        train, count = self.train, self.train.generations
        asked = [prompts[place].tokens for place in places for _ in range(count)]
        outputs = generate(
            learner.layout.model,
            self._tokenizer,
            asked,
            {"max_new_tokens": train.max_new_tokens},
            sampling=Sampling(train.temperature, train.top_p, train.top_k),
            seeds=[(learner.seed, number, place, sample) for place in places for sample in range(count)],
            kernels=learner.tuning.kernels,
            dtype=DTYPES[learner.tuning.precision],
        )
        rollouts = []
        for tokens, output in zip(asked, outputs, strict=True):
            reasoning, answer = self._replies.split(self._tokenizer.decode(tokens[-PROMPT_END:]), output.marked)
            kept = {"tokens": output.tokens, "finished": output.finished, "entropy": output.entropy}
            rollouts.append(kept | {"answer": answer, "reasoning": reasoning})
        return [rollouts[start : start + count] for start in range(0, len(rollouts), count)]

    def batch_of(self, prompts: list[list[int]], groups: list[list[Rollout]], most_tokens: int) -> Batch:
        """Gives each rollout its advantage. An example has some rows of one group, which then share their prompt."""
        examples, self._advantages, weight = list[Example](), [], 0
        for prompt, group in zip(prompts, groups, strict=True):
            rewards, room = [each["rewards"]["reward"] for each in group], 0
            mean, spread = fmean(rewards), stdev(rewards)
            for each, reward in zip(group, rewards, strict=True):
                each["advantage"] = (reward - mean) / (spread + _LEAST_SPREAD) if spread else 0.0
                if self.train.skip_truncated and not each["finished"]:
                    continue
                weight += len(each["tokens"])
                if each["advantage"] or self.train.beta:
                    tokens = np.array(prompt + each["tokens"], np.int64)
                    if len(tokens) > room:
                        examples, self._advantages, room = [*examples, ()], [*self._advantages, []], most_tokens
                    examples[-1] += (Sample(tokens, np.arange(len(tokens)) >= len(prompt)),)
                    self._advantages[-1].append(each["advantage"])
                    room -= len(tokens)
        return Batch(examples, list(range(len(examples))), weight=weight)

    def measure(self, forward: Forward, batch: Batch) -> Values:
        rows = [row for example in batch.examples for row in example]
        policy = forward.token_log_probs(rows, self.train.temperature)
        of_rows = np.array([each for index in batch.indices for each in self._advantages[index]], np.float32)
        advantages = send(torch.from_numpy(of_rows.repeat([row.loss_mask.sum() for row in rows])), policy.device)
        ratio = (policy - policy.detach()).exp()
        loss = -advantages * ratio
        if not self.train.beta:
            return {"loss": loss}
        with torch.no_grad():
            reference = self._reference.token_log_probs(rows, self.train.temperature)
        kl = (reference - policy).exp() - (reference - policy) - 1
        # Without the ratio, this estimate of the KL would not have the KL's gradient.
        return {"loss": loss + self.train.beta * kl * ratio, "kl": kl}


def _metrics(groups: list[list[Rollout]]) -> dict[str, float]:
    every = [each for group in groups for each in group]
    spreads = [stdev(each["rewards"]["reward"] for each in group) for group in groups]
    tokens = sum(len(each["tokens"]) for each in every)
    return {name: fmean(each["rewards"][name] for each in every) for name in every[0]["rewards"]} | {
        "reward_std": fmean(spreads),
        "equal_groups": fmean(not spread for spread in spreads),
        "answer_tokens": tokens / len(every),
        "truncated": fmean(not each["finished"] for each in every),
        "entropy": sum(each["entropy"] for each in every) / tokens,
    }


def _shown(prompt: Prompt, group: list[Rollout]) -> list[dict[str, Any]]:
    return [
        {"row": prompt.place.rpartition("/")[2], "input": prompt.text}
        | {
            key: each[key]
            for key in ("reasoning", "answer", "finished", "advantage")
            if key != "reasoning" or each[key]
        }
        | each["rewards"]
        for each in group
    ]
