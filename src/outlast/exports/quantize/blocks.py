"""Running a model one transformer block at a time, to collect the inputs of each of its matrices for GPTQ."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from outlast.devices.base import Device
from outlast.exports.source import ExportSource
from outlast.models.configs import BAD_CONFIG_ERRORS, load_config
from outlast.models.loading.slices import replace_weights
from outlast.models.loading.starting_model import empty_model
from outlast.models.parts import blocks_of, expert_weights

_DUMMY_OUTPUT = torch.zeros(1)
# A model expects a block to return its hidden states bare (None here), or in a tuple with or without a further value.
_EXTRA_OUTPUT_FORMS = (None, (), (_DUMMY_OUTPUT,))

TokenRows = list[list[int]]
MatrixKey = tuple[str, int | None]
"""The name of a weight, and the index of an expert if that weight is a stack of experts."""


class _BlockArguments(NamedTuple):
    """What the model passes to a block for one row, apart from the hidden states: masks, positions and the like."""

    positional: tuple[Any, ...]
    keywords: dict[str, Any]


class InputStatistics:
    """Accumulates what GPTQ needs to know about the inputs of one matrix.

    The inputs are those that the matrix gets once the earlier blocks are quantized. An input's error is its difference
    from the input that the unquantized model gives.
    """

    def __init__(self) -> None:
        self.token_count = 0
        self._width = 0
        self._pending_rows: list[Tensor] = []
        """Inputs that are not yet in `_sum`. Each row is an input, followed by its error if that is known."""
        self._sum = torch.zeros(())
        self._summed_count = 0

    def add(self, inputs: Tensor, exact_inputs: Tensor | None) -> None:
        """Record the inputs for some tokens, and the unquantized model's inputs for the same tokens if known."""
        rows = inputs.flatten(0, -2).float()
        columns = [rows] if exact_inputs is None else [rows, exact_inputs.flatten(0, -2) - rows]
        self._pending_rows.append(torch.cat(columns, 1))
        self.token_count += len(rows)
        self._width = rows.shape[1]
        # Fewer rows than the width take less memory than their sum would. Most experts never get more.
        if self.token_count - self._summed_count >= self._width:
            self._sum = self._total()
            self._pending_rows = []
            self._summed_count = self.token_count

    def outer_product_sums(self) -> tuple[Tensor, Tensor]:
        """Return the summed outer products of the inputs with themselves (the Hessian), and with their errors.

        The second matrix has no columns if the errors are unknown, as they are for an expert.
        """
        total = self._total()
        return total[:, : self._width], total[:, self._width :]

    def _total(self) -> Tensor:
        """Return both sums of outer products side by side, with the pending rows included."""
        if not self._pending_rows:
            return self._sum
        rows = torch.cat(self._pending_rows)
        return (rows[:, : self._width].T @ rows).add_(self._sum)


class _InputRecorder(TorchFunctionMode):
    """While active, records the input of each matmul with one of the given weights, in whatever kind of layer."""

    def __init__(self, keys_by_address: dict[int, MatrixKey]) -> None:
        super().__init__()
        self._keys_by_address = keys_by_address
        self.inputs: dict[MatrixKey, Tensor] = {}

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        is_matmul = function in (nn.functional.linear, torch.bmm) and len(arguments) > 1
        if is_matmul and arguments[1].data_ptr() in self._keys_by_address:
            inputs, weight = arguments[:2]
            if function is torch.bmm:  # a whole stack of experts at once
                for expert_inputs, expert_weight in zip(inputs, weight, strict=True):
                    self._record(expert_inputs, expert_weight)
            else:
                self._record(inputs, weight)
        return function(*arguments, **keywords or {})

    def _record(self, inputs: Tensor, weight: Tensor) -> None:
        key = self._keys_by_address.get(weight.data_ptr())
        if key:
            self.inputs[key] = inputs


class _ReachedLastBlock(Exception):
    """Ends a forward pass early, once the arguments of every block have been captured."""


