"""Connecting an attempt's ranks, and exchanging small numbers among them.

The exchanges run on a CPU process group of their own, so that no GPU ever waits for the host.
"""

import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain

import torch
import torch.distributed as dist

from outlast.devices.hardware import hardware_of
from outlast.errors import MissingRankError
from outlast.storage.store import Store
from outlast.system.machine import interfaces_by_address, loopback_interface

_NOT_GIVEN = -(2**62)
# torch's own timeout must never fire. Waits are limited here or by the watchdog, which can say who is missing.
_NEVER = timedelta(days=7)
_WAIT_SLICE_SECONDS = 0.1


@dataclass
class Exchange:
    """An all-reduce that has been started."""

    number: int
    """How many exchanges this rank has started, counting this one."""
    what: str
    """The call that the exchange belongs to, for error messages."""
    values: torch.Tensor
    work: dist.Work


class Peers:
    """This rank's connection to the others. Making one also sets up torch's default process group.

    An exchange gives every rank the maximum of each value in `names`. A value that no rank gave is left out.
    """

    def __init__(self, store: Store, path: str, names: Sequence[str], device: torch.device, timeout: float) -> None:
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self._names = list(names)
        self._exchanges_started = 0
        self._tcp_store = _rendezvous(store, f"{path}/rendezvous.json", self.rank, self.size, timeout)
        backend = hardware_of(device).process_group_backend
        dist.init_process_group(backend, store=self._tcp_store, rank=self.rank, world_size=self.size, timeout=_NEVER)
        self._group = dist.new_group(backend="gloo", timeout=_NEVER) if self.size > 1 else None

    def send(self, what: str, values: dict[str, int]) -> Exchange:
        """Start an exchange of named values without waiting for it. `what` names the call in error messages."""
        self._exchanges_started += 1
        tensor = torch.tensor([values.get(name, _NOT_GIVEN) for name in self._names], device="cpu")
        # This lets a rank that times out say which ranks are missing.
        self._tcp_store.set(f"arrived/{self.rank}", str(self._exchanges_started))
        work = dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group, async_op=True)
        return Exchange(self._exchanges_started, what, tensor, work)

    def receive(self, exchange: Exchange, timeout: float) -> dict[str, int]:
        """Wait for an exchange, and return the maximum of each value. Raises MissingRankError on a timeout."""
        # Wait in short slices, so that signal handlers get to run. Count the slices and not the clock, so that a pause
        # of this process is not held against the others.
        waited = 0.0
        while not exchange.work.is_completed():
            if waited >= timeout:
                missing = self._missing_ranks_text(exchange)
                raise MissingRankError(f"{missing} did not reach {exchange.what} within {timeout:g} s.")
            try:
                exchange.work.wait(timedelta(seconds=_WAIT_SLICE_SECONDS))
            except RuntimeError:
                waited += _WAIT_SLICE_SECONDS
        exchange.work.wait()  # Raises if the exchange has failed.
        named_values = zip(self._names, exchange.values.tolist(), strict=True)
        return {name: value for name, value in named_values if value != _NOT_GIVEN}

    def broadcast_bytes(self, data: bytes, length: int, source: int) -> bytes:
        """Return the `data` of rank `source`, which has `length` bytes.

        This has no timeout, so call it right after an exchange, which shows that every rank is there.
        """
        buffer = bytearray(data) if self.rank == source else bytearray(length)
        tensor = torch.frombuffer(buffer, dtype=torch.uint8)
        dist.broadcast(tensor, source, self._group)
        return tensor.numpy().tobytes()

    def differ(self, values: list[int]) -> list[bool]:
        """Return, for each of the values, whether any two ranks gave different ones.

        This has no timeout, so call it right after an exchange, which shows that every rank is there.
        """
        tensor = torch.tensor([values, [-value for value in values]], device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        maximums = tensor[0]
        minimums = -tensor[1]
        return list((maximums != minimums).tolist())

    def _missing_ranks_text(self, exchange: Exchange) -> str:
        """Name the ranks that have not yet started an exchange, as in `Ranks 1, 3`."""
        missing = []
        for rank in range(self.size):
            key = f"arrived/{rank}"
            if not self._tcp_store.check([key]) or int(self._tcp_store.get(key)) < exchange.number:
                missing.append(str(rank))
        if not missing:
            return "A rank"
        noun = "Rank" if len(missing) == 1 else "Ranks"
        return f"{noun} {', '.join(missing)}"


def _rendezvous(store: Store, path: str, rank: int, size: int, timeout: float) -> dist.TCPStore:
    """Connect this rank to the attempt's TCP store, and set the variables that torch's collectives read.

    Rank 0 listens on a free port and writes its address to `path` in the run folder, so no launcher has to reserve one.
    """
    on_one_node = int(os.environ["LOCAL_WORLD_SIZE"]) == size
    listening_descriptor = None
    if rank == 0:
        listener = socket.create_server(("127.0.0.1" if on_one_node else "", 0))
        host = "127.0.0.1" if on_one_node else os.environ.get("OUTLAST_HOST") or socket.gethostname()
        port = listener.getsockname()[1]
        if size > 1:
            store.write_json(path, {"host": host, "port": port}, durable=False)
        listening_descriptor = listener.detach()
    else:
        host, port = _wait_for_address(store, path)
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    tcp_store = dist.TCPStore(
        host,
        port,
        size,
        is_master=rank == 0,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=rank != 0,
        master_listen_fd=listening_descriptor,
        use_libuv=False,
    )
    interface = loopback_interface() if on_one_node else _interface_to_peers(tcp_store, host, rank, size)
    # By itself, Gloo would use the address of the host's name, which Debian and Ubuntu put on loopback.
    if interface and not os.environ.get("GLOO_SOCKET_IFNAME"):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    return tcp_store


def _wait_for_address(store: Store, path: str) -> tuple[str, int]:
    """Poll the run folder until rank 0 has written its host and port, and return them."""
    pause = 0.02
    longest_pause = 0.05 if store.is_local else 1
    while not (address := store.read_json(path)):
        pause = min(1.3 * pause, longest_pause)
        time.sleep(pause)
    return str(address["host"]), address["port"]


def _interface_to_peers(tcp_store: dist.TCPStore, first_host: str, rank: int, size: int) -> str | None:
    """Return the network interface that routes to rank 0's machine, or on that machine, to another rank's machine."""
    interfaces = interfaces_by_address()
    first_address = socket.gethostbyname(first_host)
    tcp_store.set(f"address/{rank}", _source_address(first_address))
    rank_addresses = (tcp_store.get(f"address/{other}").decode() for other in range(size))
    for address in chain([first_address], rank_addresses):
        if address not in interfaces and not address.startswith("127."):
            return interfaces.get(_source_address(address))
    return interfaces.get(_source_address(first_address))


def _source_address(destination: str) -> str:
    """Return the address from which this machine reaches `destination`. Connecting a UDP socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((destination, 9))
        return str(probe.getsockname()[0])
