"""What an objective is: a loss function over samples, and a few facts from which the rest of training follows.

An objective gives each example a weight, and its loss function gives sums over a micro-batch. A step's loss is the sum
of the losses over the sum of the weights, so it does not depend on how the step is divided.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor

from outlast.data.sampling.batches import Batch
from outlast.data.tokenize.examples import Example
from outlast.job.settings.section import Section
from outlast.kernels.forward import Forward
from outlast.models.sample import Sample
from outlast.training.frozen_model import FrozenModel

Metrics = dict[str, Tensor]
SettingsT = TypeVar("SettingsT", bound=Section)


class Reference(Enum):
    """What an objective compares the model in training with."""

    TEACHER = auto()
    """The model of `train.teacher`. The loss function gets it as `frozen`."""
    STARTING_MODEL = auto()
    """A copy of the model as it was before training. The loss function gets it as `frozen`."""
    STARTING_LOG_PROBS = auto()
    """The starting model's log-probability of each sample. It is computed beforehand, as `Sample.log_probs`."""


@dataclass(frozen=True)
class Reported:
    """The metrics that an objective's loss function returns."""

    names: tuple[str, ...] = ("loss",)
    """The first is the loss that is trained on."""
    lower_is_better: tuple[str, ...] = ("loss",)
    log_perplexity: str | None = None
    """The name of the metric whose exponential is perplexity, or None."""


@dataclass(frozen=True)
class Defaults:
    """What the defaults of `train.lr`, `train.duration` and `train.batch_size` are chosen from."""

    full_lr: float = 3e-5
    """The learning rate for training every weight of a pretrained model with a width of 2,048."""
    lora_lr: float = 3e-4
    """The learning rate for training adapters at that width."""
    max_epochs: int = 3
    max_batch_size: int = 128


class Objective(ABC, Generic[SettingsT]):
    """A loss function, with the facts that the loop, the `loss` eval and planning need about it.

    A subclass writes `compute_loss`, names its `settings_class`, and sets whichever facts differ from these.
    """

    settings_class: ClassVar[type[Section]]
    """The keys of `train` that the objective reads."""
    reported = Reported()
    defaults = Defaults()
    averages_over: Literal["tokens", "examples"] = "tokens"
    """Whether the mean loss counts each token under a loss mask equally, or each example."""
    takes_pairs = False
    """Whether a preference row gives an example of two samples, chosen and rejected, and not only the chosen one."""
    on_policy = False
    """Whether the samples are the model's own answers to the rows' prompts, generated in each step."""
    reference: Reference | None = None

    def __init__(self, settings: SettingsT) -> None:
        self.settings = settings

    @abstractmethod
    def compute_loss(self, forward: Forward, batch: Batch, frozen: FrozenModel | None) -> Metrics:
        """Return the reported metrics of a micro-batch, each with a value for every token or example averaged over."""

    def example_losses(self, forward: Forward, batch: Batch, frozen: FrozenModel | None) -> Metrics:
        """Return each reported metric summed over each example, for the `loss` eval.

        Override this only if `compute_loss` returns its values already summed, for speed.
        """
        sizes = [self.weight_of(example) for example in batch.examples]
        return {
            name: torch.stack([of_example.sum() for of_example in values.split(sizes)])
            for name, values in self.compute_loss(forward, batch, frozen).items()
        }

    def weight_of(self, example: Example) -> int:
        """Return how much an example counts in the mean loss: 1, or the number of tokens under its loss masks."""
        if self.averages_over == "examples":
            return 1
        return sum(int(sample.loss_mask.sum()) for sample in example)

    def weight_of_sample(self, sample: Sample) -> float:
        """Return one sample's part of its example's weight."""
        if self.averages_over == "examples":
            return 0.5 if self.takes_pairs else 1
        return int(sample.loss_mask.sum())

    @property
    def compares_models(self) -> bool:
        """Whether the `loss` eval compares the scored model with a second model, which must share its tokenizer."""
        return self.reference is not None and not self.on_policy
