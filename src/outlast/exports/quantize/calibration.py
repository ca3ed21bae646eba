"""Rounding weights to 4 bits for some rows: which rows, and what each matrix is rounded towards."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from outlast.data.training_data import load_data, load_examples
from outlast.devices.hardware import Device
from outlast.errors import InputError
from outlast.exports.quantize.blocks import Blocks, Inputs, Key, Rows
from outlast.exports.quantize.schemes import QuantizedTensor, QuantScheme, require_finite, rounded, rounded_off_its_grid
from outlast.exports.tensors import Source
from outlast.inference.generation import context_limit
from outlast.job.settings.evals import Export
from outlast.storage.cache import digest

ROWS_FILE = "calibration.json"
"""Beside a Trainer's model, some of its rows as tokens."""
PLAIN = "to the nearest level, with no calibration"
_TOKENS_PER_WIDTH, _MOST_ROWS, _LONGEST_ROW = 32, 1024, 2048
_DAMPING, _SHARE_UNDONE = 0.01, 0.5


def sample(count: int, example: Callable[[int], Iterable[Any]], config: Any) -> Rows:
    """Always the same rows of `count` examples, with tokens in proportion to the model's width."""
    rows, left = Rows(), _TOKENS_PER_WIDTH * getattr(config.get_text_config(), "hidden_size", 1024)
    for index in random.Random(0).sample(range(count), min(count, _MOST_ROWS)):
        for tokens in example(index) if left > 0 else ():
            rows.append(list(map(int, tokens[: min(_LONGEST_ROW, context_limit(config))])))
            left -= len(rows[-1])
    return [row for row in rows if row]


def rows_of(source: Source, export: Export, name: str) -> Rows:
    """None for plain rounding."""
    data, key = source.data, f"exports.{name}.calibration"
    if not export.has_4_bits or export.calibration == "none" or not data:
        return []
    if not export.calibration and not data.train:
        kept = source.origin and source.origin.holding(ROWS_FILE) / ROWS_FILE
        return list(json.loads(kept.read_bytes())) if kept and kept.exists() else []
    if not export.calibration:
        try:
            examples = load_data(data, source.tokenizer).train
        except InputError as error:
            raise InputError(f"{error} For this export, calibration may also name a file, or none.", key) from None
        return sample(len(examples), lambda index: (row.tokens for row in examples[index]), source.config)
    examples, held = load_examples([export.calibration], data, source.tokenizer, key), _held_out(source)

    def unless_held_out(index: int) -> Iterator[Any]:
        return (row.tokens for row in examples[index] if hash(tuple(row.tokens.tolist())) not in held)

    if not (rows := sample(len(examples), unless_held_out, source.config)):
        raise InputError(f"{key}: {export.calibration} has only validation rows. Name other rows.", key)
    return rows


def _held_out(source: Source) -> set[int]:
    data, examples = source.data, None
    assert data
    with suppress(InputError):  # this machine may have the calibration's file alone
        if isinstance(data.validation, list):
            examples = load_examples(data.validation, data, source.tokenizer, "data.validation")
        elif data.train:
            examples = load_data(data, source.tokenizer).validation
    return {hash(tuple(row.tokens.tolist())) for example in examples or () for row in example}


def content_of(source: Source, export: Export, name: str) -> str | None:
    """A hash of the rows of a file of its own. The training rows are part of the run."""
    return digest(rows_of(source, export, name)) if export.calibration not in (None, "none") else None


def check_calibration(source: Source, export: Export, name: str) -> list[str]:
    if not (rows := rows_of(source, export, name)) or Blocks(source, "cpu", is_blank=True).enter([rows[0][:8]]):
        return []
    return [f"Export {name} is not calibrated: this {source.config.model_type} model's blocks cannot run one by one."]


class Calibration:
    """Ask for the weights in the order of their blocks: it holds one block, and every row's input to the next."""

    def __init__(self, source: Source, export: Export, name: str, device: Device) -> None:
        self._rows, self._inputs = rows_of(source, export, name), dict[Key, Inputs]()
        self._source = source
        self._blocks = Blocks(source, device) if self._rows else None
        self._waiting = self._blocks.enter(self._rows) if self._blocks else []
        rows = "the calibration file" if export.calibration else "the training rows"
        self.method = f"GPTQ, on {sum(map(len, self._rows)):,} tokens of {rows}" if self._waiting else PLAIN

    def round(
        self, name: str, expert: int | None, matrix: Tensor, grid: QuantScheme, dtype: torch.dtype
    ) -> QuantizedTensor:
        """The model's weight `name`, or some rows of one of its experts. One that no row reaches is rounded plainly."""
        require_finite(name, matrix)
        while self._blocks and any(name.startswith(f"{path}.") for path in self._waiting):
            self._inputs.clear()
            self._inputs = self._blocks.run(self._waiting.pop(0))
        found = None
        if self._source.is_trained(name):
            found = rounded_off_its_grid(name if expert is None else f"{name}.{expert}", matrix, grid, dtype)
        found = found or self._for_its_inputs(name, self._inputs.get((name, expert)), matrix, grid, dtype)
        if self._blocks and expert is None and (name, None) in self._inputs:
            self._blocks.replace(name, found.values)
        return found

    def _for_its_inputs(
        self, name: str, inputs: Inputs | None, matrix: Tensor, grid: QuantScheme, dtype: torch.dtype
    ) -> QuantizedTensor:
        moments, errors = inputs.sums() if inputs else (torch.zeros(()),) * 2
        if not (inputs and moments.isfinite().all() and moments.any()):
            return rounded(name, matrix, grid, dtype)
        # The fewer the tokens, the less they are trusted.
        size, damping = moments.diag().mean(), min(1, max(_DAMPING, 0.1 * len(moments) / inputs.count))
        moments = moments / size + damping * torch.eye(len(moments), device=moments.device)
        target = matrix.to(moments.device, torch.float32)
        if errors.numel():  # the weights that best undo what rounding the earlier blocks did to their inputs
            target = (
                target
                + _SHARE_UNDONE * torch.cholesky_solve(errors @ target.T / size, torch.linalg.cholesky(moments)).T
            )
        return rounded(name, target, grid, dtype, moments)
