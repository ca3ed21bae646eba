"""Running a model one block at a time, to see what each of its matrices is multiplied with."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outlast.exports.tensors import Source
from outlast.models.configs import BAD_VALUES, load_config
from outlast.models.hardware import Device
from outlast.models.parts import expert_weights
from outlast.models.placement import blocks_of
from outlast.models.slices import replace_weights
from outlast.models.starting import empty_model

# What a block may return after its hidden states.
_ENDINGS = (None, (), (None,))

Rows = list[list[int]]
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Inputs:
    """The rows themselves while they are smaller than their moments, as most experts' are."""

    def __init__(self) -> None:
        self._rows, self._count, self._sum = list[Tensor](), 0, torch.zeros(())

    def add(self, inputs: Tensor) -> None:
        self._rows.append(rows := inputs.flatten(0, -2).float().clone())
        self._count += len(rows)
        if self._count >= rows.shape[1]:
            self._sum, self._rows, self._count = self._total(), [], 0

    def moments(self) -> Tensor | None:
        total = self._total()
        return total / total.diag().mean() if total.isfinite().all() and total.any() else None

    def _total(self) -> Tensor:
        rows = torch.cat(self._rows) if self._rows else None
        return self._sum if rows is None else (rows.T @ rows).add_(self._sum)


class _Watcher(TorchFunctionMode):
    """Sees each product with a block's weights, in whatever kind of layer."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        matrices = {name: weight if weight.ndim == 3 else weight[None] for name, weight in weights.items()}
        self._names = {it.data_ptr(): (name, n) for name, stack in matrices.items() for n, it in enumerate(stack)}
        self.inputs: dict[tuple[str, int], Inputs] = {}
        self._last: tuple[Any, Any] = None, None

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in (nn.functional.linear, torch.bmm) and len(arguments) > 1:
            pairs = zip(*arguments[:2], strict=True) if function is torch.bmm else [arguments[:2]]
            for given, weight in pairs if arguments[1].data_ptr() in self._names else ():
                key = self._names[weight.data_ptr()]
                if given is self._last[0]:  # queries, keys and values
                    self.inputs[key] = self._last[1]
                else:
                    self.inputs.setdefault(key, Inputs()).add(given)
                    self._last = given, self.inputs[key]
        return function(*arguments, **options or {})


class _Entered(Exception):
    """The last block has been called."""


class Blocks:
    """The unquantized model, with the weights of only the part that is running."""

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

    def _called(self, rows: Rows, paths: list[str], ending: tuple[None, ...] | None) -> bool:
        self._states, self._calls = [], {path: [] for path in paths}

        def stand_in(path: str) -> Callable[..., Any]:
            def forward(*arguments: Any, **options: Any) -> Any:
                states = arguments[0] if arguments else options.pop("hidden_states")
                if path == paths[0]:
                    self._states.append(states)
                if states is not self._states[-1]:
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
    def run(self, path: str) -> dict[tuple[str, int], Inputs]:
        block = self._model.get_submodule(path)
        self._load([f"{path}.{name}" for name in block.state_dict()])
        with _Watcher({name: it for name, it in block.named_parameters(path) if it.ndim in (2, 3)}) as watcher:
            for number, (arguments, options) in enumerate(self._calls.pop(path)):
                output = block(self._states[number], *arguments, **options)
                self._states[number] = output if isinstance(output, Tensor) else output[0]
        self._drop(block)
        return watcher.inputs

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
