"""Per-row arithmetic between the matrix products, written so that LLVM vectorises it."""

import numpy as np

from specfed_mpi.jit import helper, kernel, parallel_range
from specfed_mpi.models.cpu.matmul import Floats

_f = np.float32


@helper
def exp(x: np.float32) -> np.float32:
    """Returns e^x within 2 ulp, with x clamped to [-87, 87]. libm's exp does not vectorise."""
    x = _f(-87) if x < _f(-87) else x  # this form keeps NaN
    x = _f(87) if x > _f(87) else x
    power = np.rint(x * _f(1.442695041))
    rest = x - power * _f(0.693359375) + power * _f(2.12194440e-4)  # ln 2 in two parts
    series = _f(1 / 5040)
    for coefficient in (_f(1 / 720), _f(1 / 120), _f(1 / 24), _f(1 / 6), _f(0.5), _f(1), _f(1)):
        series = series * rest + coefficient
    return series * np.int32((np.int32(power) + 127) << 23).view(np.float32)


@kernel(reorder_sums=True)
def total(values: Floats) -> np.float32:
    result = _f(0)
    for index in range(len(values)):
        result += values[index]
    return result


@kernel(reorder_sums=True)
def rms_norm(hidden: Floats, weight: Floats, epsilon: float) -> Floats:
    rows, width = hidden.shape
    out = np.empty_like(hidden)
    for row in range(rows):
        squares = _f(0)
        for column in range(width):
            squares += hidden[row, column] * hidden[row, column]
        scale = _f(1 / np.sqrt(squares / width + epsilon))
        for column in range(width):
            out[row, column] = hidden[row, column] * scale * weight[column]
    return out


@kernel(parallel=True)
def gated_silu(halves: Floats) -> Floats:
    width = halves.shape[1] // 2
    out = np.empty((len(halves), width), np.float32)
    for row in parallel_range(len(halves)):
        gate, up, target = halves[row, :width], halves[row, width:], out[row]
        for column in range(width):
            target[column] = up[column] * gate[column] / (_f(1) + exp(-gate[column]))
    return out


@kernel(parallel=True)
def rotate(states: Floats, heads: int, cos: Floats, sin: Floats) -> None:
    half = states.shape[2] // 2
    for row in parallel_range(len(states)):
        cosines, sines = cos[row, 1], sin[row, 1]
        for head in range(heads):
            low, high = states[row, head, :half], states[row, head, half:]
            for index in range(half):
                x, y = low[index], high[index]
                low[index] = x * cosines[index] - y * sines[index]
                high[index] = y * cosines[index] + x * sines[index]
