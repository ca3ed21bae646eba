"""One micro-batch's forward pass, from rows to losses, on the path that was chosen for the model."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from outlast.devices.hardware import DTYPES
from outlast.kernels.backends import why_not_fused, why_padding_matters
from outlast.kernels.cpu.fused import FusedModel
from outlast.kernels.cpu.losses import MULTIPLE, chunk_size
from outlast.kernels.cpu.matmul import Matmuls
from outlast.kernels.cpu.prefixes import SharedPack
from outlast.kernels.cuda import kernels as cuda
from outlast.kernels.packing import Pack, WithinRows, to_device
from outlast.models.balancing import Balancing, balancing_of, row_losses
from outlast.models.families import family_of
from outlast.models.sample import Sample

RowLosses = list[tuple[Sequence[Sample], Tensor]]
"""The rows of each pass, with a loss for each of them."""


class Forward:
    """Each call is one micro-batch. Between calls the model can be used as a stock model, as for generating."""

    def __init__(
        self, model: Any, precision: str, kernels: str, activation_checkpointing: bool = False, matmuls: str = ""
    ) -> None:
        self._model = model.get_base_model() if hasattr(model, "peft_config") else model
        self._config, self._dtype = self._model.config.get_text_config(), DTYPES[precision]
        self._device = next(model.parameters()).device
        self._is_plain, self._after_head = kernels == "plain", family_of(self._model.config).logits
        self._within_rows: Callable[[], Any] = (
            nullcontext if self._is_plain else WithinRows(self._model, self._dtype, self._device)
        )
        self._fused: FusedModel | None = None
        self._balancing_losses: RowLosses | None = None
        if kernels == "fused" and self._device.type == "cpu":
            if reason := why_not_fused(self._model.config, self._dtype):
                # A run that began on the fused path can continue on a machine with no compiler.
                warnings.warn(f"Taking the packed path: {reason}.", stacklevel=2)
            else:
                self._fused = FusedModel(self._model, self._dtype, activation_checkpointing, Matmuls(*matmuls.split()))
        self._chunk_losses: Callable[[Forward, float, Tensor, Tensor], Tensor] = _chunk_losses
        is_tuned = self._device.type == "cuda" and not self._is_plain
        self.gpu_kernels, self.warnings = (
            cuda.working_kernels(self._model, self._dtype, self._device) if is_tuned else ([], [])
        )
        if cuda.LIGER in self.gpu_kernels:
            cuda.use_liger(self._model)
        if cuda.COMPILER in self.gpu_kernels:
            self.compile(layers=cuda.LIGER not in self.gpu_kernels)
        if activation_checkpointing and not self._fused and self._model.supports_gradient_checkpointing:
            options = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), self._within_rows())}
            self._model.gradient_checkpointing_enable(options)

    def compile(self, layers: bool) -> None:
        """The loss, and if `layers` the norms and MLPs."""
        self._chunk_losses = cuda.compiled(_chunk_losses)
        if layers:
            cuda.compile_norms_and_mlps(self._model)

    @cached_property
    def balancing(self) -> Balancing | None:
        """Set for a mixture of experts whose routers are trained."""
        return balancing_of(self._model)

    @contextmanager
    def balancing_losses(self) -> Iterator[RowLosses]:
        """Yields a list to which each pass within the block adds its rows' balancing losses, if the model has any."""
        losses: RowLosses = []
        self._balancing_losses = losses
        try:
            yield losses
        finally:
            self._balancing_losses = None

    def summed_loss(self, rows: Sequence[Sample]) -> Tensor:
        """Cross-entropy, summed over the learned tokens."""
        return self._losses(self.hidden_states(rows), rows, summed=True)

    def log_probs(self, rows: Sequence[Sample]) -> Tensor:
        """The log-probability of each row's learned tokens."""
        losses = self._losses(self.hidden_states(rows), rows, summed=False)
        return -torch.stack([part.sum() for part in losses.split([int(row.loss_mask.sum()) for row in rows])])

    def token_log_probs(self, rows: Sequence[Sample], temperature: float) -> Tensor:
        """Of each learned token, in order."""
        return -self._losses(self.hidden_states(rows), rows, summed=False, temperature=temperature)

    def hidden_states(self, rows: Sequence[Sample]) -> Tensor:
        """What predicts each learned token, in order. `logits` takes any slice of it."""
        if len(rows) > 1 and self._rope_would_differ(rows):
            return torch.cat([self.hidden_states([row]) for row in rows])
        if self._balancing_losses is not None and self.balancing:
            states, losses = self._states_and_balancing_losses(rows, self.balancing)
            self._balancing_losses.append((rows, losses))
            return states
        if self._is_plain:
            return self._plain(rows)[0]
        if self._fused:
            return self._fused.states(SharedPack.of(rows, MULTIPLE))
        return self._packed(rows)

    def _states_and_balancing_losses(self, rows: Sequence[Sample], balancing: Balancing) -> tuple[Tensor, Tensor]:
        lengths = [len(row.tokens) for row in rows]
        with balancing.recording() as routings:
            if self._is_plain:
                states, output = self._plain(rows, **{} if balancing.routers else {"output_router_logits": True})
                routings += [] if balancing.routers else balancing.routings_in(output)
                is_token = np.arange(max(lengths)) < np.array(lengths)[:, None]
                places = to_device(np.flatnonzero(is_token), self._device)
            elif self._fused:
                pack = SharedPack.of(rows, MULTIPLE)
                states = self._fused.states(pack, routes_every_token=True)
                places = pack.slots_as_given
            else:
                states = self._packed(rows)
                places = torch.arange(sum(lengths), device=self._device)
        return states, row_losses(routings, places, lengths)

    def _packed(self, rows: Sequence[Sample]) -> Tensor:
        pack = Pack.of(rows, self._device, cuda.FLASH in self.gpu_kernels)
        with self._autocast(), self._within_rows():
            inputs = {"input_ids": pack.tokens[None], "position_ids": pack.positions[None], "pack": pack}
            body = self._model.base_model
            output = getattr(body, "language_model", body)(**inputs, use_cache=False)
        return output.last_hidden_state[0].index_select(0, pack.predicting)

    def logits(self, states: Tensor) -> Tensor:
        """In fp32, with the model's scaling and soft-capping."""
        if self._is_plain:
            return states.float()
        with self._autocast():
            logits = self._model.get_output_embeddings()(states).float()
        return self._after_head(logits, self._config)

    def weights_changed(self) -> None:
        """Drops the copies of weights that were made for the micro-batches of one step."""
        if self._fused:
            self._fused.weights_changed()

    def _autocast(self) -> torch.autocast:
        is_mixed = self._dtype != torch.float32
        return torch.autocast(self._device.type, self._dtype if is_mixed else None, enabled=is_mixed)

    def _rope_would_differ(self, rows: Sequence[Sample]) -> bool:
        """LongRoPE takes its frequencies from the longest row of a call, which would change them for the short ones."""
        rope = getattr(self._config, "rope_parameters", None) or {}
        # Every rank of a sharded model must call its layers equally often.
        if rope.get("rope_type") != "longrope" or any(isinstance(part, FSDPModule) for part in self._model.modules()):
            return False
        return len({len(row.tokens) > rope["original_max_position_embeddings"] for row in rows}) > 1

    def _plain(self, rows: Sequence[Sample], **options: Any) -> tuple[Tensor, Any]:
        tokens, real, learned = np.zeros((3, len(rows), max(len(row.tokens) for row in rows)), np.int64)
        for index, row in enumerate(rows):
            length = len(row.tokens)
            tokens[index, :length], real[index, :length], learned[index, :length] = row.tokens, 1, row.loss_mask
        inputs = {"input_ids": to_device(tokens, self._device)}
        # transformers would wait for a GPU to look at the mask. Padding comes last, so a causal model needs none.
        if self._device.type == "cpu" or why_padding_matters(self._model.config):
            inputs["attention_mask"] = to_device(real, self._device)
        # Given no mask, it would wait to see whether the positions, which it made itself, are of packed rows.
        unpacked = patch("transformers.masking_utils.find_packed_sequence_indices", lambda *_: None, create=True)
        with self._autocast(), unpacked:
            output = self._model(**inputs, **options, use_cache=False)
        predicting = to_device(np.flatnonzero(learned) - 1, self._device)
        return output.logits.flatten(0, 1).index_select(0, predicting), output

    def _losses(self, states: Tensor, rows: Sequence[Sample], summed: bool, temperature: float = 1) -> Tensor:
        targets = to_device(np.concatenate([row.tokens[row.loss_mask] for row in rows]), self._device)
        if self._fused and self._fused.has_loss(summed) and temperature == 1:
            return self._fused.loss(states, targets, summed)
        of_chunk = partial(self._chunk_losses, self, temperature)
        size = len(states) if self._is_plain else chunk_size(len(states), self._config.vocab_size, states.is_cuda)
        if size >= len(states):
            losses = of_chunk(states, targets)
        else:
            chunks = zip(states.split(size), targets.split(size), strict=True)
            losses = torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
        return losses.sum() if summed else losses


def _chunk_losses(forward: Forward, temperature: float, states: Tensor, targets: Tensor) -> Tensor:
    logits = forward.logits(states)
    return functional.cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")
