"""What the loop and the `loss` eval ask of an objective, with the answers of one that learns tokens.

An objective gives each example a weight, and measures sums over a micro-batch. A step's loss is the sum of the losses
over the sum of the weights, so it does not depend on how the step is divided.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from outlast.context import Context
from outlast.data.sampling.batches import Batch
from outlast.data.tokenize.examples import AnyExamples, Example, Examples
from outlast.data.training_data import TrainingData
from outlast.job.resolved import ModelSpec
from outlast.job.settings.training import Train
from outlast.kernels.forward import Forward
from outlast.models.sample import Sample
from outlast.training.parallel.strategies import ParallelStrategy

if TYPE_CHECKING:
    from outlast.training.learner import Learner

Values = dict[str, Tensor]
EVAL_TOKENS = 1024


class Step(NamedTuple):
    batch: Batch
    tokens: int
    metrics: dict[str, float]
    rollouts: list[dict[str, Any]]


class Objective:
    metrics: tuple[str, ...] = ("loss",)
    lower_is_better: tuple[str, ...] = ("loss",)
    log_perplexity: str | None = "loss"
    """Name of the metric whose exponential is perplexity, or None."""
    takes_pairs = False
    compares_models = False
    settings: tuple[str, ...] = ()
    """The keys of `train` that only it reads."""
    most_epochs = 3
    rates = (3e-5, 3e-4)
    """The default `train.lr` at a width of 2,048: for all weights of a pretrained model, and for adapters."""
    most_examples = 128
    """In a step, by default."""
    may_shard = True

    def __init__(self, train: Train, spec: ModelSpec) -> None:
        self.train, self.spec = train, spec
        self.other_models: dict[str, ModelSpec] = {}
        """Frozen ones that it loads, by their setting. They count in the run's identity and memory."""

    @staticmethod
    def suits(train: Train, has_pairs: bool) -> bool:
        """As the default."""
        return False

    def check(self, tokenizer: Any, data: TrainingData) -> None:
        """Raises InputError for what would fail later."""

    def longest(self, examples: Examples) -> int:
        """The most tokens that it will make of one."""
        return examples.longest

    def load(
        self, tokenizer: Any, config: Any, precision: str, device: torch.device, layout: ParallelStrategy | None = None
    ) -> None:
        """Its other models, to stand beside one of that config: in training, one with that layout."""

    def before_training(self, model: nn.Module, examples: int) -> None:
        """On the starting model, before its first forward pass."""

    def bind(self, tokenizer: Any, data: TrainingData) -> None:
        """What the steps will be taken from."""

    def step_of(self, ctx: Context, learner: "Learner", number: int, batch: Batch) -> Step:
        """What to learn from in that step, given its examples. All ranks call it, and get the same."""
        return Step(batch, batch.tokens, {}, [])

    def state(self, ctx: Context, learner: "Learner", data: TrainingData, positions: range) -> Values:
        """What checkpoints hold for it. The model has its starting weights, and `positions` are still to train on."""
        return {}

    def before_scoring(self, examples: AnyExamples, tokenizer: Any, precision: str, device: torch.device) -> None:
        """It is also called before the model to score is loaded, for work that should not share memory with that."""

    def weight(self, example: Example) -> int:
        return int(example[0].loss_mask.sum())

    def row_weight(self, row: Sample) -> float:
        """A row's part of its example's weight, by which its balancing loss counts."""
        return 0.5 if self.takes_pairs else int(row.loss_mask.sum())

    def measure(self, forward: Forward, batch: Batch) -> Values:
        """For each metric, values whose sum is the batch's."""
        raise NotImplementedError

    def measure_each(self, forward: Forward, batch: Batch) -> Values:
        """Each example's sum, given that `measure` has a value for each unit of weight."""
        sizes = [self.weight(example) for example in batch.examples]
        measured = self.measure(forward, batch).items()
        return {name: torch.stack([part.sum() for part in values.split(sizes)]) for name, values in measured}


def without_dropout(model: nn.Module) -> None:
    """The model's own would pass for a difference from its reference or its samples. The adapters' is asked for."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0
        for attribute, value in vars(module).items():
            if attribute.endswith("dropout") and isinstance(value, float):
                setattr(module, attribute, 0.0)
