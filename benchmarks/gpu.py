"""The paper's shapes on one GPU, beside transformers loops: python benchmarks/gpu.py

Needs an 80 GB GPU, and 56 GB in the temporary folder. --quick runs the headline cases on smaller
models, which need 16 GB and 8 GB. --tiny checks the command on a CPU.
"""

import argparse
import statistics
import sys
from functools import partial
from typing import NamedTuple

import shapes
import torch
from common import HERE, new_out, run_ours, settings_of, speed_of, summary_of
from graphed_peer import GraphedModel
from limits import seconds
from peers import TransformersModel, ensemble_loop, read_prompts, timed
from transformers.utils import logging

from specfed_mpi.errors import InputError
from specfed_mpi.models.device import choose_device
from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes.cache import blocks_for
from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.models.text.vocabulary import Vocabulary
from specfed_mpi.protocols.exact import Race
from specfed_mpi.protocols.types import Draws, NoiseKey, Sampling
from specfed_mpi.records.metrics import read_table
from specfed_mpi.transport.wire import Wire
from specfed_mpi.worker.host import free_memory


def folder(options, name, vocabulary=32_000):
    return shapes.model_folder(options.shapes[name], vocabulary, options.device)


def job(options, prompts, workers=("small", "large"), vocabulary=32_000):
    return [
        *("--workers", *(folder(options, name, vocabulary) for name in workers)),
        *("--draft", folder(options, "draft", vocabulary)),
        *("--prompts", shapes.prompts_file(prompts), "--max-new-tokens", str(options.new_tokens)),
        *("--device", options.device, "--gpu-mode", options.mode),
    ]


def simulated(flags, acceptance, times="-"):
    out = run_ours(flags, [sys.executable, str(HERE / "simulated.py"), str(acceptance), str(times)])
    print(f"  (acceptance came to {summary_of(out)['acceptance_rate']})", flush=True)
    return out


def bandwidth(options):
    """Bytes a second: the better of reading, and copying with both directions counted."""
    source = torch.rand(2 ** (24 if options.tiny else 30), device=options.device)
    target = torch.empty_like(source)
    reading = seconds(lambda: source.sum().item())
    copying = seconds(lambda: target.copy_(source)[0].item())
    return source.nbytes / min(reading, copying / 2)


def verify_seconds(options, name, context):
    """With the noise, the Top-K and the copy to the host. Also returns the bytes to be read."""
    model = LocalModel(ModelSpec(folder(options, name), options.device, "auto", options.mode))
    view = Vocabulary([model.card]).worker_view(0)
    model.fetch()
    footprint, ids = model.load(), torch.from_numpy(view.ids).to(model.device)
    print(f"  {name} takes the route '{model.route.name}'.", *footprint.notes, flush=True)
    runner = model.runner(view, blocks=blocks_for(context) + 2, states=0)
    runner.cache.admit(0, list(range(2, 2 + context)))
    race = Race(Wire(len(ids)), 10, 32, view.ids, uses_triton=options.mode != "plain")
    places = [NoiseKey(0, 0, 0, position) for position in range(5)]

    def verify():
        race.answer(Draws(Sampling(), runner.logits([Feed(0, (5,) * 5, 5)]), places, ids), 1)

    unread_embedding = 2 * len(ids) * options.shapes[name][1]
    size = footprint.weight_bytes - unread_embedding + context * footprint.token_bytes
    return seconds(verify, pick=statistics.median), size


def verification(options):
    limit = bandwidth(options)
    print(f"\nVerifying 5 tokens, against {limit / 1e9:.0f} GB/s")
    for name, context in [("small", 128), ("large", 128), ("small", 2000)]:
        time, size = verify_seconds(options, name, context)
        free_memory()
        print(
            f"  {name}, after {context} tokens: {1000 * time:.2f} ms, {size / time / limit:.0%}",
            flush=True,
        )


class Workload(NamedTuple):
    flags: list[str]
    peer_batches: list[int]


def workloads(options):
    few, many = (2, 64) if options.quick else (4, 256)
    return {
        "One sequence at a time": Workload([*job(options, few), "--batch-size", "1"], [1]),
        f"{many} prompts of uneven length": Workload(job(options, many), options.peer_batches),
    }


