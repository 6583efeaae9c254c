"""Passes frames between two tap devices, late: python benchmarks/delay.py TAP TAP MILLISECONDS

The kernel's own delay, netem, is missing from many virtual machines.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def attach(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITHOUT_HEADER))
    return tap


def main(first, second, milliseconds):
    taps, frames = [attach(first), attach(second)], deque()
    while True:
        wait = max(frames[0][0] - time.monotonic(), 0) if frames else None
        for tap in select.select(taps, [], [], wait)[0]:
            due = time.monotonic() + float(milliseconds) / 1000
            frames.append((due, taps[tap == taps[0]], os.read(tap, 2**16)))
        while frames and frames[0][0] <= time.monotonic():
            os.write(*frames.popleft()[1:])


if __name__ == "__main__":
    main(*sys.argv[1:])