class BlockRunner:
    """Runs rows through a model block by block, with only the running block's weights in memory.

    Each row has two sets of hidden states: those of the exact model, and those of the model as quantized so far.
    """

    def __init__(self, source: ExportSource, device: Device, with_zero_weights: bool = False) -> None:
        """`with_zero_weights` reads no weights at all, for a cheap trial of whether the model can be run this way."""
        self._source = source
        self._device = device
        self._with_zero_weights = with_zero_weights
        with torch.random.fork_rng(devices=[]):
            config = load_config(source.spec, source.tokenizer)
            self._model: PreTrainedModel = empty_model(source.spec, config, torch.float32).eval()
        if expert_weights(self._model):
            self._model.set_experts_implementation("eager")
        for buffer in self._model.buffers():
            buffer.data = buffer.data.to(device)
        self._exact_states: list[Tensor] = []
        self._quantized_states: list[Tensor] = []
        self._arguments: dict[str, list[_BlockArguments]] = {}
        """For the path of each block that is still needed, its arguments for each row."""
        self._current_block = ""

    @torch.no_grad()
    def start(self, rows: TokenRows) -> list[str]:
        """Embed the rows, and capture what the model passes to each block. Returns the blocks' paths, in order.

        Returns an empty list if the model is not a plain chain in which each block's output is the next block's input.
        """
        paths = self._text_block_paths()
        self._load_weights(self._weights_outside(paths))
        try:
            if paths and any(self._capture_arguments(rows, paths, form) for form in _EXTRA_OUTPUT_FORMS):
                return paths
            return []
        finally:
            self._unload_weights(self._model)

    @torch.no_grad()
    def run_block(self, path: str) -> dict[MatrixKey, InputStatistics]:
        """Load the next block, run every row through it, and return the statistics of each matrix's inputs.

        By now the caller must have given the previous block its quantized weights, with `replace_weight`.
        """
        if self._current_block:
            self._finish_current_block()
        else:
            self._quantized_states = list(self._exact_states)
        self._current_block = path
        block = self._model.get_submodule(path)
        self._load_weights([f"{path}.{name}" for name in block.state_dict()])
        keys_by_address = _matrix_addresses(block, path)
        statistics: dict[MatrixKey, InputStatistics] = {}
        for row, quantized_states in enumerate(self._quantized_states):
            with _InputRecorder(keys_by_address) as exact:
                self._exact_states[row] = self._forward(row, self._exact_states[row])
            with _InputRecorder(keys_by_address) as quantized:
                self._forward(row, quantized_states)
            _accumulate(statistics, quantized.inputs, exact.inputs)
        return statistics

    def replace_weight(self, name: str, values: Tensor) -> None:
        self._model.get_parameter(name).data = values.to(self._device)

    def _finish_current_block(self) -> None:
        """Pass each row's quantized hidden states through the current block, now quantized, and free that block."""
        for row, states in enumerate(self._quantized_states):
            self._quantized_states[row] = self._forward(row, states)
        self._unload_weights(self._model.get_submodule(self._current_block))
        del self._arguments[self._current_block]

    def _text_block_paths(self) -> list[str]:
        """Return the paths of the model's blocks, leaving out those of a tower and those within another block."""
        blocks = set(blocks_of(self._model))
        tower = self._source.skeleton.tower
        paths = [path for path, module in self._model.named_modules() if module in blocks]
        paths = [path for path in paths if not any(name.startswith(f"{path}.") for name in tower)]
        prefixes = tuple(f"{path}." for path in paths)
        return [path for path in paths if not path.startswith(prefixes)]

    def _weights_outside(self, block_paths: list[str]) -> list[str]:
        """Return the names of the tensors that may be needed before the blocks: all but blocks, tower and head."""
        prefixes = tuple(f"{path}." for path in block_paths)
        tower = self._source.skeleton.tower
        head = self._model.get_output_embeddings()
        names = [name for name in self._model.state_dict() if not name.startswith(prefixes) and name not in tower]
        return [name for name in names if self._model.get_submodule(name.rpartition(".")[0]) is not head]

    def _capture_arguments(self, rows: TokenRows, paths: list[str], extra_outputs: tuple[Tensor, ...] | None) -> bool:
        """Run the model on each row with stubs in place of its blocks, which record their arguments.

        Returns whether every block was called once for each row, with the unchanged output of the block before it.
        """
        self._exact_states = []
        self._arguments = {path: [] for path in paths}
        for path in paths:
            self._model.get_submodule(path).forward = self._stub_for(path, paths, extra_outputs)
        try:
            for row in rows:
                with suppress(_ReachedLastBlock):
                    self._model(input_ids=torch.tensor([row], device=self._device), use_cache=False)
        except (*BAD_CONFIG_ERRORS, IndexError, AttributeError):
            return False
        finally:
            for path in paths:
                del self._model.get_submodule(path).forward
        return all(len(calls) == len(rows) for calls in self._arguments.values())

    def _stub_for(self, path: str, paths: list[str], extra_outputs: tuple[Tensor, ...] | None) -> Callable[..., Any]:
        """Return a stand-in for a block's `forward` that records its arguments and hands the hidden states on."""

        def forward(*positional: Any, **keywords: Any) -> Any:
            states = positional[0] if positional else keywords.pop("hidden_states")
            if path == paths[0]:
                self._exact_states.append(states)
            takes_extra_output = any(value is _DUMMY_OUTPUT for value in (*positional, *keywords.values()))
            if states is not self._exact_states[-1] or takes_extra_output:
                raise ValueError("something happens between blocks")
            self._arguments[path].append(_BlockArguments(positional[1:], keywords))
            if path == paths[-1]:
                raise _ReachedLastBlock
            return states if extra_outputs is None else (states, *extra_outputs)

        return forward

    def _forward(self, row: int, states: Tensor) -> Tensor:
        """Return the current block's output for one row's hidden states, which are left unchanged."""
        positional, keywords = self._arguments[self._current_block][row]
        output = self._model.get_submodule(self._current_block)(states.clone(), *positional, **keywords)
        return output if isinstance(output, Tensor) else output[0]

    def _load_weights(self, names: list[str]) -> None:
        """Give the named tensors their values. A tensor without values gets zeros that take no memory."""
        empty_tensors = self._model.state_dict()
        tensors = {}
        for name in names:
            empty = empty_tensors[name]
            if self._with_zero_weights or not self._source.has_values(name):
                tensors[name] = torch.zeros((), dtype=empty.dtype, device=self._device).expand(empty.shape)
            else:
                tensors[name] = self._source.tensor(name).to(self._device, empty.dtype)
        self._model.load_state_dict(tensors, strict=False, assign=True)

    def _unload_weights(self, module: nn.Module) -> None:
        replace_weights(module, lambda _, weight: nn.Parameter(weight.to("meta"), requires_grad=False))


