"""The weights of a checkpoint that is stored in nf4, fp8 or mxfp4, as plain numbers that can be trained."""

import re
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from outlast.errors import InputError
from outlast.models.loading.nf4 import import_bitsandbytes
from outlast.text import needs_extra

Settings = Mapping[str, Any]
Tensors = Mapping[str, Tensor]
_FP8_SCALES = ("_scale_inv", "_scale")


def check_unpackable(name: str, settings: Settings) -> None:
    if not _unpacker(settings):
        cause = (
            f"{name} is stored quantized ({settings.get('quant_method')}), and only nf4, fp8 and mxfp4 can be trained."
        )
        raise InputError(f"{cause} Give the unquantized model; model.quantize holds it in 4 bits.", "model.pretrained")
    if is_in_4_bits(settings) and not find_spec("bitsandbytes"):
        raise InputError(f"{name} is stored in 4 bits, and reading it {needs_extra('qlora')}", "model.pretrained")


def is_in_4_bits(settings: Settings) -> bool:
    return bool(settings.get("load_in_4bit"))


def unpacked(files: Tensors, settings: Settings, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    unpack = _unpacker(settings)
    assert unpack
    return unpack(files, settings, dtype)


def _unpacker(settings: Settings) -> Callable[[Tensors, Settings, torch.dtype], Iterator[tuple[str, Tensor]]] | None:
    method = settings.get("quant_method")
    if method in ("fp8", "fbgemm_fp8") or (method, settings.get("format")) == ("compressed-tensors", "float-quantized"):
        return _fp8
    return _nf4 if is_in_4_bits(settings) else _mxfp4 if method == "mxfp4" else None


def _nf4(files: Tensors, settings: Settings, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    import_bitsandbytes()
    from bitsandbytes import functional

    states: dict[str, list[str]] = {}
    for key in files:
        if found := re.fullmatch(r"(.*)\.((?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)", key):
            states.setdefault(found[1], []).append(found[2])
    for key in files:
        if key in states:
            parts = {part: files[f"{key}.{part}"] for part in states[key]}
            state = functional.QuantState.from_dict(parts, torch.device("cpu"))
            yield key, functional.dequantize_4bit(files[key], state)
        elif key.rpartition(".")[0].removesuffix(".quant_state") not in states:
            yield key, files[key]


def _fp8(files: Tensors, settings: Settings, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """One scale for a tensor, for each row, or for each block. Activations are no longer rounded."""
    groups = list((settings.get("config_groups") or {}).values())
    block = settings.get("weight_block_size") or (groups and groups[0]["weights"].get("block_structure"))
    for key in files:
        if any(key.endswith(end) and key.removesuffix(end) in files for end in _FP8_SCALES):
            continue
        if re.search(r"(input|activation|\.[qkv])_scale(_ub)?$", key):
            continue
        scale = next((files[key + end] for end in _FP8_SCALES if key + end in files), None)
        if scale is None:
            yield key, files[key]
            continue
        weight = files[key].float()
        scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
        scale = scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))
        for dim in (-2, -1):
            if scale.shape[dim] not in (1, size := weight.shape[dim]):
                scale = scale.repeat_interleave(block[dim] if block else size // scale.shape[dim], dim).narrow(
                    dim, 0, size
                )
        yield key, weight.mul_(scale).to(dtype)


def _mxfp4(files: Tensors, settings: Settings, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for key in files:
        if key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            yield name, convert_moe_packed_tensors(files[key], files[f"{name}_scales"], dtype=dtype).cpu()
        elif not key.endswith("_scales"):
            yield key, files[key]
