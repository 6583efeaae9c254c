"""Library calls that arrive side by side: python benchmarks/calls.py DATA [CASE …]"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from common import MEDIUM, SMALL
from transformers import PreTrainedTokenizerFast

from specfed_mpi import Ensemble


def seconds_of(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def threads(ensemble, lines):
    """Seeded rows give both ways the same tokens. The ways take turns at going first."""

    def from_threads(rows):
        with ThreadPoolExecutor(len(rows)) as pool:
            list(pool.map(ensemble.generate, rows))

    ratios = []
    for repeat in range(4):
        rows = [
            {"prompt": f"Translate to German: {line}", "seed": 1} for line in lines[repeat::375][:8]
        ]
        ensemble.generate(rows)  # Both ways then find the same prompts in the cache.
        ways = [ensemble.generate, from_threads][:: 1 if repeat % 2 else -1]
        seconds = {way: seconds_of(way, rows) for way in ways}
        ratios.append(seconds[from_threads] / seconds[ensemble.generate])
        print(
            f"8 threads {seconds[from_threads]:.2f} s, one call {seconds[ensemble.generate]:.2f} s"
        )
    print(
        f"8 threads over one call: {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


def long_prompt(ensemble, lines):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMALL)
    long = tokenizer.decode(tokenizer.encode(" ".join(lines[:400]))[:4000])
    endless = {"max_new_tokens": 2000, "logit_bias": {tokenizer.eos_token_id: -100}}
    with ThreadPoolExecutor(1) as pool:
        pieces = ensemble.stream("Tell me a long story.", **endless)
        next(pieces)
        times, other = [time.perf_counter()], pool.submit(ensemble.generate, long, max_new_tokens=1)
        while not other.done():
            next(pieces)
            times.append(time.perf_counter())
        pieces.close()
    longest = max(later - earlier for earlier, later in pairwise(times))
    print(
        f"A prompt of 4,000 tokens took {times[-1] - times[0]:.1f} s; "
        f"a stream paused {longest:.1f} s at most"
    )


CASES = {"threads": threads, "long_prompt": long_prompt}

if __name__ == "__main__":
    lines = Path(sys.argv[1], "newstest2014.en").read_text().splitlines()
    with Ensemble(workers=[SMALL, MEDIUM], draft=SMALL, max_new_tokens=48) as ensemble:
        ensemble.generate("Hello")
        for case in sys.argv[2:] or CASES:
            CASES[case](ensemble, lines)
