"""Loopback ports for programs that must be told a port before they start."""

import random
import socket
from contextlib import suppress

LOOPBACK = "127.0.0.1"
# The system gives ports from 32768 up (49152 on macOS) to outgoing connections and to servers that ask for any port.
# One of those could take such a port between our look and the program's start, so we stay below them.
_CANDIDATES = range(10_000, 30_000)


def free_ports(count: int) -> list[int]:
    """Return different loopback ports that nothing listens on, and that the system gives to nobody unasked."""
    ports = []
    for port in random.SystemRandom().sample(_CANDIDATES, 100 + count):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError(f"No port of {LOOPBACK} is free to listen on.")
