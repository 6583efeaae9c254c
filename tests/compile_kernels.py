"""Turns the package's Triton launches into compilations for real GPUs, and checks that they fit."""

import re
import subprocess
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from specfed_mpi.models.gpu import elementwise
from specfed_mpi.models.gpu.pages import FusedPages
from specfed_mpi.models.passes.attention import Layer
from specfed_mpi.models.passes.batch import Batch
from specfed_mpi.protocols.gpu_race import best_on_gpu

SHARED_BYTES = 99 * 1024  # the least that a block gets on Ampere or later


def compile_only(kernel, grid, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = re.search(r"REG:\d+ STACK:(\d+)", subprocess.check_output(command, text=True))
    print(compiled.name, options, usage[0], f"SHARED:{compiled.metadata.shared}")
    assert compiled.metadata.shared <= SHARED_BYTES
    assert usage[1] == "0", "registers spill"


def pretend_gpu(capability):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # kernels are kept by device
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)


if __name__ == "__main__":
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(compile_only, kernel, grid)
    for capability, dtype, rows, shape, options in [
        (90, torch.bfloat16, 1, (40, 40, 128, 128), {}),  # LLaMA-13B
        (80, torch.float16, 64, (28, 4, 128, 128), {}),  # Qwen2-7B
        (90, torch.bfloat16, 1, (16, 8, 256, 256), {"softcap": 50.0}),  # Gemma 2 9B
        (90, torch.float32, 64, (12, 12, 64, 64), {}),  # LLaMA-68M
        (90, torch.bfloat16, 1, (64, 8, 64, 64), {"sinks": torch.zeros(64)}),  # gpt-oss
        (90, torch.bfloat16, 1, (16, 16, 192, 128), {}),  # DeepSeek-V2-Lite
        (90, torch.bfloat16, 64, (8, 2, 512, 512), {}),  # Gemma 4's global layers
    ]:
        pretend_gpu(capability)
        pages, layer = FusedPages(2, torch.device("cpu"), 64), Layer(0, *shape, 0.1, **options)
        pages.begin(Batch([0] * rows, [0], [(0, rows, 0)], [[0, 1]]), rows)
        size = layer.query_size + layer.key_heads * (layer.key_width + layer.value_width)
        pages.attend(layer, torch.zeros(rows, size, dtype=dtype))
    elementwise.gated_silu(torch.zeros(5, 2 * 11008, dtype=torch.bfloat16))
    elementwise.rotate(torch.zeros(5, 96, 128, dtype=torch.bfloat16), 64, *torch.zeros(2, 5, 2, 64))
    best_on_gpu(torch.zeros(1, 152_000), torch.arange(152_000), torch.tensor([5]), 1, 10, 33)
