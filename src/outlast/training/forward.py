"""One micro-batch's forward pass, from rows to losses, on the path that was chosen for the model."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PretrainedConfig

from outlast.job.settings import Job
from outlast.training.hardware import DTYPES
from outlast.training.kernels.packing import Pack, attention_within_rows, to_device
from outlast.training.kernels.paths import choose_path

if TYPE_CHECKING:
    from outlast.training.data import Example, Row

LOGITS_AT_ONCE = 2**24


def kernel_path(config: PretrainedConfig, job: Job) -> str:
    return choose_path(config, job)[0]


def micro_batches(examples: Sequence["Example"], tokens: int, kernels: str) -> list[list["Example"]]:
    """`examples` in order, in the fewest parts of at most `tokens`, made as even as can be. None is ever split."""

    def split(limit: int) -> list[list["Example"]]:
        parts: list[list[Example]] = []
        count = total = longest = 0
        for example in examples:
            lengths = [len(row.tokens) for row in example]
            count, total, longest = count + len(lengths), total + sum(lengths), max(longest, *lengths)
            if not parts or (count * longest if kernels == "plain" else total) > limit:
                parts.append([])
                count, total, longest = len(lengths), sum(lengths), max(lengths)
            parts[-1].append(example)
        return parts

    fewest, low, high = len(split(tokens)), 0, tokens
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(split(middle)) <= fewest else (middle + 1, high)
    return split(high)


class Forward:
    """Each call is one micro-batch, and one call of the model, which stays usable as a stock model in between."""

    def __init__(self, model: nn.Module, precision: str, kernels: str, activation_checkpointing: bool = False) -> None:
        self._model, self._dtype, self._kernels = model, DTYPES[precision], kernels
        self._stock = model.get_base_model() if hasattr(model, "peft_config") else model
        self._config, self._head = self._stock.config, self._stock.get_output_embeddings()
        self._device = next(model.parameters()).device
        if activation_checkpointing and self._stock.supports_gradient_checkpointing:
            again = nullcontext if kernels == "plain" else lambda: attention_within_rows(self._config)
            options = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), again())}
            self._stock.gradient_checkpointing_enable(options)

    def summed_loss(self, rows: Sequence["Row"]) -> Tensor:
        """Cross-entropy, summed over the learned tokens."""
        return self._losses(self.learned_states(rows), rows).sum()

    def log_probs(self, rows: Sequence["Row"]) -> Tensor:
        """The log-probability of each row's learned tokens."""
        losses = self._losses(self.learned_states(rows), rows)
        return -torch.stack([part.sum() for part in losses.split([int(row.learned.sum()) for row in rows])])

    def learned_states(self, rows: Sequence["Row"]) -> Tensor:
        """What predicts each learned token, in order. `logits` takes any slice of it."""
        with self._autocast():
            return self._plain(rows) if self._kernels == "plain" else self._packed(Pack.of(rows, self._device))

    def logits(self, states: Tensor) -> Tensor:
        """In fp32, with the model's scaling and soft-capping."""
        if self._kernels == "plain":
            return states.float()
        with self._autocast():
            logits = self._head(states).float()
        if self._config.model_type == "cohere":
            return logits * self._config.logit_scale
        if self._config.model_type == "granite":
            return logits / self._config.logits_scaling
        if self._config.model_type in ("gemma2", "gemma3_text") and (cap := self._config.final_logit_softcapping):
            return torch.tanh(logits / cap) * cap
        return logits

    def weights_changed(self) -> None:
        """Drops the copies of weights that were made for the micro-batches of one step."""

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16)

    def _plain(self, rows: Sequence["Row"]) -> Tensor:
        tokens, real, learned = np.zeros((3, len(rows), max(len(row.tokens) for row in rows)), np.int64)
        for index, row in enumerate(rows):
            length = len(row.tokens)
            tokens[index, :length], real[index, :length], learned[index, :length] = row.tokens, 1, row.learned
        output = self._model(
            input_ids=to_device(tokens, self._device), attention_mask=to_device(real, self._device), use_cache=False
        )
        return output.logits.flatten(0, 1).index_select(0, to_device(np.flatnonzero(learned) - 1, self._device))

    def _packed(self, pack: Pack) -> Tensor:
        """Calls the whole model, so that FSDP's hooks fire, but takes the output layer's input in place of logits."""
        states: list[Tensor] = []

        def divert(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            states.append(inputs[0][0].index_select(0, pack.predicting))
            return inputs[0][:, :0]

        with attention_within_rows(self._config), ExitStack() as hooks:
            hooks.enter_context(self._head.register_forward_pre_hook(divert))
            hooks.enter_context(self._model.register_forward_hook(lambda *_: states[0], prepend=True))
            return self._model(
                input_ids=pack.tokens[None], position_ids=pack.positions[None], use_cache=False, pack=pack
            )

    def _losses(self, states: Tensor, rows: Sequence["Row"]) -> Tensor:
        targets = to_device(np.concatenate([row.tokens[row.learned] for row in rows]), self._device)

        def losses(states: Tensor, targets: Tensor) -> Tensor:
            return functional.cross_entropy(self.logits(states), targets, reduction="none")

        if self._kernels == "plain":
            return losses(states, targets)
        size = max(64, LOGITS_AT_ONCE // self._config.vocab_size)
        chunks = zip(states.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])
