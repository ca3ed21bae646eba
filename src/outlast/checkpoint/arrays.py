"""torch, NumPy and JAX arrays, whole or sharded, as pieces with offsets."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from outlast.checkpoint.tensor_files import SAFETENSORS_DTYPES
from outlast.storage.hashed_files import digest
from outlast.storage.records import Json

Fill = Callable[[Sequence[int], torch.Tensor], None]
"""Fills a tensor with the part of a saved array that begins at the given offsets."""

_COMPARED_VALUES = 2**14


@dataclass
class Array:
    about: Json
    """Its library, dtype and whole shape."""
    pieces: list[tuple[list[int], Any]]
    """Offsets and data of what this rank can write."""
    replicated: bool
    """Whether every rank holds all of it, so that any one may write it."""
    is_buffer: bool = False


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.generic) or _is_jax(value)


def split(value: Any) -> Array:
    """Raises TypeError for an array that cannot be saved."""
    library, replicated, extra = "torch", True, Json()
    if _is_dtensor(value):
        pieces, replicated = _dtensor_pieces(value), False
    elif isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_meta or value.is_quantized:
            raise TypeError("a sparse, quantized or meta tensor")
        pieces = [([0] * value.ndim, value.detach())]
    elif _is_jax(value):
        jax, library = sys.modules["jax"], "jax"
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value, extra = jax.random.key_data(value), {"key": str(jax.random.key_impl(value))}
        shards = [shard for shard in value.addressable_shards if shard.replica_id == 0]
        pieces = [([part.start or 0 for part in shard.index], np.asarray(shard.data)) for shard in shards]
        replicated = value.is_fully_addressable
    else:
        library, extra = "numpy", {"scalar": True} if isinstance(value, np.generic) else {}
        pieces = [([0] * value.ndim, np.asarray(value))]
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in SAFETENSORS_DTYPES:
        raise TypeError(f"an array of {dtype}")
    return Array({"library": library, "dtype": dtype, "shape": list(value.shape), **extra}, pieces, replicated)


def fingerprint(array: Array) -> int:
    """For ranks to compare what all hold: a hash of a buffer or a small array, and of an even sample of another."""
    hashes = []
    for _, data in array.pieces:
        if not array.is_buffer and math.prod(data.shape) > _COMPARED_VALUES:
            along = int(_COMPARED_VALUES ** (1 / data.ndim))
            data = data[tuple(slice(None, None, -(-size // along)) for size in data.shape)]
        raw = torch.empty(data.nbytes, dtype=torch.uint8, device="cpu")
        if data.nbytes:
            copy_bytes(data, raw)
        hashes.append(digest(raw.numpy().data))
    return int(digest("".join(hashes).encode())[:15], 16)


def traits(value: Any) -> Json:
    """What a tensor has besides its values."""
    if not isinstance(value, torch.Tensor):
        return {}
    is_parameter, is_trained = isinstance(value, torch.nn.Parameter), value.requires_grad and value.is_leaf
    found = {"cuda": value.is_cuda, "parameter": is_parameter, "requires_grad": is_trained}
    return {name: True for name, has in found.items() if has}


def with_traits(array: Any, saved: Json) -> Any:
    if "cuda" in saved and torch.cuda.is_available():
        array = array.cuda()
    if "parameter" in saved:
        array = torch.nn.Parameter(array, requires_grad=False)
    return array.requires_grad_() if "requires_grad" in saved else array


def blank(like: Any) -> Any:
    return torch.empty_like(like) if isinstance(like, torch.Tensor) else np.empty_like(like)


def loses_values(about: Json, like: Any) -> bool:
    """Whether `like` is of another type than was saved, and not just a model's weights at another precision."""
    types = {about["dtype"], str(like.dtype).removeprefix("torch.")}
    return len(types) > 1 and (about["dtype"] == "float64" or not all("float" in name for name in types))


def copy_bytes(data: Any, target: torch.Tensor, wait: bool = True) -> None:
    if isinstance(data, torch.Tensor):
        target.view(data.dtype).view(data.shape).copy_(data, non_blocking=not wait)
    else:
        np.copyto(target.numpy().view(data.dtype).reshape(data.shape), data)


def rebuild(about: Json, fill: Fill, like: Any) -> Any:
    """A torch tensor `like` is filled in place; a JAX one gives its sharding to a new array."""
    if isinstance(like, torch.Tensor):
        offsets, local = _dtensor_part(like) if _is_dtensor(like) else ([0] * like.ndim, like.detach())
        fill(offsets, local)
        return like

    def part(index: Sequence[slice]) -> torch.Tensor:
        bounds = [span.indices(size)[:2] for span, size in zip(index, about["shape"], strict=True)]
        tensor = torch.empty([stop - start for start, stop in bounds], dtype=getattr(torch, about["dtype"]))
        fill([start for start, _ in bounds], tensor)
        return tensor

    whole = [slice(None)] * len(about["shape"])
    if about["library"] == "torch":
        return part(whole)
    if about["library"] == "numpy":
        array = _as_numpy(part(whole), about["dtype"])
        if isinstance(like, np.ndarray) and like.flags.writeable:
            like[...] = array
            return like
        return array[()] if about.get("scalar") else array
    import jax

    if _is_jax(like) and like.committed and "key" not in about:
        return jax.make_array_from_callback(like.shape, like.sharding, lambda i: _as_numpy(part(i), about["dtype"]))
    array = jax.numpy.asarray(_as_numpy(part(whole), about["dtype"]))
    array = jax.random.wrap_key_data(array, impl=about["key"]) if "key" in about else array
    return jax.device_put(array, like.sharding) if _is_jax(like) and like.committed else array


def _as_numpy(tensor: torch.Tensor, dtype: str) -> np.ndarray:
    # Through bytes, since torch will not hand NumPy a bfloat16.
    return tensor.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def _is_jax(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def _is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _dtensor_part(value: Any) -> tuple[list[int], torch.Tensor]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offsets = compute_local_shape_and_global_offset(value.shape, value.device_mesh, value.placements)
    return list(offsets), value.detach().to_local()


def _dtensor_pieces(value: Any) -> list[tuple[list[int], Any]]:
    if any(placement.is_partial() for placement in value.placements):
        raise TypeError("a DTensor that has not been reduced")
    places = zip(value.placements, value.device_mesh.get_coordinate(), strict=True)
    is_first_copy = all(index == 0 for placement, index in places if placement.is_replicate())
    return [_dtensor_part(value)] if is_first_copy else []
