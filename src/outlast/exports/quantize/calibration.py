"""Calibrated quantization to 4 bits: choosing the rows, and quantizing each matrix for the inputs that they give it."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig

from outlast.data.sampling.training_data import load_data, load_examples, load_held_out
from outlast.data.tokenize.examples import Example
from outlast.devices.base import Device
from outlast.errors import InputError
from outlast.exports.quantize.blocks import BlockRunner, InputStatistics, MatrixKey, TokenRows
from outlast.exports.quantize.schemes import (
    QuantizedTensor,
    QuantScheme,
    quantize,
    quantize_stochastically_if_on_grid,
    require_finite,
)
from outlast.exports.source import ExportSource
from outlast.inference.sampler import context_limit
from outlast.job.resolved import DataSpec
from outlast.job.settings.evals import Export
from outlast.job.settings.training import SplitName
from outlast.storage.cache import hash_values

ROWS_FILE = "calibration.json"
"""The file beside a `Trainer`'s model that holds some of its training rows as tokens."""
_TOKENS_PER_HIDDEN_UNIT = 32
_MAX_EXAMPLES = 1024
_MAX_ROW_TOKENS = 2048
_MIN_DAMPING = 0.01
_CORRECTED_SHARE = 0.5
"""How much of the error that earlier blocks' rounding puts into a layer's inputs the layer's weights make up for."""


def draw_calibration_rows(
    example_count: int, sequences_of: Callable[[int], Iterable[Any]], config: PretrainedConfig
) -> TokenRows:
    """Draw calibration rows from a dataset, always the same ones, with more tokens in all for a wider model.

    `sequences_of(index)` gives the token sequences of one example. Long sequences are cut.
    """
    rows: TokenRows = []
    tokens_wanted = _TOKENS_PER_HIDDEN_UNIT * getattr(config.get_text_config(), "hidden_size", 1024)
    max_length = min(_MAX_ROW_TOKENS, context_limit(config))
    for index in random.Random(0).sample(range(example_count), min(example_count, _MAX_EXAMPLES)):
        if tokens_wanted <= 0:
            break
        for tokens in sequences_of(index):
            rows.append(list(map(int, tokens[:max_length])))
            tokens_wanted -= len(rows[-1])
    return [row for row in rows if row]


def calibration_rows(source: ExportSource, export: Export, name: str) -> TokenRows:
    """Return the rows that an export is calibrated on, or an empty list if it is not calibrated.

    They come from the export's `calibration` file, or else the job's training rows, or else those that a `Trainer` left
    beside its model. Validation and test rows are never used.
    """
    data = source.data
    key = f"exports.{name}.calibration"
    if not export.has_4_bits or export.calibration == "none" or not data:
        return []
    if export.calibration:
        return _rows_from_file(export.calibration, source, data, key)
    if data.train:
        try:
            examples = load_data(data, source.tokenizer).train
        except InputError as error:
            raise InputError(f"{error} For this export, calibration may also name a file, or none.", key) from None
        return draw_calibration_rows(
            len(examples), lambda index: (row.tokens for row in examples[index]), source.config
        )
    if source.origin:
        trainer_rows = source.origin.folder_with(ROWS_FILE) / ROWS_FILE
        if trainer_rows.exists():
            return list(json.loads(trainer_rows.read_bytes()))
    return []


def _rows_from_file(path: str, source: ExportSource, data: DataSpec, key: str) -> TokenRows:
    """Draw calibration rows from a file, leaving out any that are also validation or test rows of the job."""
    examples = load_examples([path], data, source.tokenizer, key)
    held_out_hashes = _held_out_row_hashes(source, data)

    def sequences_of(index: int) -> Iterator[np.ndarray]:
        return (row.tokens for row in examples[index] if _hash_tokens(row.tokens) not in held_out_hashes)

    rows = draw_calibration_rows(len(examples), sequences_of, source.config)
    if not rows:
        raise InputError(f"{key}: {path} has only validation or test rows. Name other rows.", key)
    return rows


def _held_out_row_hashes(source: ExportSource, data: DataSpec) -> set[int]:
    """Return a hash of each validation and test row's tokens, except of rows whose files this machine lacks."""
    hashes: set[int] = set()
    for split in get_args(SplitName):
        with suppress(InputError):
            if paths := data.files_of(split):
                examples: Iterable[Example] = load_examples(paths, data, source.tokenizer, f"data.{split}")
            else:
                examples = load_held_out(data, source.tokenizer, split) or []
            hashes |= {_hash_tokens(row.tokens) for example in examples for row in example}
    return hashes