def _matrix_addresses(block: nn.Module, path: str) -> dict[int, MatrixKey]:
    """Map the memory address of each matrix of a block, and of each expert in a stack, to its key."""
    keys: dict[int, MatrixKey] = {}
    for name, weight in block.named_parameters(path):
        if weight.ndim == 2:
            keys[weight.data_ptr()] = (name, None)
        elif weight.ndim == 3:
            keys |= {matrix.data_ptr(): (name, expert) for expert, matrix in enumerate(weight)}
    return keys


def _accumulate(
    statistics: dict[MatrixKey, InputStatistics],
    quantized_inputs: dict[MatrixKey, Tensor],
    exact_inputs: dict[MatrixKey, Tensor],
) -> None:
    """Add one row's inputs to each matrix's statistics. Matrices with one input, like q, k and v, share theirs."""
    statistics_by_input: dict[int, InputStatistics] = {}
    for key, inputs in quantized_inputs.items():
        if id(inputs) in statistics_by_input:
            statistics[key] = statistics_by_input[id(inputs)]
            continue
        name, expert = key
        # The two models may route different tokens to an expert, so its two inputs cannot be compared.
        is_expert = expert is not None or ".experts." in name
        statistics.setdefault(key, InputStatistics()).add(inputs, None if is_expert else exact_inputs.get(key))
        statistics_by_input[id(inputs)] = statistics[key]
