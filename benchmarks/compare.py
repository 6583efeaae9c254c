"""Whole jobs in special cases, beside their peers: python benchmarks/compare.py DATA

Speeds are generated tokens per second, with prompt processing and without loading.
"""

import argparse
from functools import partial
from pathlib import Path

from common import (
    HERE,
    LARGE,
    MEDIUM,
    RUN,
    SMALL,
    check_output,
    contest,
    new_out,
    peer,
    run_ours,
    script,
    speed_of,
    summary_of,
    workload,
)

from specfed_mpi.records.metrics import read_table

PAPER = ["--protocol", "redistribute", "--uplink-k", "320", "--uplink-dtype", "float16"]


def ours(flags, *extra):
    return speed_of(run_ours([*flags, *map(str, extra)]))


def prompts_of(options, name, usual):
    return workload(options.data, name, options.prompts or usual)


def one_worker(options, name):
    flags = [
        *prompts_of(options, name, 4),
        "--batch-size",
        "1",
        "--workers",
        LARGE,
        "--draft",
        SMALL,
    ]
    title = f"{name}, one worker, one sequence at a time"
    peers = {"D": partial(peer, flags, "D", options.dtype, 1)}
    contest(options, title, {"ours": partial(ours, flags)}, peers)


def auto(options, name):
    for prompts, base, choices in [
        (4, ["--batch-size", "1"], [f"--gamma {gamma}" for gamma in (0, 2, 3, 4, 6)]),
        (32, [], ["--gamma 0", "--gamma 1", "--gamma 0 --batch-size 16"]),
    ]:
        flags = [*workload(options.data, name, prompts), *base]
        fixed = {choice: partial(ours, flags, *choice.split()) for choice in choices}
        title = f"{name}, {prompts} prompts {' '.join(base)}"
        contest(options, title, {"auto": partial(ours, flags)}, fixed)


def slow_link(options, name):
    flags = [
        *workload(options.data, name, 16),
        "--workers",
        SMALL,
        MEDIUM,
        "--draft",
        SMALL,
        "--batch-size",
        "16",
    ]

    def over(rate, *extra):
        out = new_out()
        links = check_output(
            [str(HERE / "slow_link.sh"), rate, "2", *RUN, *flags, *extra, "--out", str(out)]
        )
        on_links = sum(int(line.split()[-1]) for line in links.splitlines()[-2:])
        assert on_links > summary_of(out)["uplink_bytes"], "MPI bypassed the links"
        return speed_of(out)

    others = {
        "ours on an open link": partial(over, "open"),
        "E": partial(over, "1mbit", *PAPER),
        # Its fastest form: 16 bits, and no rejected position sent. Cut short, as it takes minutes.
        "dense": partial(
            over,
            "1mbit",
            *("--protocol", "dense", "--uplink-dtype", "float16"),
            *("--gamma", "0", "--max-new-tokens", "3"),
        ),
    }
    title = f"{name}, 1 Mbit/s per worker, batch 16"
    contest(options, title, {"ours": partial(over, "1mbit")}, others, once=("dense",))


def start(options, name):
    flags = [*workload(options.data, name, 1), "--max-new-tokens", "1"]
    print("\nSeconds from start to the first token")
    for _ in range(options.repeats):
        out = run_ours(flags)
        own = (
            summary_of(out)["load_seconds"] + read_table(out, "sequences")["first_token_seconds"][0]
        )
        other = script("peers.py", "A", options.dtype, 1, *flags)["since_start"]
        print(f"  ours {own:.1f}, A {other:.1f}: {own / other:.2f}×", flush=True)


def main():
    every = (one_worker, auto, slow_link, start)
    cases = {case.__name__: case for case in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds newstest2014.en and gsm8k_test.jsonl")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--workloads", nargs="+", default=["wmt14", "gsm8k"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prompts", type=int, help="instead of each case's own number")
    parser.add_argument("--skip", nargs="+", default=[], help="entrants, such as E")
    options = parser.parse_args()
    limits = script("limits.py")
    print(limits, flush=True)
    is_faster = limits["bfloat16 GFLOP/s"] > limits["float32 GFLOP/s, torch alone"]
    options.dtype = "bfloat16" if is_faster else "float32"
    for case in options.cases:
        for name in options.workloads:
            cases[case](options, name)


if __name__ == "__main__":
    main()
