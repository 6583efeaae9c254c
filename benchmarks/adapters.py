"""Measures LoRAs that share a base model: python benchmarks/adapters.py [--dtype T] [--jobs DATA]

It gives the memory of a process with one adapter and with eight, and the time of a pass over one
row for each adapter, against a pass for each. The adapters are random, of rank 8, and adapt every
linear layer of the 360M model but its head. With --jobs, it compares whole jobs instead.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from common import MEDIUM, SCRATCH, job_command, new_out, speed_of, workload
from footprint import measured
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.system.launch import prepare_environment
from specfed_mpi.system.machine import this_machine
from specfed_mpi.system.threads import use_threads

FOLDERS = [SCRATCH / f"lora{number}" for number in range(8)]
PROMPT, REPEATS = range(100, 164), 11


def make_adapters():
    for seed, folder in enumerate(FOLDERS):
        if not folder.exists():
            torch.manual_seed(seed)
            config = LoraConfig(r=8, lora_alpha=1, target_modules="all-linear")
            config.init_lora_weights = False
            base = AutoModelForCausalLM.from_pretrained(MEDIUM)
            get_peft_model(base, config).save_pretrained(folder)


def measure(count, dtype):
    use_threads(this_machine().cores)
    model = LocalModel(*(ModelSpec(str(folder), "cpu", dtype) for folder in FOLDERS[:count]))
    model.fetch()
    model.load()
    runner, times = model.runner(None, 3 * count, 0), {"together": [], "apart": []}
    for slot, adapter in enumerate(model.adapters):
        runner.cache.admit(slot, PROMPT, adapter)
    runner.logits([Feed(slot, (), 1) for slot in range(count)])
    # The two ways take turns, so that other load on the machine slows both alike.
    for step, way in enumerate([*times] * REPEATS, 1):
        feeds, began = [Feed(slot, (5,) * step, 1) for slot in range(count)], time.perf_counter()
        for group in [feeds] if way == "together" else [[feed] for feed in feeds]:
            runner.logits(group)
        times[way].append(1000 * (time.perf_counter() - began))
    results = {f"ms {way}": round(statistics.median(times[way]), 1) for way in times}
    return results | {"MB": round(psutil.Process().memory_info().rss / 1e6)}


def in_a_process(function, *arguments):
    """A fresh process holds no memory from an earlier measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare_passes(dtype):
    one, eight = (in_a_process(measure, count, dtype) for count in (1, len(FOLDERS)))
    ratios = {
        "memory, against one": round(eight["MB"] / one["MB"], 2),
        "speed, against eight passes": round(eight["ms apart"] / eight["ms together"], 2),
    }
    print(json.dumps({"one": one, "eight": eight} | ratios))


def compare_jobs(data, dtype):
    """Each job runs one sequence at a time. Its memory is the sum of its ranks' peaks."""
    flags = [*workload(data, "wmt14", 2), "--batch-size", "1", "--dtype", dtype, "--workers"]
    for count, ranks in [(1, 1), (8, 1), (8, 8)]:
        command = job_command(
            [*flags, *map(str, FOLDERS[:count])], out := new_out(), ranks=ranks + 1
        )
        memory = measured(command)[1]
        print(
            f"{count} on {ranks} ranks: {memory:.2f} GB, {speed_of(out):.2f} tokens/s", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--jobs", type=Path, metavar="DATA")
    options = parser.parse_args()
    prepare_environment()
    make_adapters()
    if options.jobs:
        compare_jobs(options.jobs, options.dtype)
    else:
        compare_passes(options.dtype)
