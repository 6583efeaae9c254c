"""The packed products against torch, and the cache of compiled kernels."""

import errno
import fcntl
import gc
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba import TypingError

from specfed_mpi import jit
from specfed_mpi.models.cpu import matmul, vectors
from specfed_mpi.models.cpu.matmul import PackedMatrix, Packing

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SHAPES = st.integers(0, 40), st.integers(1, 200), st.integers(1, 70)
HADAMARD = torch.ones(1, 1, dtype=torch.float64)
while len(HADAMARD) < 64:
    HADAMARD = torch.kron(HADAMARD, torch.tensor([[1.0, 1], [1, -1]]).double())


def check_product(matrix, inputs, wanted, tolerance=1e-4):
    np.testing.assert_allclose(matrix(inputs.numpy()), wanted, atol=tolerance)
    total = np.ones(wanted.shape, np.float32)
    matrix.add_to(total, inputs.numpy())
    np.testing.assert_allclose(total, wanted + 1, atol=tolerance)


@given(*SHAPES, st.sampled_from(DTYPES))
def test_float_products(rows, width, columns, dtype):
    torch.manual_seed(rows)
    weight = torch.randn(columns, width).to(dtype)
    inputs, matrix = torch.randn(rows, width), PackedMatrix(list(weight.split(32)), Packing())
    assert torch.equal(matrix.weight_rows(np.arange(columns)), weight.float())
    if dtype == torch.bfloat16:
        assert matrix.panels.nbytes <= (columns + 31) * (width + 1) * 2
    check_product(matrix, inputs, inputs.double() @ weight.double().T)


def with_outliers(rows, width):
    """Returns rows of very different sizes, with a few values that dwarf their neighbours."""
    values = torch.randn(rows, width) * 2.0 ** torch.randint(-30, 30, (rows, 1))
    return torch.where(torch.rand(rows, width) < 0.01, 1000 * values, values)


@given(st.integers(0, 40), st.integers(1, 700), st.integers(1, 70), st.sampled_from(DTYPES[:2]))
def test_int16_products_are_close_despite_outliers(rows, width, columns, dtype):
    torch.manual_seed(rows)
    weight, inputs = with_outliers(columns, width).to(dtype), with_outliers(rows, width)
    matrix, weight = PackedMatrix(list(weight.split(32)), Packing(16)), weight.double()
    errors = matrix.weight_rows(np.arange(columns)) - weight
    assert (errors.abs() <= 5e-5 * weight.norm(dim=1, keepdim=True)).all()
    errors = torch.from_numpy(matrix(inputs.numpy())) - inputs.double() @ weight.T
    assert (errors.abs() <= 1e-4 * inputs.norm(dim=1, keepdim=True) * weight.norm(dim=1)).all()


@given(st.integers(1, 40), st.integers(1, 700), st.integers(1, 700))
def test_int16_sums_cannot_overflow(rows, width, filled):
    """Parallel rows have the largest sums, and equal values meet in Winograd's additions."""
    torch.manual_seed(rows)
    pattern = torch.randn(width).sign() * (torch.arange(width) < filled)
    inputs = torch.outer(torch.randn(rows), pattern)
    products = PackedMatrix([inputs], Packing(16))(inputs.numpy())
    np.testing.assert_allclose(products, inputs.double() @ inputs.double().T, rtol=4e-4)


@given(st.integers(0, 40), st.integers(1, 3), st.integers(1, 70))
def test_int16_products_sum_the_right_integers(rows, blocks, columns):
    torch.manual_seed(rows)
    weight, inputs = (torch.randint(-99, 100, (n, blocks, 256)).double() for n in (columns, rows))
    # The largest levels make every scale 1, and meet zeros, so that float32 holds each sum exactly.
    weight[..., :2], inputs[..., :2] = torch.tensor([12287, 0]), torch.tensor([0, -20479])
    weight, inputs = weight.flatten(1), inputs.flatten(1)
    matrix = PackedMatrix([weight.float()], Packing(16))
    check_product(matrix, inputs.float(), inputs @ weight.T, tolerance=0.2)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_integers_do_not_hide_a_damaged_weight(bits, damage):
    torch.manual_seed(0)
    weight = torch.randn(100, 300)
    weight[5, 7] = damage
    out = PackedMatrix([weight], Packing(bits))(np.ones((1, 300), np.float32))
    assert np.flatnonzero(~np.isfinite(out)).tolist() == [5]


def on_levels(rows, blocks):
    """Rows that 8 bits hold exactly, the first at their extremes, with a scale for each block."""
    levels = torch.randint(-127, 128, (rows, blocks, 64)).double()
    levels[..., 0], levels[:1] = -127, 127
    scales = torch.randint(1, 5, (rows, blocks, 1))
    return (levels * scales @ HADAMARD / 2**12).flatten(1)


@given(st.integers(0, 40), st.integers(1, 4), st.integers(1, 70))
def test_int8_products_sum_the_right_integers(rows, blocks, columns):
    torch.manual_seed(rows)
    weight, inputs = on_levels(columns, blocks), on_levels(rows, blocks)
    matrix = PackedMatrix(list(weight.float().split(32)), Packing(8))
    np.testing.assert_allclose(matrix.weight_rows(np.arange(columns)), weight, atol=1e-6)
    # One level's error moves a product by 2.5e-4 or more on average.
    check_product(matrix, inputs.float(), inputs @ weight.T, tolerance=3e-5)


