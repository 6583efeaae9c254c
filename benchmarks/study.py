"""The figures of docs/study.md: python benchmarks/study.py DATA OUT [audit|quality|exact …]"""

import sys
from pathlib import Path

import numpy as np
import torch
from common import LARGE, MEDIUM, check_output, job_command, speed_of, summary_of, workload
from scipy import stats
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from specfed_mpi.merge import merge
from specfed_mpi.protocols.noise import Stream, exponential
from specfed_mpi.protocols.types import NoiseKey
from specfed_mpi.records.generations import read_generations
from specfed_mpi.records.metrics import read_table

SHARDS = 3
AUDIT = ["--protocol", "dense", "--audit-k", "32", "0.1%", "320", "1%", "10%", "100%"]
PROTOCOLS = {"dense": ["--protocol", "dense"], "exact": ["--gamma", "4"]} | {
    f"{protocol}-{k}": ["--protocol", protocol, "--uplink-k", k]
    for protocol in ("renormalize", "redistribute")
    for k in ("32", "320")
}


def audit(flags, out):
    for temperature in ("0.8", "1.0", "1.2"):
        # The audit needs q at each position, not a draft, and a batch is fastest without one.
        extra = [*AUDIT, "--gamma", "0", "--temperature", temperature]
        check_output(job_command([*flags, *extra], out / f"temperature-{temperature}"))


def quality(flags, out):
    """Shards give each protocol several timings, taken in turn, for an interval on its speed."""
    for shard in range(SHARDS):
        for name, extra in PROTOCOLS.items():
            check_output(
                job_command(
                    [*flags, *extra, "--shard", f"{shard}/{SHARDS}", "--out", "."], out / name
                )
            )
    for name in PROTOCOLS:
        merge(out / name)
        speeds = [speed_of(out / name / f"shard-{shard}") for shard in range(SHARDS)]
        margin = stats.t.ppf(0.975, SHARDS - 1) * stats.sem(speeds)
        print(f"{name}: {np.mean(speeds):.1f} ± {margin:.1f} tokens/s", flush=True)


@torch.inference_mode()
def exact(flags, out):
    """Holds the `exact` run to the argmax of dense distributions from plain transformers."""
    tokenizer, mismatches = PreTrainedTokenizerFast.from_pretrained(MEDIUM), 0
    models = [
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (MEDIUM, LARGE)
    ]
    for row in read_generations(out / "exact"):
        turn, tokens = [{"role": "user", "content": row["prompt"]}], row["token_ids"]
        inputs = (
            tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
            + tokens[:-1]
        )
        p = sum(
            m(torch.tensor([inputs]), logits_to_keep=len(tokens)).logits[0].softmax(-1)
            for m in models
        )
        places = [NoiseKey(0, row["index"], 0, position) for position in range(len(tokens))]
        best = (p / exponential(places, Stream.RACE, torch.arange(p.shape[1]))).argmax(-1)
        mismatches += (best != torch.tensor(tokens)).sum().item()
    positions = read_table(out / "exact", "positions")
    print(
        f"exact: {mismatches} mismatches, {positions['entries'].mean():.1f} entries each, "
        f"{(positions['asks'] == 1).mean():.1%} decided at once, "
        f"{summary_of(out / 'exact')}"
    )


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:3])
    flags = [*workload(data, "wmt14", 48), "--references", str(data / "newstest2014.de")]
    for part in (audit, quality, exact):
        if part.__name__ in sys.argv[3:] or not sys.argv[3:]:
            part(flags, out)
