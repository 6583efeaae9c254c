"""Our job beside its peers, in turn, on the same cores: python benchmarks/compare.py DATA

Speeds are generated tokens per second, with prompt processing and without loading.
"""

import argparse
import json
import statistics
import sys
from functools import partial
from pathlib import Path

from common import (
    LARGE,
    MEDIUM,
    RUN,
    SMALL,
    check_output,
    new_out,
    run_ours,
    settings_of,
    speed_of,
    summary_of,
    workload,
)
from transformers import AutoConfig, AutoTokenizer

from specfed_mpi.records.generations import read_generations
from specfed_mpi.records.metrics import read_table

HERE = Path(__file__).parent
PAPER = ["--protocol", "redistribute", "--uplink-k", "320", "--uplink-dtype", "float16"]


def script(name, *arguments):
    return json.loads(check_output([sys.executable, str(HERE / name), *map(str, arguments)]))


def ours(flags, *extra):
    return speed_of(run_ours([*flags, *map(str, extra)]))


def peer(flags, name, dtype, batch_size):
    return script("peers.py", name, dtype, batch_size, *flags)["speed"]


def contest(options, title, entrants, once=()):
    """The first entrant is ours. Those in `once` are too slow to repeat, and far behind."""
    entrants = {name: run for name, run in entrants.items() if name not in options.skip}
    speeds = {name: [] for name in entrants}
    for repeat in range(options.repeats):
        for name, run in entrants.items():
            if not repeat or name not in once:
                speeds[name].append(run())
    print(f"\n{title}")
    own = next(iter(speeds.values()))
    for name, values in speeds.items():
        ratios = [first / other for first, other in zip(own, values, strict=False)]
        print(
            f"  {name:28} {statistics.median(values):8.2f} tokens/s  ours is "
            f"{statistics.median(ratios):6.2f}× "
            f"({min(ratios):.2f}–{max(ratios):.2f}, n={len(ratios)})",
            flush=True,
        )


def batch(options, name):
    flags = workload(options.data, name, 32)
    entrants = {
        "ours": partial(ours, flags),
        f"A, {options.dtype}": partial(peer, flags, "A", options.dtype, options.peer_batch),
        f"B, {options.dtype}": partial(peer, flags, "B", options.dtype, options.peer_batch),
        "A in float32": partial(peer, flags, "A", "float32", 32),
    }
    entrants["C"] = partial(peer, flags, "C", "float16", 1)
    contest(options, f"{name}, 32 prompts", entrants, once=("A in float32", "C"))


def single(options, name):
    flags = [*workload(options.data, name, 4), "--batch-size", "1"]
    entrants = {"ours": partial(ours, flags)}
    entrants |= {letter: partial(peer, flags, letter, options.dtype, 1) for letter in "AB"}
    entrants["C"] = partial(peer, flags, "C", "float16", 1)
    contest(options, f"{name}, one sequence at a time", entrants)


def one_worker(options, name):
    flags = [
        *workload(options.data, name, 4),
        "--batch-size",
        "1",
        "--workers",
        LARGE,
        "--draft",
        SMALL,
    ]
    entrants = {"ours": partial(ours, flags), "D": partial(peer, flags, "D", options.dtype, 1)}
    contest(options, f"{name}, one worker, one sequence at a time", entrants)


def auto(options, name):
    for prompts, base, choices in [
        (4, ["--batch-size", "1"], [("--gamma", gamma) for gamma in (0, 2, 4)]),
        (32, [], [("--gamma", 0), ("--gamma", 1), ("--batch-size", 16)]),
    ]:
        flags = [*workload(options.data, name, prompts), *base]
        entrants = {"auto": partial(ours, flags)}
        entrants |= {
            f"{flag} {value}": partial(ours, flags, flag, value) for flag, value in choices
        }
        contest(options, f"{name}, {prompts} prompts {' '.join(base)}", entrants)


def needed_operations(flags, out):
    """Products for each distinct prompt prefix and each output token, and the head for outputs."""
    rows, total = list(read_generations(out)), 0
    for name in settings_of(flags).workers:
        config, tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        prefixes = set()
        for row in rows:
            turn = [{"role": "user", "content": row["prompt"]}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
            prefixes |= {tuple(prompt[:end]) for end in range(1, len(prompt) + 1)}
        width, outputs = config.hidden_size, sum(len(row["token_ids"]) for row in rows)
        keys = 2 * width * config.num_key_value_heads * config.head_dim
        layer = keys + width * (2 * width + 3 * config.intermediate_size)
        read_only = (len(prefixes) - len(rows)) * ((config.num_hidden_layers - 1) * layer + keys)
        total += 2 * (
            read_only + outputs * (config.num_hidden_layers * layer + width * config.vocab_size)
        )
    return total


def large(options, name):
    flags = workload(options.data, name, 128)
    limit, out = script("limits.py")["float32 GFLOP/s"], run_ours(flags)
    rate = needed_operations(flags, out) / 1e9 / summary_of(out)["generation_seconds"]
    entrants = {"ours": partial(speed_of, out), "A": partial(peer, flags, "A", options.dtype, 64)}
    contest(
        options,
        f"{name}, 128 prompts: {rate:.0f} needed GFLOP/s, {rate / limit:.0%} of {limit:.0f}",
        entrants,
        once=entrants,
    )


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

    entrants = {
        "ours": partial(over, "1mbit"),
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
    contest(options, f"{name}, 1 Mbit/s per worker, batch 16", entrants, once=("dense",))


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
    cases = {
        case.__name__: case for case in (batch, single, one_worker, auto, large, slow_link, start)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds newstest2014.en and gsm8k_test.jsonl")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--workloads", nargs="+", default=["wmt14", "gsm8k"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-batch", type=int, default=32, help="for A and B")
    parser.add_argument("--skip", nargs="+", default=[], help="entrants, such as C")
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
