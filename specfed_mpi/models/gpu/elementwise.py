"""A Llama layer's small steps, each as one Triton kernel where PyTorch would launch several."""

import torch
import triton
import triton.language as tl

_LANES = 1024  # Each thread block computes this many values.


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def gate_rows(
    halves: tl.tensor,  # [rows, 2 * WIDTH]
    out: tl.tensor,  # [rows, WIDTH]
    rows: int,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    at = tl.program_id(0) * LANES + tl.arange(0, LANES)
    is_real, gates = at < rows * WIDTH, halves + at // WIDTH * WIDTH + at
    gate = tl.load(gates, is_real, 0.0).to(tl.float32)
    tl.store(out + at, gate * tl.sigmoid(gate) * tl.load(gates + WIDTH, is_real, 0.0), is_real)


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def rotate_rows(
    states: tl.tensor,  # [rows, ALL_HEADS, 2, HALF]
    cos: tl.tensor,  # [rows, 2, HALF]
    sin: tl.tensor,
    rows: int,
    HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    at = tl.program_id(0) * LANES + tl.arange(0, LANES)
    row, head, lane = at // (HEADS * HALF), at // HALF % HEADS, at % HALF
    is_real, firsts = row < rows, states + (row * ALL_HEADS + head) * (2 * HALF) + lane
    first, second = tl.load(firsts, is_real, 0.0), tl.load(firsts + HALF, is_real, 0.0)
    angle = (2 * row + 1) * HALF + lane
    cosine, sine = tl.load(cos + angle, is_real, 0.0), tl.load(sin + angle, is_real, 0.0)
    tl.store(firsts, first * cosine - second * sine, is_real)
    tl.store(firsts + HALF, second * cosine + first * sine, is_real)


def gated_silu(halves: torch.Tensor) -> torch.Tensor:
    out = halves.new_empty((len(halves), halves.shape[1] // 2))
    gate_rows[triton.cdiv(out.numel(), _LANES),](halves, out, *out.shape, _LANES)
    return out


def rotate(states: torch.Tensor, heads: int, cos: torch.Tensor, sin: torch.Tensor) -> None:
    rows, all_heads, half = *states.shape[:2], cos.shape[-1]
    blocks = triton.cdiv(rows * heads * half, _LANES)
    rotate_rows[blocks,](states, cos, sin, rows, heads, all_heads, half, _LANES)
