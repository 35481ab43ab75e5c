"""Loopback ports that stay free while their server restarts."""

import random
import socket

from . import HOST

# Below every system's ephemeral range, so no outgoing connection can take one.
_CANDIDATES = range(15000, 32000)
# Holding the UDP port of the same number keeps parallel test processes off it.
_reservations: dict[int, socket.socket] = {}


def free_port() -> int:
    """A TCP port that is this process's until it exits or calls `release_port`."""
    for port in random.SystemRandom().sample(_CANDIDATES, 200):
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            reservation.close()
            continue
        _reservations[port] = reservation
        return port
    raise RuntimeError("found no free loopback port")


def release_port(port: int) -> None:
    if reservation := _reservations.pop(port, None):
        reservation.close()
