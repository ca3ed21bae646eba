"""Distillation: cross-entropy, mixed with the forward KL from a teacher's distribution."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from outlast.data.sampling.batches import Batch
from outlast.data.training_data import TrainingData
from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.job.settings.training import Train
from outlast.kernels.backends import choose_path, path_of
from outlast.kernels.forward import Forward
from outlast.kernels.packing import to_device
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.configs import is_quantized, read_config
from outlast.models.loading.loader import load_model, load_trained
from outlast.training.objectives.base import Objective, Values
from outlast.training.parallel.strategies import ParallelStrategy, Sharded

CHUNK_LOGITS = 2**23
_KEY = "train.teacher"


class Distill(Objective):
    metrics = lower_is_better = ("loss", "cross_entropy", "kl")
    log_perplexity = "cross_entropy"
    compares_models = True
    settings = ("kd_ratio", "temperature")

    def __init__(self, train: Train, spec: ModelSpec) -> None:
        super().__init__(train, spec)
        self.other_models = {_KEY: spec.about(str(train.teacher))}

    @staticmethod
    def suits(train: Train, has_pairs: bool) -> bool:
        return bool(train.teacher)

    def check(self, tokenizer: Any, data: TrainingData) -> None:
        read_config(self.other_models[_KEY], _KEY)
        try:
            theirs = load_tokenizer(self.other_models[_KEY]).get_vocab()
        except InputError as error:
            raise InputError(f"the teacher's tokenizer is needed to compare it: {error}", _KEY) from None
        ours = tokenizer.get_vocab()
        if differing := sorted(token for token, index in ours.items() if theirs.get(token) != index):
            raise InputError(
                f"the teacher {self.train.teacher} has another tokenizer: {len(differing):,} of the "
                f"student's {len(ours):,} tokens, such as {differing[0]!r}, have another id there or none. Choose a "
                "teacher of the student's family, or for a student from scratch set model.tokenizer to the teacher.",
                _KEY,
            )

    def load(
        self, tokenizer: Any, config: Any, precision: str, device: torch.device, layout: ParallelStrategy | None = None
    ) -> None:
        spec = self.other_models[_KEY]
        teacher: Any
        self._call: Callable[[Callable[[], Tensor]], Tensor] = operator.call
        if isinstance(layout, Sharded) and not is_quantized(read_config(spec, _KEY)):
            sharded = layout.beside(spec, tokenizer, precision)
            teacher, self._call = sharded.model, sharded.call
            path = choose_path(teacher.config, spec.changed(is_sharded=True))[0]
        else:
            teacher = (load_trained if layout else load_model)(spec, tokenizer, None, precision, device)
            path = path_of(teacher.requires_grad_(False), spec)
        self.teacher = Forward(teacher, precision, path)
        # The ids that both have. One tokenizer's models are often padded to different sizes.
        self.vocabulary = min(each.get_text_config().vocab_size for each in (teacher.config, config))

    def measure(self, forward: Forward, batch: Batch) -> Values:
        """Values for each learned token. A chunk's logits are dropped at once, and made again for its gradient."""
        rows = batch.first_rows
        with torch.no_grad():
            taught = self._call(lambda: self.teacher.hidden_states(rows))
        states = forward.hidden_states(rows)
        targets = to_device(np.concatenate([row.tokens[row.loss_mask] for row in rows]), states.device)
        size = max(CHUNK_LOGITS // self.vocabulary, 128)
        chunks = (part.split(size) for part in (states, taught, targets))
        parts = [
            checkpoint(self._chunk, forward, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in zip(*chunks, strict=True)
        ]
        cross_entropy, kl = torch.cat(parts, 1)
        ratio = self.train.kd_ratio
        # A softer target has gradients smaller by the square of the temperature. This gives them back.
        loss = (1 - ratio) * cross_entropy + ratio * self.train.temperature**2 * kl
        return {"loss": loss, "cross_entropy": cross_entropy, "kl": kl}

    def _chunk(self, forward: Forward, states: Tensor, taught: Tensor, targets: Tensor) -> Tensor:
        def softened(logits: Tensor) -> Tensor:
            return (logits[:, : self.vocabulary].float() / self.train.temperature).log_softmax(-1)

        with torch.no_grad():
            teacher = softened(self.teacher.logits(taught)).to(states.device)
        logits = forward.logits(states).float()
        kl = F.kl_div(softened(logits), teacher, reduction="none", log_target=True).sum(-1)
        return torch.stack([F.cross_entropy(logits, targets, reduction="none"), kl])
