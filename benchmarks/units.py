"""The byte unit: python benchmarks/units.py DATA [CASE …]"""

import asyncio
import inspect
import json
import random
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from common import contest, run_ours, speed_of, summary_of, workload
from long_output import long_output
from transformers import AutoModelForCausalLM
from union_peer import UnionEnsemble, load_tokenizer

from specfed_mpi import Ensemble
from specfed_mpi.records.metrics import read_table

FAMILIES = ["gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-360M"]
ONCE, THRICE = (SimpleNamespace(repeats=repeats, skip=[]) for repeats in (1, 3))


def lines(path, count):
    return random.Random(0).sample(path.read_text().splitlines(), count)


def samples(data):
    return {
        "English": lines(data / "newstest2014.en", 10),
        "German": lines(data / "newstest2014.de", 8),
        "maths": [json.loads(line)["answer"] for line in lines(data / "gsm8k_test.jsonl", 4)],
        "code": list(map(inspect.getsource, (random.Random.shuffle, inspect.cleandoc))),
        "emoji and Chinese": [
            "Happy new year 🎉🎉! 新年快乐。See you soon 👍",
            "今天天气很好 😀 我们去公园散步吧。The park (公园) opens at 9 ☀️",
            "Thanks ❤️ 谢谢你的帮助。这本书很有意思 📚",
        ],
    }


@torch.inference_mode()
def bits(data):
    """Each worker read as bytes, against plain transformers on its own tokens."""
    with Ensemble(workers=FAMILIES) as ensemble:
        scores = {kind: ensemble.score(texts) for kind, texts in samples(data).items()}
    for worker, name in enumerate(FAMILIES):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer, changes = load_tokenizer(name), []
        for kind, of_kind in scores.items():
            nats = 0.0
            for score in of_kind:
                tokens = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(score.text)]])
                nats += model(tokens, labels=tokens).loss.item() * (tokens.numel() - 1)
            change = -sum(score.worker_logprobs[worker] for score in of_kind) / nats - 1
            changes.append(f"{kind} {change:+.2%}")
        print(name, ", ".join(changes), flush=True)


def outside(data):
    """gpt2's next-byte probabilities beside those of genlm-bytes, which must be installed."""
    from genlm.backend import load_model_by_name
    from genlm.bytes import BeamParams, ByteBeamState

    text = lines(data / "newstest2014.en", 1)[0]
    with Ensemble(workers="gpt2", unit="byte") as ensemble:
        (score,) = ensemble.score([text], logprobs=256)

    async def distances():
        model = load_model_by_name("gpt2", backend="hf")
        state, found = await ByteBeamState.initial(model, BeamParams(K=16)), []
        for byte, entry in zip(text.encode(), score.logprobs, strict=True):
            theirs, ours = np.exp((await state.logp_next()).ps[:255]), np.zeros(256)
            for other in entry["top"]:
                ours[other["token_id"]] = np.exp(other["logprob"])
            found.append(abs(theirs / theirs.sum() - ours[:255] / ours[:255].sum()).sum() / 2)
            state = await (state.prune() << byte)
        await state.cleanup()
        return found

    found = asyncio.run(distances())
    print(
        f"Total variation over {len(found)} bytes: mean {np.mean(found):.4f}, most {max(found):.4f}"
    )


def traffic(out):
    summary, rounds = summary_of(out), read_table(out, "rounds")
    tokens, workers = summary["generated_tokens"], rounds["uplink_bytes"].shape[1]
    trips = rounds["batch_size"].sum() + summary["second_asks"]
    print(
        f"  ({summary['uplink_bytes'] / tokens / workers:.0f} bytes per token and worker; "
        f"a sequence takes {trips / tokens:.2f} rounds per token)",
        flush=True,
    )
    return out


def against_tokens(data):
    for prompts, batch_size in [(4, "1"), (32, "32")]:
        flags = [*workload(data, "wmt14", prompts), "--batch-size", batch_size]
        ours = {
            "bytes": lambda flags=flags: speed_of(traffic(run_ours([*flags, "--unit", "byte"])))
        }
        tokens = {"tokens": lambda flags=flags: speed_of(run_ours(flags))}
        contest(ONCE, f"WMT14, batch of {batch_size}", ours, tokens)


def families(data):
    """Speeds here are bytes of text per second. Each run has new prompts."""
    prompts = [" ".join(line.split()[:8]) for line in lines(data / "newstest2014.en", 102)]
    dtype = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
    peer, own_prompts, peer_prompts = UnionEnsemble(FAMILIES, dtype), iter(prompts), iter(prompts)

    def ours(count, size):
        texts, began, written = list(islice(own_prompts, count)), time.perf_counter(), []
        for start in range(0, count, size):
            written += ensemble.generate(texts[start : start + size], max_new_tokens=48)
        return sum(len(one.text.encode()) for one in written) / (time.perf_counter() - began)

    def theirs(count, size):
        return peer.bytes_per_second(list(islice(peer_prompts, count)), 48, size)

    with Ensemble(workers=FAMILIES, chat="off") as ensemble:
        for count, size in [(2, 1), (32, 32)]:
            entrant = {"ours": partial(ours, count, size)}
            other = {f"union loop in {dtype}": partial(theirs, count, size)}
            contest(THRICE, f"A batch of {size}", entrant, other, unit="bytes/s")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (bits, against_tokens, families, long_output, outside)}
    for name in sys.argv[2:] or cases:
        cases[name](Path(sys.argv[1]))
