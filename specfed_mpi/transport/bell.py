"""Wakes a rank on the same host when a message is on its way.

MPI can only be polled, and each poll interrupts the threads of a rank that shares the cores.
A ring carries nothing, so one that is lost, or made by a stranger, only moves the next poll.
"""

import secrets
import selectors
import socket
import sys
from collections.abc import Callable
from contextlib import suppress


def _socket() -> socket.socket:
    opened = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    opened.setblocking(False)
    return opened


class Bell:
    def __init__(self, all_gather: Callable[[bytes], list[bytes]]) -> None:
        self._socket, name = _socket(), b"\0specfed-" + secrets.token_hex(16).encode()
        if sys.platform == "linux":  # Only Linux has abstract names, which leave no file behind.
            self._socket.bind(name)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self.neighbours = set[int]()  # This rank can ring these ranks, and they can ring it.
        self._names = all_gather(name)
        for rank, other in enumerate(self._names):
            with _socket() as probe:
                if not probe.connect_ex(other):
                    self.neighbours.add(rank)

    def ring(self, rank: int) -> None:
        if rank in self.neighbours:
            with suppress(OSError):  # The rank has many unheard rings already, or has ended.
                self._socket.sendto(b"\0", self._names[rank])

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds` for a ring, and says whether one came."""
        if has_rung := bool(self._selector.select(seconds)):
            with suppress(BlockingIOError):
                while self._socket.recv(1):
                    pass
        return has_rung

    def close(self) -> None:
        self._selector.close()
        self._socket.close()
