"""Waking a rank on the same host."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from specfed_mpi.transport.bell import Bell

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs abstract sockets")


@pytest.fixture
def bells():
    """Ranks 0 and 1 are here, and rank 2 is on another host."""
    names, barrier = [None, None, b"\0specfed-elsewhere"], Barrier(2)

    def make(rank):
        def all_gather(name):
            names[rank] = name
            barrier.wait()
            return names

        return Bell(all_gather)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(make, range(2)))


def test_only_the_named_neighbour_is_woken(bells):
    first, second = bells
    assert first.neighbours == second.neighbours == {0, 1}
    first.ring(2)
    first.ring(1)
    assert (first.wait(0), second.wait(60), second.wait(0)) == (False, True, False)


def test_a_neighbour_that_does_not_listen_holds_nobody_up(bells):
    first, second = bells
    for _ in range(5000):
        first.ring(1)
    assert (second.wait(60), second.wait(0)) == (True, False)
    second.close()
    first.ring(1)
