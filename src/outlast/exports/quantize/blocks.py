"""Running a model one block at a time, to see what each of its matrices is multiplied with."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outlast.devices.hardware import Device
from outlast.exports.tensors import Source
from outlast.models.configs import BAD_VALUES, load_config
from outlast.models.loading.placement import blocks_of
from outlast.models.loading.slices import replace_weights
from outlast.models.loading.starting_model import empty_model
from outlast.models.parts import expert_weights

# What a block may return after its hidden states.
_MORE = torch.zeros(1)
_ENDINGS = (None, (), (_MORE,))

Rows = list[list[int]]
Key = tuple[str, int | None]
"""A weight's name, and in a stack of experts the number of one."""
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Inputs:
    """What a matrix is multiplied with once the blocks before it are rounded, and how far that is from the exact."""

    def __init__(self) -> None:
        self._rows, self._sum, self._width = list[Tensor](), torch.zeros(()), 0
        self.count = self._summed = 0

    def add(self, inputs: Tensor, exact: Tensor | None) -> None:
        rows = inputs.flatten(0, -2).float()
        self._rows.append(torch.cat([rows] if exact is None else [rows, exact.flatten(0, -2) - rows], 1))
        self.count, self._width = self.count + len(rows), rows.shape[1]
        # Until then the rows are smaller than their sums, as most experts' stay.
        if self.count - self._summed >= self._width:
            self._sum, self._rows, self._summed = self._total(), [], self.count

    def sums(self) -> tuple[Tensor, Tensor]:
        """Of the inputs' outer products with themselves, and with their errors. An expert's errors have no columns."""
        total = self._total()
        return total[:, : self._width], total[:, self._width :]

    def _total(self) -> Tensor:
        rows = torch.cat(self._rows) if self._rows else None
        return self._sum if rows is None else (rows[:, : self._width].T @ rows).add_(self._sum)


class _Watcher(TorchFunctionMode):
    """Sees each product with a block's weights, in whatever kind of layer."""

    def __init__(self, names: dict[int, Key]) -> None:
        super().__init__()
        self._names, self.seen = names, dict[Key, Tensor]()

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in (nn.functional.linear, torch.bmm) and arguments[1:] and arguments[1].data_ptr() in self._names:
            pairs = zip(*arguments[:2], strict=True) if function is torch.bmm else [arguments[:2]]
            self.seen |= {
                self._names[weight.data_ptr()]: given for given, weight in pairs if weight.data_ptr() in self._names
            }
        return function(*arguments, **options or {})


class _Entered(Exception):
    """The last block has been called."""


