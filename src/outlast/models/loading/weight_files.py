"""Writing safetensors files one tensor at a time, so that a model need not be in memory all at once."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from outlast.checkpoint.tensor_files import header
from outlast.system.scratch import temporary_file

SHARD_BYTES = 5 * 10**9


def write_weights(
    groups: Iterable[dict[str, Tensor]], folder: Path, stem: str = "model", shard_bytes: float = SHARD_BYTES
) -> None:
    """Write the tensors as `<stem>.safetensors`, or if they exceed `shard_bytes` as shards with transformers' index.

    The tensors of one group always go into the same file.
    """
    remaining_groups = iter(groups)
    # A shard's name includes the number of shards, so each has a temporary name until all are written.
    shards: list[dict[str, int]] = []
    while sizes := _write_shard(remaining_groups, folder / f"{stem}.{len(shards)}", shard_bytes):
        shards.append(sizes)
    if len(shards) == 1:
        (folder / f"{stem}.0").rename(folder / f"{stem}.safetensors")
    elif shards:
        _name_and_index_shards(folder, stem, shards)


def _name_and_index_shards(folder: Path, stem: str, shards: list[dict[str, int]]) -> None:
    """Give the shards their final names, and write the index. `shards` has the bytes of each tensor in each shard."""
    file_of_tensor: dict[str, str] = {}
    for number, sizes in enumerate(shards):
        file_name = f"{stem}-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"{stem}.{number}").rename(folder / file_name)
        file_of_tensor |= dict.fromkeys(sizes, file_name)
    total_size = sum(sum(sizes.values()) for sizes in shards)
    index = {"metadata": {"total_size": total_size}, "weight_map": file_of_tensor}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


@dataclass
class _Spool:
    """A temporary file in which tensors' bytes wait until the header, which must come before them, is known."""

    file: IO[bytes]
    header_entries: list[tuple[str, str, torch.Size, int]] = field(default_factory=list)

    def add(self, name: str, tensor: Tensor) -> int:
        """Append the tensor, and return its size in bytes."""
        size = self.file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        self.header_entries.append((name, str(tensor.dtype).removeprefix("torch."), tensor.shape, size))
        return size


def _write_shard(groups: Iterator[dict[str, Tensor]], path: Path, shard_bytes: float) -> dict[str, int]:
    """Write groups into one file until it has `shard_bytes`, and return the bytes of each tensor that it took.

    If no tensors are left, write no file.
    """
    spool_by_itemsize: dict[int, _Spool] = {}
    sizes: dict[str, int] = {}
    with ExitStack() as open_files:
        for group in groups:
            for name, tensor in group.items():
                if tensor.itemsize not in spool_by_itemsize:
                    spool_by_itemsize[tensor.itemsize] = _Spool(open_files.enter_context(temporary_file(path.parent)))
                sizes[name] = spool_by_itemsize[tensor.itemsize].add(name, tensor)
            if sum(sizes.values()) >= shard_bytes:
                break
        if sizes:
            # With the widest types first, every tensor is aligned.
            _join_spools([spool_by_itemsize[itemsize] for itemsize in sorted(spool_by_itemsize, reverse=True)], path)
    return sizes


def _join_spools(spools: list[_Spool], path: Path) -> None:
    with path.open("wb") as file:
        file.write(header(entry for spool in spools for entry in spool.header_entries))
        for spool in spools:
            spool.file.seek(0)
            shutil.copyfileobj(spool.file, file, 2**22)