@torch.inference_mode()
def peer_speeds(options, workload, loaded, is_graphed):
    settings = settings_of(workload.flags)
    prompts, end = read_prompts(settings)
    # cuDNN's attention builds a plan for every new shape, so it suits only a static cache.
    torch.backends.cuda.enable_cudnn_sdp(is_graphed)
    for size in workload.peer_batches:
        models, length = loaded, len(prompts[-1][1]) + settings.max_new_tokens
        if is_graphed:
            models = [GraphedModel(one.model, size, -(-length // 16) * 16) for one in loaded]
        for name, draws_one_model in zip("GH" if is_graphed else "AB", (False, True), strict=True):
            loop = partial(ensemble_loop, models, end=end, draws_one_model=draws_one_model)
            brief = settings.model_copy(update={"max_new_tokens": 40 if is_graphed else 2})
            timed(partial(loop, settings=brief), prompts, size)  # This compiles and records.
            speed, _ = timed(partial(loop, settings=settings), prompts, size)
            yield f"{name}, batch {size}", speed
        for model in loaded:
            model.start()


def generation(options):
    """The peers load once, after our jobs, since one GPU may not hold both."""
    ours = {}
    for title, workload in workloads(options).items():
        print(f"\n{title}")
        for rate in options.acceptance:
            speed = ours[title, rate] = speed_of(simulated(workload.flags, rate))
            print(f"  ours at a simulated {rate}: {speed:.1f} tokens/s", flush=True)
    names = (folder(options, name) for name in ("small", "large"))
    loaded = [TransformersModel(name, "bfloat16", options.device) for name in names]
    # Compiling changes transformers' classes, so the plain loops come first.
    for is_graphed in (False,) if options.quick or options.tiny else (False, True):
        for title, workload in workloads(options).items():
            print(f"\n{title}")
            for name, speed in peer_speeds(options, workload, loaded, is_graphed):
                ratios = (f"{ours[title, r] / speed:.2f}× at {r}" for r in options.acceptance)
                print(f"  {name}: {speed:.1f} tokens/s; ours is {', '.join(ratios)}", flush=True)


def overhead(options):
    """One worker, so that no two forward passes overlap."""
    times = new_out()
    out = simulated([*job(options, 64, ["small"], 152_000), "--batch-size", "64"], 0.76, times)
    forward = sum(float(path.read_text()) for path in times.iterdir())
    rounds = read_table(out, "rounds")
    parts = ("broadcast", "gather", "verify", "record")
    bookkeeping = statistics.median(sum(rounds[f"{part}_seconds"] for part in parts))
    print(
        f"\nBatch 64, vocabulary 152,000: {1 - forward / rounds['seconds'].sum():.0%} is not "
        f"forward passes. Rank 0's bookkeeping takes {1000 * bookkeeping:.1f} "
        f"ms of a round that commits {statistics.median(rounds['committed_tokens']):.0f} tokens."
    )


def main():
    cases = {case.__name__: case for case in (verification, generation, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases)
    parser.add_argument("--mode", choices=["auto", "plain", "fused", "graphs"], default="auto")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--acceptance", nargs="+", type=float, default=[0.76, 0.49])
    parser.add_argument("--peer-batches", nargs="+", type=int, default=[64])
    parser.add_argument("--quick", action="store_true", help="the headline cases, on 1B and 3B")
    parser.add_argument("--tiny", action="store_true", help="small shapes, on the CPU")
    options = parser.parse_args()
    options.device = "cpu" if options.tiny else "cuda"
    options.shapes = (
        shapes.TINY if options.tiny else shapes.QUICK if options.quick else shapes.PAPER
    )
    try:
        choose_device(options.device)
    except InputError as error:
        parser.error(f"{error} --tiny checks the command on a CPU.")
    logging.disable_progress_bar()
    print("tiny shapes on the CPU" if options.tiny else torch.cuda.get_device_name(), options.mode)
    for case in options.cases or list(cases)[: 2 if options.quick else None]:
        cases[case](options)
        free_memory()


if __name__ == "__main__":
    main()
