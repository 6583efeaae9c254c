"""Our job beside its peers, in turn, on the same cores: python benchmarks/compare.py DATA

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
    settings_of,
    speed_of,
    summary_of,
    workload,
)
from transformers import AutoConfig, PreTrainedTokenizerFast

from specfed_mpi.records.generations import read_generations
from specfed_mpi.records.metrics import read_table

PAPER = ["--protocol", "redistribute", "--uplink-k", "320", "--uplink-dtype", "float16"]
# Each engine's fastest settings on a processor with AVX-512, by bits and by whether it is a batch.
BEST = {
    (16, False): {"C": "bfloat16", "F": "bfloat16"},
    (16, True): {"C": "bfloat16", "F": "bfloat16"},
    (8, False): {"C": "int8", "F": "int8,bfloat16=0,group=128"},
    (8, True): {"C": "int8", "F": "int8,bfloat16=0,group=128"},
}


def ours(flags, *extra):
    return speed_of(run_ours([*flags, *map(str, extra)]))


def prompts_of(options, name, usual):
    return workload(options.data, name, options.prompts or usual)


def race(options, title, ours, others, once=()):
    chosen = {name: run for name, run in others.items() if name in (options.peers or others)}
    contest(options, title, ours, chosen, once)


def in_both_types(options, flags):
    """The default, and ours in the peers' own arithmetic where that is another."""
    entrants = {"ours": partial(ours, flags)}
    if options.dtype != "float32":
        entrants[f"ours in {options.dtype}"] = partial(ours, flags, "--dtype", options.dtype)
    return entrants


def engines(flags, batch_size, bits):
    """The loops on llama.cpp and OpenVINO."""
    return {
        letter + loop: partial(peer, flags, letter + loop, dtype, batch_size)
        for letter, dtype in BEST[bits, batch_size > 1].items()
        for loop in ("", "B")
    }


def batch(options, name):
    flags = prompts_of(options, name, 32)
    peers = {x: partial(peer, flags, x, options.dtype, options.peer_batch) for x in "AB"}
    peers |= engines(flags, options.peer_batch, 16)
    slow = {"A in float32": partial(peer, flags, "A", "float32", 32)}
    race(options, f"{name}, a batch", in_both_types(options, flags), peers | slow, once=slow)


def single(options, name):
    flags = [*prompts_of(options, name, 4), "--batch-size", "1"]
    peers = {letter: partial(peer, flags, letter, options.dtype, 1) for letter in "AB"}
    peers |= engines(flags, 1, 16)
    race(options, f"{name}, one sequence at a time", {"ours": partial(ours, flags)}, peers)


def batch_int8(options, name):
    flags = prompts_of(options, name, 32)
    entrants = {"ours": partial(ours, flags, "--dtype", "int8")}
    race(options, f"{name}, a batch in 8 bits", entrants, engines(flags, options.peer_batch, 8))


def single_int8(options, name):
    flags = [*prompts_of(options, name, 4), "--batch-size", "1"]
    entrants = {"ours": partial(ours, flags, "--dtype", "int8")}
    race(options, f"{name}, one sequence at a time in 8 bits", entrants, engines(flags, 1, 8))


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


def needed_operations(flags, out):
    """Products for each distinct prompt prefix and each output token, and the head for outputs."""
    rows, total = list(read_generations(out)), 0
    for name in settings_of(flags).workers:
        config = AutoConfig.from_pretrained(name)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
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
    flags = prompts_of(options, name, 128)
    limit, out = script("limits.py")["float32 GFLOP/s"], run_ours(flags)
    rate = needed_operations(flags, out) / 1e9 / summary_of(out)["generation_seconds"]
    title = f"{name}, 128 prompts: {rate:.0f} needed GFLOP/s, {rate / limit:.0%} of {limit:.0f}"
    entrants = in_both_types(options, flags) | {"ours": partial(speed_of, out)}
    others = {
        "A": partial(peer, flags, "A", options.dtype, 64),
        "ours at batch 128": partial(ours, flags, "--gamma", 0, "--batch-size", 128),
    }
    race(options, title, entrants, others | engines(flags, 64, 16), once=entrants | others)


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
    every = (batch, single, batch_int8, single_int8, one_worker, auto, large, slow_link, start)
    cases = {case.__name__: case for case in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds newstest2014.en and gsm8k_test.jsonl")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--workloads", nargs="+", default=["wmt14", "gsm8k"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-batch", type=int, default=32, help="the peers' batch size")
    parser.add_argument("--prompts", type=int, help="instead of each case's own number")
    parser.add_argument("--peers", nargs="+", help="only these, such as F")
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
