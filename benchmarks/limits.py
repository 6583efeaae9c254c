"""What this machine can do at best: python benchmarks/limits.py [DTYPE ...]

Each DTYPE adds the times of a worker's forward pass.
"""

import json
import statistics
import sys
import time

import numpy as np
import torch
from common import LARGE

from specfed_mpi.models.cpu.matmul import PackedMatrix, Packing
from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.models.text.vocabulary import Vocabulary
from specfed_mpi.system.machine import this_machine
from specfed_mpi.system.threads import use_threads


def seconds(function, *arguments, pick=min):
    times = []
    for _ in range(9):
        began = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - began)
    return pick(times)


def limits():
    """The best of torch and our kernel in each case."""
    weight, inputs = torch.randn(8192, 2048), torch.randn(384, 2048)
    packed, operations = (
        PackedMatrix([weight.bfloat16()], Packing()),
        2 * 384 * weight.numel() / 1e9,
    )
    shorts, octets = (PackedMatrix([weight], Packing(bits)) for bits in (16, 8))
    large = torch.ones(2**16, 4096)
    streamed = PackedMatrix([large], Packing())
    reading = min(seconds(torch.sum, large), seconds(streamed, np.ones((1, 4096), np.float32)))
    in_torch = min(seconds(torch.mm, inputs, weight.T), seconds(torch.mm, weight, inputs.T))
    return {
        "memory GB/s": large.nbytes / 1e9 / reading,
        "float32 GFLOP/s": operations / min(in_torch, seconds(packed, inputs.numpy())),
        "float32 GFLOP/s, torch alone": operations / in_torch,
        "int16 GOP/s": operations / seconds(shorts, inputs.numpy()),
        "int8 GOP/s": operations / seconds(octets, inputs.numpy()),
        "bfloat16 GFLOP/s": operations / seconds(torch.mm, inputs.bfloat16(), weight.bfloat16().T),
    }


def runner_of(name, dtype, blocks):
    model = LocalModel(ModelSpec(name, dtype=dtype))
    model.fetch()
    model.load()
    return model.runner(Vocabulary([model.card]).worker_view(0), blocks, states=0)


def forward_passes(dtype):
    runner = runner_of(LARGE, dtype, blocks=8)
    runner.cache.admit(0, list(range(100, 164)))
    return {
        f"1.7B in {dtype}, ms for {rows} tokens": 1000
        * seconds(runner.logits, [Feed(0, (5,) * rows, rows)], pick=statistics.median)
        for rows in (1, 4, 8, 16, 32)
    }


if __name__ == "__main__":
    use_threads(this_machine().cores)
    results = limits()
    for dtype in sys.argv[1:]:
        results |= forward_passes(dtype)
    print(json.dumps({name: round(value, 1) for name, value in results.items()}))