class Blocks:
    """A model with the weights of only the part that is running. Each row goes through it exact, and rounded."""

    def __init__(self, source: Source, device: Device, is_blank: bool = False) -> None:
        self._source, self._device, self._is_blank = source, device, is_blank
        with torch.random.fork_rng(devices=[]):
            self._model: Any = empty_model(
                source.spec, load_config(source.spec, source.tokenizer), torch.float32
            ).eval()
        if expert_weights(self._model):
            self._model.set_experts_implementation("eager")
        for buffer in self._model.buffers():
            buffer.data = buffer.data.to(device)
        self._states, self._calls = list[Tensor](), dict[str, list[Call]]()
        self._rounded_states, self._running = list[Tensor](), ""

    @torch.no_grad()
    def enter(self, rows: Rows) -> list[str]:
        """Finds what the model gives each block for each row. Returns the blocks, or none if they are no chain."""
        blocks, model, tower = set(blocks_of(self._model)), self._model, self._source.layout.tower
        paths = [path for path, it in model.named_modules() if it in blocks]
        paths = [it for it in paths if not any(name.startswith(f"{it}.") for name in tower)]
        inner = tuple(f"{path}." for path in paths)
        paths = [path for path in paths if not path.startswith(inner)]
        head = model.get_output_embeddings()
        outer = [name for name in model.state_dict() if not name.startswith(inner) and name not in tower]
        self._load([name for name in outer if model.get_submodule(name.rpartition(".")[0]) is not head])
        try:
            return paths if paths and any(self._called(rows, paths, ending) for ending in _ENDINGS) else []
        finally:
            self._drop(model)

    def _called(self, rows: Rows, paths: list[str], ending: tuple[Tensor, ...] | None) -> bool:
        self._states, self._calls = [], {path: [] for path in paths}

        def stand_in(path: str) -> Callable[..., Any]:
            def forward(*arguments: Any, **options: Any) -> Any:
                states = arguments[0] if arguments else options.pop("hidden_states")
                if path == paths[0]:
                    self._states.append(states)
                if states is not self._states[-1] or any(it is _MORE for it in (*arguments, *options.values())):
                    raise ValueError("something happens between blocks")
                self._calls[path].append((arguments[1:], options))
                if path == paths[-1]:
                    raise _Entered
                return states if ending is None else (states, *ending)

            return forward

        for path in paths:
            self._model.get_submodule(path).forward = stand_in(path)
        try:
            for row in rows:
                with suppress(_Entered):
                    self._model(input_ids=torch.tensor([row], device=self._device), use_cache=False)
        except (*BAD_VALUES, IndexError, AttributeError):
            return False
        finally:
            for path in paths:
                del self._model.get_submodule(path).forward
        return all(len(calls) == len(rows) for calls in self._calls.values())

    @torch.no_grad()
    def run(self, path: str) -> dict[Key, Inputs]:
        """The next block. The one before it has had its weights rounded."""
        if self._running:
            for number, states in enumerate(self._rounded_states):
                self._rounded_states[number] = self._forward(number, states)
            self._drop(self._model.get_submodule(self._running))
            del self._calls[self._running]
        block, self._running, inputs = self._model.get_submodule(path), path, dict[Key, Inputs]()
        self._rounded_states = self._rounded_states or list(self._states)
        self._load([f"{path}.{name}" for name in block.state_dict()])
        names: dict[int, Key] = {}
        for name, weight in block.named_parameters(path):
            names |= {it.data_ptr(): (name, n) for n, it in enumerate(weight)} if weight.ndim == 3 else {}
            names |= {weight.data_ptr(): (name, None)} if weight.ndim == 2 else {}
        for number, states in enumerate(self._rounded_states):
            with _Watcher(names) as exact:
                self._states[number] = self._forward(number, self._states[number])
            with _Watcher(names) as rounded:
                self._forward(number, states)
            sharers: dict[int, Inputs] = {}  # such as queries, keys and values
            for key, given in rounded.seen.items():
                if id(given) not in sharers:
                    # An expert may get other tokens in each.
                    sharers[id(given)] = inputs.setdefault(key, Inputs())
                    inputs[key].add(
                        given, exact.seen.get(key) if key[1] is None and ".experts." not in key[0] else None
                    )
                inputs[key] = sharers[id(given)]
        return inputs

    def replace(self, name: str, values: Tensor) -> None:
        self._model.get_parameter(name).data = values.to(self._device)

    def _forward(self, number: int, states: Tensor) -> Tensor:
        arguments, options = self._calls[self._running][number]
        output = self._model.get_submodule(self._running)(states.clone(), *arguments, **options)
        return output if isinstance(output, Tensor) else output[0]

    def _load(self, names: list[str]) -> None:
        own, tensors = self._model.state_dict(), {}
        for name in names:
            if self._is_blank or not self._source.has(name):
                tensors[name] = torch.zeros((), dtype=own[name].dtype, device=self._device).expand(own[name].shape)
            else:
                tensors[name] = self._source.tensor(name).to(self._device, own[name].dtype)
        self._model.load_state_dict(tensors, strict=False, assign=True)

    def _drop(self, part: nn.Module) -> None:
        replace_weights(part, lambda _, weight: nn.Parameter(weight.to("meta"), requires_grad=False))
