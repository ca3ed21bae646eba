import socket
from contextlib import ExitStack

from outlast.system.ports import LOOPBACK, free_ports


def test_a_free_port_is_still_free_after_the_system_has_given_out_many():
    ports = free_ports(200)
    with ExitStack() as stack:
        given = [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(500)]
    assert len(set(ports)) == 200 and max(ports) < min(given)
