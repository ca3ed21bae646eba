"""Writing safetensors files one tensor at a time. The library's own writer needs all of a file's tensors at once."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch

SHARD_BYTES = 5 * 10**9
_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_weights(
    groups: Iterable[dict[str, torch.Tensor]], folder: Path, stem: str = "model", shard_bytes: float = SHARD_BYTES
) -> None:
    """As `<stem>.safetensors`, or as shards with transformers' index. A group stays in one file."""
    remaining = iter(groups)
    shards: list[dict[str, int]] = []
    while names := _write_shard(remaining, folder / f"{stem}.{len(shards)}", shard_bytes):
        shards.append(names)
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"{stem}-{number + 1:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        (folder / f"{stem}.{number}").rename(folder / file)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sum(names.values()) for names in shards)}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_shard(groups: Iterable[dict[str, torch.Tensor]], path: Path, limit: float) -> dict[str, int]:
    """Takes groups until the file is full, and returns its tensors' sizes."""
    # The header comes first and the format allows no gaps, so the bytes wait on disk, widest type first for alignment.
    spools: dict[int, tuple[IO[bytes], dict[str, Any]]] = {}
    sizes: dict[str, int] = {}
    with ExitStack() as files:
        for group in groups:
            for name, tensor in group.items():
                if tensor.itemsize not in spools:
                    spools[tensor.itemsize] = files.enter_context(tempfile.TemporaryFile(dir=path.parent)), {}
                spool, entries = spools[tensor.itemsize]
                sizes[name] = spool.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
                entries[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}
            if sum(sizes.values()) >= limit:
                break
        if not sizes:
            return sizes
        ordered = [spools[width] for width in sorted(spools, reverse=True)]
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for name, entry in (item for _, entries in ordered for item in entries.items()):
            header[name] = entry | {"data_offsets": [offset, offset + sizes[name]]}
            offset += sizes[name]
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for spool, _ in ordered:
                spool.seek(0)
                shutil.copyfileobj(spool, file, 2**22)
    return sizes
