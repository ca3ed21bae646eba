"""Taking torch, NumPy and JAX arrays apart for saving, whole or sharded, and putting them together again.

A piece is a rectangular part of an array: its offsets in the whole array, and its data. JAX and DTensor are looked up
in `sys.modules`, because no value can be of their types unless the loop has imported them.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from outlast.checkpoint.tensor_files import SAFETENSORS_DTYPES
from outlast.devices.gpus import ANY_GPU, is_gpu_available
from outlast.storage.hashed_files import digest
from outlast.storage.records import Json

ArrayData = torch.Tensor | np.ndarray
Piece = tuple[list[int], ArrayData]
"""The offsets at which a part of an array begins, and that part's values."""
Fill = Callable[[Sequence[int], torch.Tensor], None]
"""Fills a tensor with the part of a saved array that begins at the given offsets."""

_FINGERPRINT_VALUES = 2**14
_ON_GPU = ANY_GPU.type
"""The key by which a saved tensor's node says that the tensor was on a GPU."""


@dataclass
class Array:
    """One array of a tree, as one rank holds it for saving."""

    description: Json
    """The array's `library`, `dtype` and whole `shape`, as they are stored in its node."""
    pieces: list[Piece]
    """The parts of the array that this rank can write."""
    replicated: bool
    """Whether every rank holds the whole array, so that any one of them may write it."""
    is_buffer: bool = False
    """Whether the array is a module's buffer, such as BatchNorm's running mean."""


def is_array(value: object) -> bool:
    """Return whether a value is a torch tensor, a NumPy array or scalar, or a JAX array."""
    return isinstance(value, torch.Tensor | np.ndarray | np.generic) or _is_jax(value)


def split(value: Any) -> Array:
    """Describe an array, and find the pieces of it that this rank holds. Raises TypeError if it cannot be saved."""
    if _is_dtensor(value):
        pieces = _dtensor_pieces(value)
        return Array(_describe("torch", value), pieces, replicated=False)
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_meta or value.is_quantized:
            raise TypeError("a sparse, quantized or meta tensor")
        return Array(_describe("torch", value), [([0] * value.ndim, value.detach())], replicated=True)
    if _is_jax(value):
        return _split_jax(value)
    description = _describe("numpy", value)
    if isinstance(value, np.generic):
        description["scalar"] = True
    return Array(description, [([0] * value.ndim, np.asarray(value))], replicated=True)


def _split_jax(value: Any) -> Array:
    """Return the shards of a JAX array that this process is to write. Of a shard's replicas, only the first is written.

    A random key is saved as its raw data and its algorithm's name.
    """
    jax = sys.modules["jax"]
    key_algorithm = {}
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        key_algorithm["key"] = str(jax.random.key_impl(value))
        value = jax.random.key_data(value)
    pieces: list[Piece] = []
    for shard in value.addressable_shards:
        if shard.replica_id == 0:
            offsets = [span.start or 0 for span in shard.index]
            pieces.append((offsets, np.asarray(shard.data)))
    # An array that lies wholly on this process's devices is not shared with other ranks: each has its own whole copy.
    is_whole_on_each_rank = value.is_fully_addressable
    return Array(_describe("jax", value) | key_algorithm, pieces, replicated=is_whole_on_each_rank)


def _describe(library: str, value: Any) -> Json:
    dtype = _dtype_name(value)
    if dtype not in SAFETENSORS_DTYPES:
        raise TypeError(f"an array of {dtype}")
    return {"library": library, "dtype": dtype, "shape": list(value.shape)}


def _dtype_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def fingerprint(array: Array) -> int:
    """Return a 60-bit hash by which ranks can tell whether their copies of an array are equal.

    A buffer or a small array is hashed whole. Of a larger array, an evenly spaced sample is hashed.
    """
    hashes = []
    for _, data in array.pieces:
        if not array.is_buffer and math.prod(data.shape) > _FINGERPRINT_VALUES:
            samples_per_axis = int(_FINGERPRINT_VALUES ** (1 / data.ndim))
            data = data[tuple(slice(None, None, math.ceil(size / samples_per_axis)) for size in data.shape)]
        raw = torch.empty(data.nbytes, dtype=torch.uint8, device="cpu")
        if data.nbytes:
            copy_bytes(data, raw)
        hashes.append(digest(raw.numpy().data))
    return int(digest("".join(hashes).encode())[:15], 16)


def tensor_flags(value: object) -> Json:
    """Return the flags to store for a torch tensor: that it is on a GPU, is a parameter, or requires a gradient."""
    if not isinstance(value, torch.Tensor):
        return {}
    flags = {
        _ON_GPU: value.device.type == ANY_GPU.type,
        "parameter": isinstance(value, torch.nn.Parameter),
        "requires_grad": value.requires_grad and value.is_leaf,
    }
    return {name: True for name, is_set in flags.items() if is_set}


