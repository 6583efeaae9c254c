"""How far each engine's next-token distributions are from plain transformers' in float32.

python benchmarks/divergence.py DATA [ENGINE:DTYPE ...], where ENGINE is `ours`, or a peer's letter.
Prints the mean KL divergence over the reference answers of WMT14 and GSM8K.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

import torch
from common import LARGE, MEDIUM
from limits import runner_of
from peers import load
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from specfed_mpi.models.passes.runner import Feed

LONGEST = 512


def texts(data, tokenizer):
    """(prompt, answer) as tokens"""
    english, german = ((data / f"newstest2014.{x}").read_text().split("\n") for x in ("en", "de"))
    pairs = [(f"Translate to German: {english[n]}", german[n]) for n in range(0, 3000, 200)]
    with (data / "gsm8k_test.jsonl").open() as lines:
        pairs += [(row["question"], row["answer"]) for row in map(json.loads, islice(lines, 6))]
    for question, answer in pairs:
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        else:
            prompt = tokenizer.encode(f"{question}\n")
        yield prompt, tokenizer.encode(answer, add_special_tokens=False)


def plain(name, pairs):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt, answer in pairs:
        yield model(torch.tensor([prompt + answer]), logits_to_keep=len(answer) + 1).logits[0]


def ours(name, pairs, dtype):
    runner = runner_of(name, dtype, blocks=LONGEST // 32 + 2)
    for prompt, answer in pairs:
        runner.clear()
        runner.cache.admit(0, prompt)
        yield runner.logits([Feed(0, tuple(answer), len(answer) + 1)])


def peer(name, pairs, dtype, letter):
    model = load(letter, name, dtype, 1, LONGEST)
    for prompt, answer in pairs:
        model.cut(0, 0)
        yield torch.tensor(model.read([(0, 0, prompt + answer)], len(answer) + 1))


def log_probabilities(logits, tokens):
    """A head may be padded beyond the tokenizer's tokens."""
    return torch.cat(list(logits))[:, :tokens].double().log_softmax(-1)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("engines", nargs="*", default=["ours:int16", "ours:int8"])
    parser.add_argument("--models", nargs="+", default=[MEDIUM, LARGE])
    parser.add_argument("--every", type=int, default=1, help="takes one text in so many")
    options = parser.parse_args()
    for name in options.models:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
        pairs = list(texts(options.data, tokenizer))[:: options.every]
        truth = log_probabilities(plain(name, pairs), len(tokenizer))
        print(f"{name}, {len(truth)} positions", flush=True)
        for engine in options.engines:
            who, dtype = engine.split(":")
            logits = ours(name, pairs, dtype) if who == "ours" else peer(name, pairs, dtype, who)
            logs = log_probabilities(logits, len(tokenizer))
            divergence = (truth.exp() * (truth - logs)).sum(-1)
            error = divergence.std() / len(divergence) ** 0.5
            same = (truth.argmax(-1) == logs.argmax(-1)).float().mean()
            line = f"{divergence.mean():.2e} ± {error:.1e} nats, same best token {same:.1%}"
            print(f"  {engine:28} {line}", flush=True)


if __name__ == "__main__":
    main()
