"""The ranks' process groups, and small exchanges on a CPU group of our own, so that no GPU waits for the host."""

import json
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import Any

import psutil
import torch
import torch.distributed as dist

from outlast.errors import InputError, MissingRankError
from outlast.storage.store import Store

_NOTHING = -(2**62)
# Waits are bounded by us or by the watchdog, both of which can say who is missing.
_NEVER = timedelta(days=7)


@dataclass
class Exchange:
    number: int
    what: str
    values: torch.Tensor
    work: Any


class Peers:
    """An exchange gives every rank the largest of each named value; a value that no rank gave is left out."""

    def __init__(self, store: Store, path: str, names: Sequence[str], device: torch.device, timeout: float) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._names, self._count = [*names, "length"], 0
        self._meeting = _meet(store, f"{path}/rendezvous.json", self.rank, self.size, timeout)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=self._meeting, rank=self.rank, world_size=self.size, timeout=_NEVER)
        self._group = dist.new_group(backend="gloo", timeout=_NEVER) if self.size > 1 else None

    def send(self, what: str, values: dict[str, int]) -> Exchange:
        self._count += 1
        tensor = torch.tensor([values.get(name, _NOTHING) for name in self._names], device="cpu")
        self._meeting.set(f"arrived/{self.rank}", str(self._count))
        work = dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group, async_op=True)
        return Exchange(self._count, what, tensor, work)

    def receive(self, exchange: Exchange, timeout: float) -> dict[str, int]:
        # In counted slices: signal handlers get to run, and a pause of this process is not held against others.
        waited = 0.0
        while not exchange.work.is_completed():
            if waited >= timeout:
                raise MissingRankError(f"{self._missing(exchange)} did not reach {exchange.what} within {timeout:g} s.")
            try:
                exchange.work.wait(timedelta(seconds=0.1))
            except RuntimeError:
                waited += 0.1
        exchange.work.wait()
        pairs = zip(self._names, exchange.values.tolist(), strict=True)
        return {name: value for name, value in pairs if value != _NOTHING}

    def share(self, data: bytes, length: int, source: int) -> bytes:
        """`source`'s bytes. Every rank has just arrived at an exchange, which told their length."""
        tensor = torch.frombuffer(bytearray(data if self.rank == source else length), dtype=torch.uint8)
        dist.broadcast(tensor, source, self._group)
        return tensor.numpy().tobytes()

    def differ(self, values: list[int]) -> list[bool]:
        """Which of the values are not the same on all ranks. Every rank has just arrived at an exchange."""
        tensor = torch.tensor([values, [-value for value in values]], device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return list((tensor[0] != -tensor[1]).tolist())

    def _missing(self, exchange: Exchange) -> str:
        def arrived(key: str) -> bool:
            return self._meeting.check([key]) and int(self._meeting.get(key)) >= exchange.number

        missing = [str(rank) for rank in range(self.size) if not arrived(f"arrived/{rank}")]
        return f"Rank{'s' * (len(missing) > 1)} {', '.join(missing)}" if missing else "A rank"


def encode(value: Any) -> bytes:
    try:
        return json.dumps(value).encode()
    except TypeError as error:
        raise InputError(f"broadcast takes what JSON can hold: {error}. For tensors, use torch.distributed.") from None


def _meet(store: Store, path: str, rank: int, size: int, timeout: float) -> Any:
    """Rank 0 listens on a free port and says where in the run folder, so no launcher has to reserve one."""
    on_one_node = int(os.environ["LOCAL_WORLD_SIZE"]) == size
    limit = timedelta(seconds=timeout)
    if rank == 0:
        listener = socket.create_server(("127.0.0.1" if on_one_node else "", 0))
        host = "127.0.0.1" if on_one_node else os.environ.get("OUTLAST_HOST") or socket.gethostname()
        address = {"host": host, "port": listener.getsockname()[1]}
        if size > 1:
            store.write_json(path, address, durable=False)
        options: dict[str, Any] = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    else:
        pause = 0.02
        while not (address := store.read_json(path)):
            time.sleep(pause := min(1.3 * pause, 0.05 if store.is_local else 1))
        options = {}
    os.environ.update(MASTER_ADDR=str(address["host"]), MASTER_PORT=str(address["port"]))
    meeting = dist.TCPStore(address["host"], address["port"], size, timeout=limit, use_libuv=False, **options)
    interface = socket.if_nameindex()[0][1] if on_one_node else _interface(meeting, str(address["host"]), rank, size)
    # Gloo's own choice is the address of the host's name, which Debian and Ubuntu put on loopback.
    if interface and not os.environ.get("GLOO_SOCKET_IFNAME"):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    return meeting


def _interface(meeting: Any, host: str, rank: int, size: int) -> str | None:
    """The network interface that routes to rank 0's machine; on that machine, the one that routes to another's."""
    ours = {each.address: name for name, addresses in psutil.net_if_addrs().items() for each in addresses}
    first = socket.gethostbyname(host)
    meeting.set(f"address/{rank}", _source_address(first))
    others = (meeting.get(f"address/{other}").decode() for other in range(size))
    elsewhere = (peer for peer in chain([first], others) if peer not in ours and not peer.startswith("127."))
    return ours.get(_source_address(next(elsewhere, first)))


def _source_address(destination: str) -> str:
    """Connecting a UDP socket looks the route up, and sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((destination, 9))
        return str(probe.getsockname()[0])
