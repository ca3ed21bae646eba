"""Writing safetensors files one tensor at a time."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch

from outlast.checkpoint.tensor_files import header

SHARD_BYTES = 5 * 10**9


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
    # The header comes first, so the bytes wait on disk, in a file for each width of type.
    spools: dict[int, tuple[IO[bytes], list[Any]]] = {}
    sizes: dict[str, int] = {}
    with ExitStack() as files:
        for group in groups:
            for name, tensor in group.items():
                if tensor.itemsize not in spools:
                    spools[tensor.itemsize] = files.enter_context(tempfile.TemporaryFile(dir=path.parent)), []
                spool, entries = spools[tensor.itemsize]
                sizes[name] = spool.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
                entries.append((name, str(tensor.dtype).removeprefix("torch."), tensor.shape, sizes[name]))
            if sum(sizes.values()) >= limit:
                break
        if not sizes:
            return sizes
        ordered = [spools[width] for width in sorted(spools, reverse=True)]
        with path.open("wb") as file:
            file.write(header(entry for _, entries in ordered for entry in entries))
            for spool, _ in ordered:
                spool.seek(0)
                shutil.copyfileobj(spool, file, 2**22)
    return sizes
