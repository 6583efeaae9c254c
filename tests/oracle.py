"""The ensemble by its definition: plain transformers, no cache, nothing from specfed_mpi."""

import hashlib
import struct
from functools import cache

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer


def noise(seed, index, sample, position, ids):
    packed = struct.pack("<5Q", seed, index, sample, position, 0)
    key = np.frombuffer(hashlib.blake2b(packed, digest_size=8).digest(), "<u8")
    z = (np.asarray(ids, np.uint64) * np.uint64(0x9E3779B97F4A7C15)) ^ key
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return -np.log1p(-(((z ^ (z >> 31)) >> 24) + 0.5) / 2**40)


def load_tokenizer(name):
    """AutoTokenizer only names special tokens and templates. tokenizer.json splits the text."""
    named = AutoTokenizer.from_pretrained(name)
    path = transformers.utils.cached_file(
        name, "tokenizer.json", _raise_exceptions_for_missing_entries=False
    )
    if not path:
        return named
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=path)
    tokenizer.chat_template = named.chat_template
    for role in ("bos_token", "eos_token", "pad_token", "unk_token"):
        setattr(tokenizer, role, getattr(named, role))  # The constructor would add tokens.
    return tokenizer


@cache
def load(name):
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    return model.eval(), load_tokenizer(name)


def prompt_tokens(name, prompt):
    """A tuple is token ids already."""
    if isinstance(prompt, tuple):
        return list(prompt)
    tokenizer = load(name)[1]
    if not tokenizer.chat_template:
        return tokenizer.encode(prompt)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def logits(name, tokens):
    return load(name)[0](torch.tensor([tokens]), use_cache=False).logits[0]


def support(logits, temperature, top_k=None, top_p=None, min_p=None):
    scores = logits[None] / temperature
    for warper, value in [("TopK", top_k), ("TopP", top_p), ("MinP", min_p)]:
        if value:
            scores = getattr(transformers, f"{warper}LogitsWarper")(value)(None, scores)
    return scores[0].isfinite()


def penalised(row, prompt, output, repetition=1.0, presence=0.0, frequency=0.0, bias=None):
    row = row.clone()
    for token, amount in (bias or {}).items():
        row[int(token)] += amount
    if repetition != 1:
        seen = torch.tensor([prompt + output])
        row = transformers.RepetitionPenaltyLogitsProcessor(float(repetition))(seen, row[None])[0]
    for token in set(output):
        row[token] -= presence + frequency * output.count(token)
    return row


def distribution(
    name,
    prompt,
    continuation,
    temperature=1.0,
    on_models=False,
    ids=None,
    penalties=None,
    first=None,
    **filters,
):
    """One model's pᵢ over `ids`, which are all of the tokenizer's unless given.

    first: the tokens that the continuation may start with.
    """
    prompt, continuation = prompt_tokens(name, prompt), list(continuation)
    row = penalised(
        logits(name, prompt + continuation)[-1], prompt, continuation, **penalties or {}
    )
    if first and not continuation:
        row[[token for token in range(len(row)) if token not in first]] = -torch.inf
    known = len(load(name)[1])
    ids = range(known) if ids is None else ids
    row = torch.cat([row[:known], torch.tensor([-torch.inf])])[np.minimum(list(ids), known)]
    if temperature:
        row = row.masked_fill(~support(row, temperature, **filters), -torch.inf)
        row = row / temperature if on_models else row
    return row.double().softmax(-1).numpy()


def generate(
    workers, prompt, index, sample=0, *, limit, weights=None, seed=0, ends=(1,), **sampling
):
    weights = np.array(weights or [1] * len(workers))
    temperature = sampling.get("temperature", 1.0)
    exponent = 1.0 if temperature and sampling.get("on_models") else temperature
    tokens = []
    while len(tokens) < limit and not (tokens and tokens[-1] in ends):
        p = weights / weights.sum() @ [distribution(w, prompt, tokens, **sampling) for w in workers]
        ids = sampling.get("ids", range(len(p)))
        tokens.append(ids[np.argmax(p / noise(seed, index, sample, len(tokens), ids) ** exponent)])
    return tokens


def product(workers, prompts, continuation, weights, temperature=1.0, **options):
    """The normalised logarithms of Π pᵢ^wᵢ. prompts: by worker. The first worker alone filters."""
    filters = {name: options.pop(name, None) for name in ("top_k", "top_p", "min_p")}
    read = [
        (w, p, weight) for w, p, weight in zip(workers, prompts, weights, strict=True) if weight
    ]
    each = np.log([distribution(w, p, continuation, **options) for w, p, _ in read])
    total = np.array([weight for *_, weight in read]) @ each / sum(weights)
    total[~support(torch.tensor(each[0]), temperature or 1, **filters).numpy()] = -np.inf
    return total - np.logaddexp.reduce(total)


def generate_product(workers, prompts, index, sample=0, *, limit, weights, ends=(1,), **options):
    tokens, temperature = [], options.get("temperature", 1.0)
    while len(tokens) < limit and not (tokens and tokens[-1] in ends):
        logs = product(workers, prompts, tokens, weights, **options)
        race = np.log(noise(0, index, sample, len(tokens), range(len(logs))))
        tokens.append(int(np.argmax(logs - temperature * race)))
    return tokens


def logprobs(workers, prompt, tokens, weights=None):
    """The ensemble's [positions, V], and the workers' [workers, positions, V]."""
    each = [[distribution(w, prompt, tokens[:n]) for n in range(len(tokens))] for w in workers]
    return np.log(np.average(each, 0, weights)), np.log(each)


def compress(p, k, protocol):
    """The paper's p̂ᵢ and εᵢ."""
    top = np.argsort(-p, kind="stable")[:k]
    epsilon = 1 - p[top].sum()
    if protocol == "dense" or k == len(p):
        return p, 0.0
    rebuilt = np.full(len(p), epsilon / (len(p) - k) if protocol == "redistribute" else 0.0)
    rebuilt[top] = p[top] if protocol == "redistribute" else p[top] / (1 - epsilon)
    return rebuilt, epsilon
