"""Our ensemble beside its peers, on the same prompts: python benchmarks/versus.py DATA

All entrants stay loaded and take turns, and each run has new prompts. A speed is generated tokens
a second, with prompt processing. peers.py names the peers and their options.
"""

import argparse
import random
import statistics
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path

import torch
from common import LARGE, MEDIUM, SMALL, settings_of, workload
from paired import Entrant
from peers import ensemble_loop, load, read_prompts, timed

from specfed_mpi.prompts.selection import Selection


class Case:
    """WORKLOAD:PROMPTS:BATCH gives each run so many prompts, and so many of them at a time."""

    def __init__(self, text, options):
        self.title, (name, count, batch_size) = text, text.split(":")
        self.batch_size, count = int(batch_size), int(count)
        flags = workload(options.data, name, count * options.runs)
        flags += ["--max-new-tokens", str(options.new_tokens), "--workers", *options.workers]
        self.settings = settings = settings_of(flags)
        tokens, self.end = read_prompts(settings)
        self.length = len(tokens[-1][1]) + settings.max_new_tokens
        prompts = list(Selection(settings))
        self.runs = []  # A run has our rows, and the peers' tokens with the shortest first.
        for start in range(0, len(prompts), count):
            rows = {prompt.index: self._row(prompt) for prompt in prompts[start : start + count]}
            self.runs.append(([*rows.values()], [pair for pair in tokens if pair[0] in rows]))

    def _row(self, prompt):
        messages = prompt.conversation(self.settings).messages
        return {"messages": messages, "max_tokens": self.settings.max_new_tokens, "seed": 1}


def ours(entrant, case, run):
    rows, seconds, tokens = case.runs[run][0], 0, 0
    for start in range(0, len(rows), case.batch_size):
        taken, samples = entrant.generate(rows[start : start + case.batch_size])
        seconds, tokens = seconds + taken, tokens + sum(map(len, samples))
    return tokens / seconds


def theirs(models, draws_one_model, case, run):
    def steps(batch):
        return ensemble_loop(models, batch, case.settings, case.end, draws_one_model)

    return timed(steps, case.runs[run][1], case.batch_size)[0]


def show(case, speeds):
    (first, own), *_ = speeds.items()
    print(f"\n{case.title}: tokens/s, and {first} over each")
    for name, values in speeds.items():
        ratios = [mine / other for mine, other in zip(own, values, strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name:40} {statistics.median(values):7.2f}  {ratio}", flush=True)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds newstest2014.en and gsm8k_test.jsonl")
    parser.add_argument("--cases", nargs="+", default=["wmt14:2:1", "wmt14:32:32"])
    parser.add_argument("--ours", nargs="+", default=["auto"], help="values of --dtype")
    parser.add_argument("--peers", nargs="*", default=["B:float32"], help="such as CB:float16")
    parser.add_argument("--workers", nargs=2, default=[MEDIUM, LARGE])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=48)
    options = parser.parse_args()
    cases = [Case(text, options) for text in options.cases]
    warm_up = Case("stories:1:1", options)
    warm_up.settings.max_new_tokens = warm_up.runs[0][0][0]["max_tokens"] = 8
    random.seed(0)

    @cache
    def models(engine, dtype):
        room = max(case.batch_size for case in cases), max(c.length for c in [*cases, warm_up])
        return [load(engine, name, dtype, *room) for name in options.workers]

    with ExitStack() as stack:
        entrants = {}
        for dtype in options.ours:
            settings = {"workers": options.workers, "draft": SMALL, "dtype": dtype, "device": "cpu"}
            entrant = stack.enter_context(closing(Entrant(settings)))
            entrants[f"ours:{dtype}"] = partial(ours, entrant)
        for name in options.peers:
            peer, dtype = name.split(":")
            engine = peer.removesuffix("B") or "A"
            entrants[name] = partial(theirs, models(engine, dtype), peer.endswith("B"))
        for speed in entrants.values():
            speed(warm_up, 0)
        for case in cases:
            speeds = {name: [] for name in entrants}
            for run in range(options.runs):
                for name in list(entrants)[:: -1 if run % 2 else 1]:
                    speeds[name].append(entrants[name](case, run))
            show(case, speeds)


if __name__ == "__main__":
    main()
