"""Scoring, products and --with-members: python benchmarks/research.py DATA"""

import argparse
import json
import random
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from common import LARGE, MEDIUM, SMALL, contest, run_ours, speed_of, summary_of, workload
from lm_eval.models.huggingface import HFLM

from specfed_mpi.library.harness_model import HarnessModel


def translations(data):
    sides = ((data / f"newstest2014.{side}").read_text().splitlines() for side in ("en", "de"))
    pairs = random.Random(0).sample(list(zip(*sides, strict=True)), 24)
    return [(f"English: {english}\nGerman:", f" {german}") for english, german in pairs]


def four_choices(data):
    """Letters as answers and fresh examples for each question, which suits the harness best."""
    draw = random.Random(0)
    rows = map(json.loads, (data / "gsm8k_test.jsonl").read_text().splitlines())
    shown = []
    for row in draw.sample(list(rows), 18):
        right, letter = int(row["answer"].split("#### ")[1].replace(",", "")), draw.randrange(4)
        options = "".join(f"\n{'ABCD'[n]}. {right + n - letter}" for n in range(4))
        shown.append((f"{row['question']}{options}\nAnswer:", f" {'ABCD'[letter]}"))
    prompts = (
        "\n\n".join([*map("".join, shown[start : start + 5]), shown[start + 5][0]])
        for start in range(0, len(shown), 6)
    )
    return [(prompt, f" {letter}") for prompt in prompts for letter in "ABCD"]


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def scoring(options):
    ours = HarnessModel()
    members = [HFLM(pretrained=name, device="cpu", dtype="float32") for name in (MEDIUM, LARGE)]
    for model in (ours, *members):  # untimed, to page the weights in
        model.loglikelihood([SimpleNamespace(args=("Hello", " there"))])
    for make, batch_sizes in [(translations, (1, 4, 24)), (four_choices, (1, 3))]:
        requests = [SimpleNamespace(args=pair) for pair in make(options.data)]
        scores, seconds = timed(ours.loglikelihood, requests)
        print(f"\n{make.__name__}: ours {seconds:.1f} s")
        for size in batch_sizes:
            for member in members:
                member.batch_size_per_gpu = size
            theirs, each = zip(*(timed(m.loglikelihood, requests) for m in members), strict=True)
            print(
                f"  hf at batch {size}: {sum(each):.1f} s, {sum(each) / seconds:.2f}×", flush=True
            )
        if make is four_choices:  # of one token each, so the mean follows from the members'
            means = np.log(np.exp(np.array(theirs)[..., 0]).mean(0))
            print(f"  greatest difference: {abs(means - np.array(scores)[:, 0]).max():.1e} nats")


def products(options):
    rules = {
        "product": ["--combine", "product"],
        "contrast": ["--combine", "product", "--weights", "1.5", "-0.5", "--min-p", "0.1"],
    }
    for prompts, batch_size in [(4, 1), (32, 32)]:
        flags = [*workload(options.data, "wmt14", prompts), "--batch-size", str(batch_size)]
        flags += ["--workers", LARGE, MEDIUM, "--draft", SMALL]
        summaries = {}

        def speed(name, flags=flags, summaries=summaries):
            summaries[name] = summary_of(out := run_ours([*flags, *rules.get(name, [])]))
            return speed_of(out)

        entrants = {name: partial(speed, name) for name in rules}
        contest(options, f"Batch {batch_size}", entrants, {"mean": partial(speed, "mean")})
        for name, summary in summaries.items():
            size = summary["uplink_bytes"] / summary["scored_positions"]
            asks = summary["second_asks"] / summary["generated_tokens"]
            print(f"  {name}: {size:.0f} bytes a position and worker, {asks:.2f} second asks")


def members(options):
    flags = workload(options.data, "wmt14", 16)
    together = timed(run_ours, [*flags, "--with-members"])[1]
    alone = (["--workers", name, "--draft", SMALL] for name in (MEDIUM, LARGE))
    apart = sum(timed(run_ours, [*flags, *extra])[1] for extra in ([], *alone))
    print(f"\n--with-members {together:.1f} s, three jobs {apart:.1f} s: {together / apart:.2f}")


def main():
    cases = {case.__name__: case for case in (products, members, scoring)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds newstest2014.* and gsm8k_test.jsonl")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    options.skip = []
    for case in options.cases:
        cases[case](options)


if __name__ == "__main__":
    main()
