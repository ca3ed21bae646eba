"""Direct preference optimization. The reference is computed once on a machine, and then read from its cache."""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from outlast import __version__
from outlast.context import Context
from outlast.data.sampling.batches import Batch, split_step
from outlast.data.tokenize.examples import AnyExamples, Example
from outlast.data.training_data import TrainingData
from outlast.errors import InputError
from outlast.job.settings.training import Train
from outlast.kernels.backends import path_of
from outlast.kernels.forward import Forward
from outlast.kernels.packing import send
from outlast.models.hub.files import model_digest
from outlast.models.loading.adapters import continued_adapter
from outlast.models.loading.loader import load_model
from outlast.storage.cache import keep, kept
from outlast.training.data_position import holds_state_for
from outlast.training.objectives.base import EVAL_TOKENS, Objective, Values, without_dropout

if TYPE_CHECKING:
    from outlast.training.learner import Learner

# Pairs in one file. An attempt that is stopped while it computes the reference keeps the files that it finished.
BLOCK = 256


class Dpo(Objective):
    metrics = ("loss", "reward_margin", "reward_accuracy", "reward_chosen", "reward_rejected")
    lower_is_better = ("loss", "reward_rejected")
    log_perplexity = None
    takes_pairs = compares_models = True
    settings = ("beta", "label_smoothing")
    most_epochs, rates = 1, (3e-6, 1e-4)
    reference: Tensor
    """The starting model's (chosen, rejected) log-probabilities for each example, in main memory."""

    @staticmethod
    def suits(train: Train, has_pairs: bool) -> bool:
        return has_pairs

    def check(self, tokenizer: Any, data: TrainingData) -> None:
        if data.kind != "preference":
            fix = "Name them with data.columns, or remove train.objective."
            raise InputError(f"dpo needs rows with a chosen and a rejected answer. {fix}", "train.objective")
        if not self.spec.pretrained:
            cause = "dpo holds a model near its starting point, so it needs model.pretrained."
            fix = "To learn the chosen answers from scratch, set train.objective=next_token."
            raise InputError(f"{cause} {fix}", "model.architecture")

    def before_training(self, model: nn.Module, examples: int) -> None:
        self.reference = torch.zeros(examples, 2)
        without_dropout(model)

    def state(self, ctx: Context, learner: "Learner", data: TrainingData, positions: range) -> Values:
        """Checkpoints carry the reference, so an attempt on another machine does not compute it again."""

        def on_all_ranks(true: bool) -> bool:
            return not learner.over_ranks(torch.tensor(float(not true), device=learner.device))

        if not holds_state_for(ctx.checkpoint, data):
            with ctx.phase("reference"):
                is_many = len(positions) >= 2 * data.epoch
                wanted = range(data.epoch) if is_many else sorted(set(data.indices(positions.start, positions.stop)))
                conditions = [learner.tuning.exactness, learner.device.type, learner.layout.ranks]
                self._refer(data.train, wanted, partial(_on_ranks, learner), conditions, on_all_ranks)
        return {"reference": self.reference}

    def before_scoring(self, examples: AnyExamples, tokenizer: Any, precision: str, device: torch.device) -> None:
        @cache
        def starting_model() -> tuple[Forward, str]:
            model = load_model(self.spec, tokenizer, None, precision, device)
            kernels = path_of(model, self.spec)
            return Forward(model, precision, kernels), kernels

        def log_probs(batch: Batch) -> Tensor:
            forward, kernels = starting_model()
            values: dict[int, Tensor] = {}
            for part in split_step(batch, 1, EVAL_TOKENS, kernels)[0]:
                values |= zip(part.indices, _log_probs(forward, part), strict=True)
            return torch.stack([values[index] for index in batch.indices])

        conditions = ["eval", precision, torch.device(device).type, self.spec.kernels]
        self._refer(examples, range(len(examples)), log_probs, conditions)

    def weight(self, example: Example) -> int:
        return 1

    def measure(self, forward: Forward, batch: Batch) -> Values:
        policy = _log_probs(forward, batch)
        reference = send(self.reference[batch.indices], policy.device)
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

    @torch.no_grad()
    def _refer(
        self,
        source: AnyExamples,
        indices: Sequence[int],
        log_probs: Callable[[Batch], Tensor],
        conditions: object,
        on_all_ranks: Callable[[bool], bool] = bool,
    ) -> None:
        """Fill the reference at `indices`. `conditions` is JSON for whatever else could change a bit of `log_probs`."""
        made = self.spec.model_dump(mode="json", include={"quantize", "add_tokens", "tokenizer", "text_only"})
        model = model_digest(str(self.spec.pretrained), self.spec.revision), made, bool(continued_adapter(self.spec))
        machine = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        key = json.dumps([model, machine, conditions, torch.__version__, version("transformers"), __version__])
        self.reference = torch.zeros(len(source), 2)
        for start in range(0, len(indices), BLOCK):
            batch, digest = Batch.of(source, indices[start : start + BLOCK]), xxhash.xxh3_128(key.encode())
            for row in (row for pair in batch.examples for row in pair):
                digest.update(len(row.tokens).to_bytes(8) + row.tokens.astype(np.int64).tobytes())
                digest.update(row.loss_mask.tobytes())
            if not on_all_ranks(bool(bits := kept("reference", digest.hexdigest()))):
                bits = log_probs(batch).float().view(torch.int32).tolist()  # JSON has no NaN
                keep("reference", digest.hexdigest(), bits)
            self.reference[batch.indices] = torch.tensor(bits, dtype=torch.int32).view(torch.float32)


def _log_probs(forward: Forward, batch: Batch) -> Tensor:
    return forward.log_probs([row for pair in batch.examples for row in pair]).view(-1, 2)


def _on_ranks(learner: "Learner", batch: Batch) -> Tensor:
    """The log-probabilities of distinct pairs, on every rank."""
    table = torch.zeros(len(batch.indices), 2, device=learner.device)
    for part in learner.share(batch):
        values = learner.layout.call(partial(_log_probs, learner.forward, part))
        if part.counts:
            table[[batch.indices.index(index) for index in part.indices]] = values
    return learner.over_ranks(table)