def _hash_tokens(tokens: np.ndarray) -> int:
    return hash(tuple(tokens.tolist()))


def calibration_file_digest(source: ExportSource, export: Export, name: str) -> str | None:
    """Return a hash of the rows drawn from an export's own calibration file, or None if it names no file.

    Training rows need no hash here, since they are part of the run's identity already.
    """
    if export.calibration in (None, "none"):
        return None
    return hash_values(calibration_rows(source, export, name))


def calibration_warnings(source: ExportSource, export: Export, name: str) -> list[str]:
    """Return a warning if the export should be calibrated but the model's blocks cannot be run one at a time."""
    rows = calibration_rows(source, export, name)
    if not rows:
        return []
    trial_row = rows[0][:8]
    if BlockRunner(source, "cpu", with_zero_weights=True).start([trial_row]):
        return []
    return [f"Export {name} is not calibrated: this {source.config.model_type} model's blocks cannot run one by one."]


class Calibration:
    """Quantizes an export's matrices, by GPTQ if the export is calibrated and otherwise to the nearest levels.

    Matrices must be asked for in the order of their blocks, because only one block is in memory at a time.
    """

    def __init__(self, source: ExportSource, export: Export, name: str, device: Device) -> None:
        self._source = source
        self._statistics: dict[MatrixKey, InputStatistics] = {}
        """The inputs of each matrix of the current block."""
        rows = calibration_rows(source, export, name)
        self._runner = BlockRunner(source, device) if rows else None
        self._blocks_to_run = self._runner.start(rows) if self._runner else []
        self.method = "to the nearest level, with no calibration"
        """How the weights are rounded, in words for the card."""
        if self._blocks_to_run:
            origin = "the calibration file" if export.calibration else "the training rows"
            self.method = f"GPTQ, on {sum(map(len, rows)):,} tokens of {origin}"

    def quantize(
        self, name: str, expert: int | None, matrix: Tensor, scheme: QuantScheme, scale_dtype: torch.dtype
    ) -> QuantizedTensor:
        """Quantize the model's weight `name`. If that is a stack of experts, `matrix` holds rows of number `expert`."""
        require_finite(name, matrix)
        self._advance_to_block_of(name)
        quantized = None
        if self._source.is_trained(name):
            seed_name = name if expert is None else f"{name}.{expert}"
            quantized = quantize_stochastically_if_on_grid(seed_name, matrix, scheme, scale_dtype)
        if quantized is None:
            quantized = _quantize_for_inputs(name, matrix, self._statistics.get((name, expert)), scheme, scale_dtype)
        if self._runner and expert is None and (name, None) in self._statistics:
            # Later blocks are calibrated on what this block computes once it is quantized.
            self._runner.replace_weight(name, quantized.dequantize())
        return quantized

    def _advance_to_block_of(self, name: str) -> None:
        """Run the calibration rows through the blocks up to the block that holds this weight, if not yet done."""
        while self._runner and any(name.startswith(f"{path}.") for path in self._blocks_to_run):
            self._statistics.clear()  # so that two blocks' statistics are never in memory together
            self._statistics = self._runner.run_block(self._blocks_to_run.pop(0))


def _quantize_for_inputs(
    name: str, matrix: Tensor, inputs: InputStatistics | None, scheme: QuantScheme, scale_dtype: torch.dtype
) -> QuantizedTensor:
    """Quantize a matrix by GPTQ for its inputs, or to the nearest levels if no usable input has reached it."""
    if inputs is None:
        return quantize(name, matrix, scheme, scale_dtype)
    hessian, input_error_products = inputs.outer_product_sums()
    if not (hessian.isfinite().all() and hessian.any()):
        return quantize(name, matrix, scheme, scale_dtype)
    mean_diagonal = hessian.diag().mean()
    # The fewer the tokens for the matrix's width, the less their statistics are trusted.
    damping = min(1, max(_MIN_DAMPING, 0.1 * len(hessian) / inputs.token_count))
    hessian = hessian / mean_diagonal + damping * torch.eye(len(hessian), device=hessian.device)
    target = matrix.to(hessian.device, torch.float32)
    if input_error_products.numel():
        # Least squares gives the change of weights that best undoes the errors of earlier blocks in these inputs.
        right_side = input_error_products @ target.T / mean_diagonal
        correction = torch.cholesky_solve(right_side, torch.linalg.cholesky(hessian)).T
        target = target + _CORRECTED_SHARE * correction
    return quantize(name, target, scheme, scale_dtype, hessian)
