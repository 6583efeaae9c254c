"""Measures LoRAs that share a base model: python benchmarks/adapters.py [--dtype DTYPE]

It gives the memory of a process with one adapter and with eight, and the time of a pass over one
row for each adapter. The adapters are random, of rank 8, and adapt every linear layer of the 360M
model but its head.
"""

import argparse
import json
import multiprocessing
import statistics
import time

import psutil
import torch
from common import MEDIUM, SCRATCH
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.system.machine import this_machine
from specfed_mpi.system.threads import use_threads

FOLDERS = [SCRATCH / f"lora{number}" for number in range(8)]
PROMPT, STEPS = range(100, 164), 31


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
    runner, times = model.runner(None, 3 * count, 0), []
    for slot, adapter in enumerate(model.adapters):
        runner.cache.admit(slot, PROMPT, adapter)
    for step in range(STEPS):
        began = time.perf_counter()
        runner.logits([Feed(slot, (5,) * step, 1) for slot in range(count)])
        times.append(time.perf_counter() - began)
    resident = psutil.Process().memory_info().rss
    return {"MB": round(resident / 1e6), "ms a pass": round(1000 * statistics.median(times), 1)}


def in_a_process(function, *arguments):
    """A fresh process holds no memory from an earlier measurement."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="auto")
    dtype = parser.parse_args().dtype
    in_a_process(make_adapters)
    one, eight = (in_a_process(measure, count, dtype) for count in (1, len(FOLDERS)))
    ratios = {
        "memory, against one": round(eight["MB"] / one["MB"], 2),
        "speed, against eight passes": round(8 * one["ms a pass"] / eight["ms a pass"], 2),
    }
    print(json.dumps({"one": one, "eight": eight} | ratios))
