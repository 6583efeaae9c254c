"""The other ways to run the ensemble: python benchmarks/peers.py PEER DTYPE BATCH [run flags]

A: the plain transformers loop.  B: one drawn model per token.
C and F: A's loop on llama.cpp and on OpenVINO.  CB and FB: B's loop on those.
D: transformers' assisted generation, for one worker.  Prints one line of JSON.
An engine's options follow its type, as in int8,flash=0.
On a CPU, A, C and F sample with our noise, so in float32 they make the very tokens that we do.
"""

import json
import random
import sys
import time

import psutil
import torch
from common import settings_of
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from specfed_mpi.prompts.selection import Selection
from specfed_mpi.protocols.noise import Stream, exponential
from specfed_mpi.protocols.types import NoiseKey


class TransformersModel:
    def __init__(self, name, dtype, device="cpu"):
        options = {"dtype": getattr(torch, dtype), "device_map": device}
        self.model = AutoModelForCausalLM.from_pretrained(name, **options).eval()

    def start(self):
        self.cache, self.read = None, 0

    def probabilities(self, tokens, mask):
        """tokens and mask are [batch, length], padded on the left."""
        output = self.model(
            input_ids=tokens[:, self.read :],
            attention_mask=None if mask.all() else mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, self.read :],
            cache=self.cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self.cache, self.read = output.cache, tokens.shape[1]
        return output.logits[:, -1].float().softmax(-1)

    def keep(self, rows):
        if self.cache is not None:
            self.cache.batch_select_indices(rows)


def device_of(settings):
    return "cuda" if settings.device[0] == "cuda" else "cpu"


def noise_like(p, places):
    if p.is_cuda:  # torch's own is the faster there, and bfloat16 changes the tokens anyway
        return torch.empty_like(p).exponential_()
    return exponential(places, Stream.RACE, torch.arange(p.shape[1]))


def ensemble_loop(models, batch, settings, end, draws_one_model):
    """batch: (index, prompt tokens). Yields each step's tokens by index; finished rows leave."""
    indices, width = [index for index, _ in batch], max(len(prompt) for _, prompt in batch)
    tokens = torch.tensor([[end] * (width - len(prompt)) + prompt for _, prompt in batch])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for _, prompt in batch])
    tokens, mask = tokens.to(device_of(settings)), mask.to(device_of(settings))
    for model in models:
        model.start()
    for position in range(settings.max_new_tokens):
        if draws_one_model:
            p = random.choices(models, settings.weights)[0].probabilities(tokens, mask)
        else:
            p = sum(
                w * m.probabilities(tokens, mask)
                for w, m in zip(settings.weights, models, strict=True)
            )
        places = [NoiseKey(settings.seed, index, 0, position) for index in indices]
        chosen = (p / noise_like(p, places)).argmax(-1)
        yield dict(zip(indices, ([token] for token in chosen.tolist()), strict=True))
        rows = (chosen != end).nonzero()[:, 0]
        if not len(rows):
            return
        tokens = torch.cat([tokens, chosen[:, None]], 1)[rows]
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)[rows]
        if len(rows) < len(indices):
            indices = [indices[row] for row in rows.tolist()]
            for model in models:
                model.keep(rows)


def assisted(models, batch, settings):
    ((index, prompt),), (worker, draft) = batch, models
    output = worker.model.generate(
        torch.tensor([prompt]),
        assistant_model=draft.model,
        do_sample=True,
        top_k=0,
        max_new_tokens=settings.max_new_tokens,
    )
    yield {index: output[0, len(prompt) :].tolist()}


def load(peer, name, dtype, sequences, length):
    """Room for `sequences` of `length` tokens, where the engine must be told."""
    dtype, *pairs = dtype.split(",")
    options = {key: int(value) for key, value in (pair.split("=") for pair in pairs)}
    if peer.startswith("C"):
        from llama_peer import LlamaCppModel

        return LlamaCppModel(name, dtype, sequences, length, **options)
    if peer.startswith("F"):
        from openvino_peer import OpenVinoModel

        return OpenVinoModel(name, dtype, sequences, length, **options)
    return TransformersModel(name, dtype)


def read_prompts(settings):
    """Returns each prompt's index and tokens, the shortest first, and the end token."""
    # This class splits text as tokenizer.json says, and AutoTokenizer may not.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(settings.workers[0])

    def encode(prompt):
        messages = prompt.conversation(settings).messages
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    prompts = sorted(((p.index, encode(p)) for p in Selection(settings)), key=lambda p: len(p[1]))
    return prompts, tokenizer.eos_token_id


def timed(steps, prompts, batch_size):
    """Runs `steps` on each batch. Returns the tokens a second, and each prompt's tokens."""
    began, outputs = time.perf_counter(), {}
    for start in range(0, len(prompts), batch_size):
        for step in steps(prompts[start : start + batch_size]):
            for index, tokens in step.items():
                outputs.setdefault(index, []).extend(tokens)
    return sum(map(len, outputs.values())) / (time.perf_counter() - began), outputs


@torch.inference_mode()
def main(peer, dtype, batch_size, *flags):
    settings, batch_size = settings_of(list(flags)), int(batch_size)
    random.seed(settings.seed)
    torch.manual_seed(settings.seed)
    prompts, end = read_prompts(settings)
    room = min(batch_size, len(prompts)), len(prompts[-1][1]) + settings.max_new_tokens
    names = settings.workers + [settings.draft] * (peer == "D")
    models = [load(peer, name, dtype, *room) for name in names]

    def steps(batch):
        if peer == "D":
            return assisted(models, batch, settings)
        return ensemble_loop(models, batch, settings, end, peer.endswith("B"))

    if settings.max_new_tokens > 1:  # untimed, to page the weights in; not when timing the start
        for model in models:
            model.start()
            model.probabilities(tokens := torch.tensor([[5, 6]]), torch.ones_like(tokens))
    speed, outputs = timed(steps, prompts, batch_size)
    since_start = time.time() - psutil.Process().create_time()
    print(json.dumps({"speed": speed, "outputs": outputs, "since_start": since_start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