@given(*SHAPES, st.sampled_from(DTYPES))
def test_int8_products_are_close_despite_outliers(rows, width, columns, dtype):
    torch.manual_seed(rows)
    weight, inputs = torch.randn(columns, width).to(dtype), torch.randn(rows, width)
    inputs[:, 0] *= 100
    matrix = PackedMatrix([weight], Packing(8))
    assert matrix.panels.nbytes <= (columns + 31) * (width + 63) * 17 / 16
    assert (matrix.weight_rows(np.arange(columns)) - weight).abs().max() < 0.05
    errors = matrix(inputs.numpy()) - (inputs @ weight.float().T).numpy()
    assert (np.abs(errors) <= 0.06 * inputs.norm(dim=1, keepdim=True).numpy()).all()


@given(st.integers(4, 40), st.integers(1, 600), st.sampled_from([0, 16, 8]))
def test_products_of_a_row_ignore_the_other_rows(rows, width, bits):
    torch.manual_seed(rows)
    matrix = PackedMatrix([torch.randn(40, width).bfloat16()], Packing(bits))
    inputs = torch.randn(rows, width).numpy()
    inputs[0], inputs[1, -1], inputs[2, 0] = 0, np.nan, np.inf
    together = matrix(inputs)
    np.testing.assert_array_equal(together, np.vstack([matrix(row[None]) for row in inputs]))
    assert not together[0].any()
    assert not np.isfinite(together[1:3]).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("needs", "chosen"),
    [
        (("avx2", "fma", "f16c"), "right_integers"),
        ((), "right_integers or llama-wide-heads or gemma2"),
    ],
    ids=["avx2", "no vector extensions"],
)
def test_other_processors(tmp_path, needs, chosen):
    """Both have the narrow tiles that Arm would have."""
    features = {f"+{name}" for name in needs}
    if not features <= set(vectors.FEATURES):
        pytest.skip("this processor cannot run that code")
    if needs and vectors.LANES == 8 and "+avxvnni" not in vectors.FEATURES:
        pytest.skip("the other tests run that code on this processor")
    processor = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ",".join(sorted(features))}
    environment = os.environ | processor | {"NUMBA_CACHE_DIR": str(tmp_path)}
    files = __file__, Path(__file__).with_name("test_runner.py")
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", chosen]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


KERNEL = """
from specfed_mpi.jit import kernel

@kernel()
def double(number):
    return 2 * number
"""
# Says when it starts to compile, and stays there until its input ends.
COMPILER = """
import sys
from numba.core import event

class Pause(event.Listener):
    def on_start(self, _):
        print("compiling", flush=True)
        sys.stdin.read()

    def on_end(self, _):
        pass

event.register("numba:compile", Pause())
double(1)
"""


@pytest.fixture
def double(tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("doubling").double
    del sys.modules["doubling"]


@pytest.mark.parametrize("fate", ["finishes", "is killed", "hangs"])
def test_waiting_for_the_rank_that_compiles(tmp_path, monkeypatch, double, fate):
    command = [sys.executable, "-c", f"from doubling import double{COMPILER}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as other:
        assert other.stdout.readline() == b"compiling\n"
        act = {"finishes": other.stdin.close, "is killed": other.kill, "hangs": lambda: None}[fate]
        waits = []
        monkeypatch.setattr(jit.time, "sleep", lambda _: waits.append(act()))
        monkeypatch.setattr(jit, "_LONGEST_WAIT", 0.1 if fate == "hangs" else 600)
        assert double(21) == 42
        assert waits
        assert bool(double.stats.cache_hits) == (fate == "finishes")


def test_a_kernel_is_compiled_again_when_another_source_changes(monkeypatch, double):
    def hits():
        kernel = importlib.reload(sys.modules["doubling"]).double
        assert (kernel(21), kernel(0.25)) == (42, 0.5)
        return len(kernel.stats.cache_hits)

    assert (hits(), hits()) == (0, 2)
    monkeypatch.setattr(jit, "_source_stamp", lambda: "another")
    assert hits() == 0


@pytest.mark.parametrize("bits", [16, 8])
def test_the_integer_kernels_are_read_from_the_cache(monkeypatch, bits):
    def product():
        return PackedMatrix([torch.eye(64)], Packing(bits))(np.ones((1, 64), np.float32))

    first, kernels = product(), matmul.integer_kernels.__wrapped__(bits)  # as a new process would
    monkeypatch.setattr(matmul, "integer_kernels", lambda _: kernels)
    np.testing.assert_array_equal(product(), first)
    assert all(kernel.stats.cache_hits and not kernel.stats.cache_misses for kernel in kernels)


def test_a_file_system_without_locks(monkeypatch, double):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert double(21) == 42


def test_a_failed_compilation_holds_nothing(double):
    with pytest.raises(TypingError):
        double(None)
    assert gc.isenabled()
    (lock,) = Path(double.stats.cache_path).glob("doubling*.lock")
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