def with_tensor_flags(array: Any, node: Json) -> Any:
    """Return a loaded array as its node's flags describe it: on a GPU if there is one, a parameter, or trainable."""
    if _ON_GPU in node and is_gpu_available():
        array = array.to(ANY_GPU)
    if "parameter" in node:
        array = torch.nn.Parameter(array, requires_grad=False)
    if "requires_grad" in node:
        array.requires_grad_()
    return array


def empty_like(array: ArrayData) -> ArrayData:
    """Return an uninitialized torch or NumPy array with the shape and dtype of `array`."""
    return torch.empty_like(array) if isinstance(array, torch.Tensor) else np.empty_like(array)


def would_lose_values(description: Json, like: Any) -> bool:
    """Return whether loading a saved array into `like` would lose information by changing its dtype.

    A change between floating-point dtypes does not count, unless float64 was saved: a model's weights may be loaded at
    another precision on purpose.
    """
    saved_dtype = description["dtype"]
    new_dtype = _dtype_name(like)
    if saved_dtype == new_dtype:
        return False
    return saved_dtype == "float64" or "float" not in saved_dtype or "float" not in new_dtype


def copy_bytes(data: ArrayData, target: torch.Tensor, wait: bool = True) -> None:
    """Copy an array's values, in row-major order, into `target`: a uint8 tensor in main memory of the same size."""
    if isinstance(data, torch.Tensor):
        target.view(data.dtype).view(data.shape).copy_(data, non_blocking=not wait)
    else:
        np.copyto(target.numpy().view(data.dtype).reshape(data.shape), data)


def rebuild(description: Json, fill: Fill, like: Any) -> Any:
    """Load a saved array, reading its values through `fill`, and return it.

    If `like` is a torch tensor or a writeable NumPy array, it is filled in place and returned; a DTensor reads only its
    own shard. If `like` is a JAX array, the result takes its sharding. Otherwise the result is a new, whole array.
    """
    if isinstance(like, torch.Tensor):
        offsets, local = _dtensor_shard(like) if _is_dtensor(like) else ([0] * like.ndim, like.detach())
        fill(offsets, local)
        return like
    if description["library"] == "jax":
        return _rebuild_jax(description, fill, like)
    tensor = _read_whole(description, fill)
    if description["library"] == "torch":
        return tensor
    array = _as_numpy(tensor, description["dtype"])
    if isinstance(like, np.ndarray) and like.flags.writeable:
        like[...] = array
        return like
    return array[()] if description.get("scalar") else array


def _rebuild_jax(description: Json, fill: Fill, like: Any) -> Any:
    """Load a JAX array or random key. If `like` has been placed on certain devices, the result is sharded as it is."""
    import jax

    def read_shard(index: Sequence[slice]) -> np.ndarray:
        return _as_numpy(_read_slice(description, fill, index), description["dtype"])

    has_sharding = _is_jax(like) and like.committed
    is_random_key = "key" in description
    if has_sharding and not is_random_key:
        return jax.make_array_from_callback(like.shape, like.sharding, read_shard)
    array = jax.numpy.asarray(_as_numpy(_read_whole(description, fill), description["dtype"]))
    if is_random_key:
        array = jax.random.wrap_key_data(array, impl=description["key"])
    return jax.device_put(array, like.sharding) if has_sharding else array


def _read_whole(description: Json, fill: Fill) -> torch.Tensor:
    return _read_slice(description, fill, [slice(None)] * len(description["shape"]))


def _read_slice(description: Json, fill: Fill, index: Sequence[slice]) -> torch.Tensor:
    """Return a new tensor with the part of a saved array that `index` selects, by one slice for each dimension."""
    bounds = [span.indices(size)[:2] for span, size in zip(index, description["shape"], strict=True)]
    tensor = torch.empty([stop - start for start, stop in bounds], dtype=getattr(torch, description["dtype"]))
    fill([start for start, _ in bounds], tensor)
    return tensor


def _as_numpy(tensor: torch.Tensor, dtype: str) -> np.ndarray:
    """Return a NumPy view of a tensor. It goes through raw bytes, because torch will not give NumPy a bfloat16."""
    return tensor.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def _is_jax(value: object) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def _is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _dtensor_shard(value: Any) -> tuple[list[int], torch.Tensor]:
    """Return the offsets of this rank's shard of a DTensor, and the shard."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offsets = compute_local_shape_and_global_offset(value.shape, value.device_mesh, value.placements)
    return list(offsets), value.detach().to_local()


def _dtensor_pieces(value: Any) -> list[Piece]:
    """Return this rank's shard of a DTensor, or no piece if a lower rank holds a replica of it and will write that."""
    if any(placement.is_partial() for placement in value.placements):
        raise TypeError("a DTensor that has not been reduced")
    for placement, coordinate in zip(value.placements, value.device_mesh.get_coordinate(), strict=True):
        if placement.is_replicate() and coordinate != 0:
            return []
    return [_dtensor_shard(value)]
