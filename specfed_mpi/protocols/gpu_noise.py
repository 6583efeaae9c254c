"""Computes the noise's hash in one Triton kernel, where torch makes a dozen passes."""

from types import FunctionType

import torch
import triton
import triton.language as tl

from specfed_mpi.protocols.noise import hash_ids

WIDTH = 1024
# Triton looks for its language among a function's globals.
_hash = triton.jit(FunctionType(hash_ids.__code__, globals()))


@triton.jit  # type: ignore[untyped-decorator]
def hash_tile(
    ids: tl.tensor, keys: tl.tensor, bits: tl.tensor, size: int, WIDTH: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    hashed = _hash(tl.load(ids + columns, columns < size), tl.load(keys + row))
    tl.store(bits + row * size + columns, hashed.to(tl.float32), columns < size)


def hash_on_gpu(ids: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Returns the hashes as [keys, ids] in float32."""
    bits = torch.empty((len(keys), len(ids)), dtype=torch.float32, device=ids.device)
    hash_tile[len(keys), triton.cdiv(len(ids), WIDTH)](ids, keys, bits, len(ids), WIDTH)
    return bits
