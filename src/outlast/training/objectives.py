"""What is learned: the next token, a preference (DPO), or a teacher's distribution.

An objective gives each example a weight, and measures sums over a micro-batch. A step's loss is the sum of the losses
over the sum of the weights, so it does not depend on how the step is divided.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedTokenizerBase

from outlast.job.settings import Job
from outlast.job.training_settings import Train
from outlast.training.batches import Batch
from outlast.training.data import Example, Row
from outlast.training.forward import Forward
from outlast.training.kernels.paths import choose_path
from outlast.training.model import load_trained
from outlast.training.parallel import Values

CHUNK_LOGITS = 2**23


class NextToken:
    """Cross-entropy on the learned tokens."""

    metrics: tuple[str, ...] = ("loss",)

    def weight(self, example: Example) -> int:
        return int(example[0].learned.sum())

    def measure(self, forward: Forward, batch: Batch) -> Values:
        return {"loss": forward.summed_loss(_first_rows(batch))}

    def measure_each(self, forward: Forward, batch: Batch) -> Values:
        return {"loss": -forward.log_probs(_first_rows(batch))}


@dataclass(frozen=True)
class Dpo:
    train: Train
    reference: Tensor
    """The starting model's (chosen, rejected) log-probabilities for each example, in main memory."""
    metrics: tuple[str, ...] = ("loss", "reward_margin", "reward_accuracy", "reward_chosen", "reward_rejected")

    def weight(self, example: Example) -> int:
        return 1

    def measure(self, forward: Forward, batch: Batch) -> Values:
        policy = pair_log_probs(forward, batch)
        reference = self.reference[batch.indices].to(policy.device, non_blocking=True)
        chosen, rejected = (self.train.beta * (policy - reference)).unbind(1)
        margin, wrong = chosen - rejected, self.train.label_smoothing
        return {
            "loss": -(1 - wrong) * F.logsigmoid(margin) - wrong * F.logsigmoid(-margin),
            "reward_margin": margin,
            "reward_accuracy": (margin > 0).float(),
            "reward_chosen": chosen,
            "reward_rejected": rejected,
        }

    measure_each = measure


@dataclass(frozen=True)
class Distill:
    train: Train
    teacher: Forward
    vocabulary: int
    """The ids that both models have. One tokenizer's models are often padded to different sizes."""
    metrics: tuple[str, ...] = ("loss", "cross_entropy", "kl")

    def weight(self, example: Example) -> int:
        return int(example[0].learned.sum())

    def measure(self, forward: Forward, batch: Batch) -> Values:
        """Values for each learned token. A chunk's logits are dropped at once, and made again for its gradient."""
        rows = _first_rows(batch)
        with torch.no_grad():
            taught = self.teacher.learned_states(rows)
        states = forward.learned_states(rows)
        targets = torch.cat([torch.tensor(row.tokens[row.learned], dtype=torch.int64) for row in rows])
        size = max(CHUNK_LOGITS // self.vocabulary, 128)
        chunks = (part.split(size) for part in (states, taught, targets.to(states.device, non_blocking=True)))
        parts = [
            checkpoint(self._chunk, forward, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in zip(*chunks, strict=True)
        ]
        cross_entropy, kl = torch.cat(parts, 1)
        ratio = self.train.kd_ratio
        # A softer target has gradients smaller by the square of the temperature. This gives them back.
        loss = (1 - ratio) * cross_entropy + ratio * self.train.temperature**2 * kl
        return {"loss": loss, "cross_entropy": cross_entropy, "kl": kl}

    def measure_each(self, forward: Forward, batch: Batch) -> Values:
        sizes = [self.weight(example) for example in batch.examples]
        measured = self.measure(forward, batch).items()
        return {name: torch.stack([part.sum() for part in values.split(sizes)]) for name, values in measured}

    def _chunk(self, forward: Forward, states: Tensor, taught: Tensor, targets: Tensor) -> Tensor:
        def softened(logits: Tensor) -> Tensor:
            return (logits[:, : self.vocabulary].float() / self.train.temperature).log_softmax(-1)

        with torch.no_grad():
            teacher = softened(self.teacher.logits(taught))
        logits = forward.logits(states).float()
        kl = F.kl_div(softened(logits), teacher, reduction="none", log_target=True).sum(-1)
        return torch.stack([F.cross_entropy(logits, targets, reduction="none"), kl])


Objective = NextToken | Dpo | Distill


def make_objective(
    job: Job, tokenizer: PreTrainedTokenizerBase, model: nn.Module, examples: int, precision: str, device: torch.device
) -> Objective:
    """DPO's reference is left at zero, for the caller to fill."""
    if job.train.objective == "dpo":
        return Dpo(job.train, torch.zeros(examples, 2))
    if not job.train.teacher:
        return NextToken()
    teacher_job = job.about(job.train.teacher)
    teacher = load_trained(teacher_job, tokenizer, None, precision, device).requires_grad_(False)
    configs: list = [teacher.config, model.config]
    vocabulary = min(config.get_text_config().vocab_size for config in configs)
    return Distill(job.train, Forward(teacher, precision, choose_path(teacher.config, teacher_job)[0]), vocabulary)


def pair_log_probs(forward: Forward, batch: Batch) -> Tensor:
    return forward.log_probs([row for pair in batch.examples for row in pair]).view(-1, 2)


def _first_rows(batch: Batch) -> list[Row]:
    return [example[0] for example in batch.examples]
