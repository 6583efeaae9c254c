"""Makes random numbers that every rank can compute alone.

Each is a hash of a position's noise key, a stream and a token id, so no generator has a state.
"""

import hashlib
import struct
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.jit import helper, kernel, parallel_range
from specfed_mpi.protocols.types import NoiseKey

BELOW_ONE = 1 - 2.0**-24
_KEY = struct.Struct("<5Q")


class Stream(IntEnum):
    """Each use of noise has a stream, so that draws at one position are independent."""

    RACE = 0
    DRAFT = 1
    ACCEPT = 2
    RESIDUAL = 3


def keys_of(noise_keys: list[NoiseKey], stream: Stream) -> NDArray[np.int64]:
    """Hashes each noise key with the stream, and returns [positions] of 64-bit keys."""
    hashes = (hashlib.blake2b(_KEY.pack(*key, stream), digest_size=8) for key in noise_keys)
    return np.frombuffer(bytearray().join([one.digest() for one in hashes]), "<i8")


@helper
def hash_ids(ids: "Any", key: "Any") -> "Any":  # noqa: UP037  # Triton compiles unquoted ones.
    """Returns 40 bits of SplitMix64's finaliser, alike for int64 in numba, torch and Triton.

    The constants are written as signed numbers, and masks make the signed shifts logical.
    """
    bits = (ids * -0x61C8864680B583EB) ^ key
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * -0x40A7B892E31B1A47
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * -0x6B2FB644ECCEEE15
    bits = bits ^ ((bits >> 31) & (2**33 - 1))
    return (bits >> 24) & (2**40 - 1)


@kernel(parallel=True)
def _hash_on_cpu(ids: NDArray[np.int64], keys: NDArray[np.int64]) -> NDArray[np.float32]:
    bits = np.empty((len(keys), len(ids)), np.float32)
    for row in parallel_range(len(keys)):
        key, target = keys[row], bits[row]
        for column in range(len(ids)):
            target[column] = hash_ids(ids[column], key)
    return bits


def exponential(noise_keys: list[NoiseKey], stream: Stream, ids: torch.Tensor) -> torch.Tensor:
    """Returns [positions, ids] of Exponential(1) noise in float32.

    Values are finite and never 0. They are finest near 0, since small noise is what wins a race.
    """
    keys = torch.from_numpy(keys_of(noise_keys, stream)).to(ids.device, non_blocking=True)
    if ids.is_cpu:
        bits = torch.from_numpy(_hash_on_cpu(ids.numpy(), keys.numpy()))
    else:
        bits = hash_ids(ids, keys[:, None]).float()
    return bits.add_(0.5).mul_(-(2.0**-40)).clamp_(min=-BELOW_ONE).log1p_().neg_()


def uniform(noise_key: NoiseKey, stream: Stream) -> float:
    """Returns one uniform number in [0, 1)."""
    return int(keys_of([noise_key], stream)[0]) % 2**53 / 2**53
