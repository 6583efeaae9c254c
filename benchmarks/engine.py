"""The engine on awkward workloads: python benchmarks/engine.py DATA"""

import argparse
import json
import statistics
import time
from functools import partial
from pathlib import Path

import shapes
from common import (
    MEDIUM,
    SCRATCH,
    SMALL,
    contest,
    new_out,
    peer,
    run_ours,
    speed_of,
    summary_of,
    workload,
)
from transformers import PreTrainedTokenizerFast

from specfed_mpi import Ensemble
from specfed_mpi.records.generations import read_generations
from specfed_mpi.records.metrics import read_table

SMALL_PAIR = ["--workers", SMALL, MEDIUM]


def ours(*flags):
    return speed_of(run_ours(list(map(str, flags))))


def high_limit(options):
    flags = [*workload(options.data, "wmt14", 96), *SMALL_PAIR, "--cache-tokens", "8192"]
    flags += ["--stop", ".", ",", r"\n"]
    out = run_ours([*flags, "--max-new-tokens", "4000"])
    longest = max(len(row["token_ids"]) for row in read_generations(out))
    entrants = {f"limit {n}": partial(ours, *flags, "--max-new-tokens", n) for n in (4000, longest)}
    first, second = ({name: run} for name, run in entrants.items())
    contest(options, "Short answers in a cache of 8,192", first, second)


def prefixes(options):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMALL)
    lines = (options.data / "newstest2014.en").read_text().splitlines()
    texts = (" ".join(lines[200 * n : 200 * n + 200]) for n in range(8))
    starts = [tokenizer.decode(tokenizer.encode(text)[:2000]) for text in texts]
    prompts = [f"{starts[n % 8]}\n\nRewrite this: {lines[2000 + n]}" for n in range(64)]
    print("\n64 prompts over eight prefixes of 2,000 tokens")
    for name, order in [("interleaved", prompts), ("grouped", sorted(prompts))]:
        (path := new_out() / "prompts.json").write_text(json.dumps(order))
        out = run_ours(["--prompts", str(path), *SMALL_PAIR, "--max-new-tokens", "32"])
        rounds = read_table(out, "rounds")
        print(
            f"  {name}: {summary_of(out)['generation_seconds']:.1f} s, "
            f"a batch of up to {rounds['batch_size'].max()}",
            flush=True,
        )


def toy_workers(vocabulary):
    return [
        "--workers",
        *(shapes.model_folder(shapes.TINY[n], vocabulary, "cpu") for n in ("small", "large")),
    ]


def samples(options):
    print("\nSamples of one prompt in one batch, on toy models")
    flags = [*toy_workers(32_000), "--prompt", " ".join(["w5 w6"] * 100), "--max-new-tokens", "8"]
    for count in (256, 1024, 4096):
        speed = ours(*flags, "--samples", count, "--batch-size", count)
        print(f"  {count}: {1e6 / speed:.0f} µs a token", flush=True)


def toy(options):
    for vocabulary in (300, 32_000):
        prompts = shapes.prompts_file(256, vocabulary)
        flags = [*toy_workers(vocabulary), "--prompts", prompts, "--max-new-tokens", "128"]
        peers = {f"A, batch {n}": partial(peer, flags, "A", "float32", n) for n in (32, 64, 256)}
        contest(
            options, f"Toy models of {vocabulary} tokens", {"ours": partial(ours, *flags)}, peers
        )


def logprobs(options):
    for batch_size in options.batch_sizes:
        flags = [
            *workload(options.data, "wmt14", max(batch_size, 4)),
            "--batch-size",
            str(batch_size),
        ]
        summaries = []

        def speed(flags=flags, summaries=summaries):
            summaries.append(summary_of(out := run_ours([*flags, "--logprobs", "5"])))
            return speed_of(out)

        contest(
            options, f"Batch {batch_size}", {"--logprobs 5": speed}, {"none": partial(ours, *flags)}
        )
        size = summaries[0]["uplink_bytes"] / summaries[0]["scored_positions"]
        print(f"  {size:.0f} bytes per position and worker")


def second_call(options):
    with Ensemble() as ensemble:
        ensemble.generate("Hello", max_new_tokens=4)
        beyond, plain = [], []
        for number in range(7):
            time.sleep(6)  # long enough for the ranks to doze
            prompt, out = f"What is {number} plus 3?", new_out()
            began = time.perf_counter()
            ensemble.generate(prompt, max_new_tokens=1, out=out)
            seconds, rounds = time.perf_counter() - began, read_table(out, "rounds")
            beyond.append(seconds - rounds["compute_seconds"].sum() - rounds["draft_seconds"].sum())
    workers = toy_workers(32_000)[1:]
    with Ensemble(workers=workers) as ensemble:
        for _ in range(8):
            time.sleep(6)
            began = time.perf_counter()
            ensemble.generate("w5 w6", max_new_tokens=1)
            plain.append(time.perf_counter() - began)
    print("\nA later call with one short prompt, after a pause: median and most")
    for title, values in [("recorded, beyond the passes", beyond), ("toy models, all", plain[1:])]:
        print(f"  {title}: {1000 * statistics.median(values):.0f} ms, {1000 * max(values):.0f} ms")


def main():
    cases = (high_limit, prefixes, samples, toy, logprobs, second_call)
    cases = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds newstest2014.en and gsm8k_test.jsonl")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    options.skip = []
    SCRATCH.mkdir(exist_ok=True)
    for case in options.cases:
        cases[case](options)


if __name__ == "__main__":
    main()
