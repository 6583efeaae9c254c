"""Runs a tiny model of every text decoder in transformers: python tests/architectures.py [TYPE ...]

Each is saved and loaded, and then held to transformers' uncached logits twice: its runner on ragged
batches that roll back and branch, and the greedy output of a job with a draft and a batch.
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

from specfed_mpi.system.launch import prepare_environment

prepare_environment()

import oracle
import shrink
import tiny
import torch
from mpi_jobs import World
from runners import exercise, loaded, runner_of
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils import logging

from specfed_mpi.errors import InputError, cause_of

# The rule: a type is left out if transformers, as installed, cannot predict text from text with it.
LEFT_OUT = {
    "gemma3n": "its image layers need timm; gemma3n_text is its decoder",
    "musicgen": "it decodes audio",
    "musicgen_melody": "it decodes audio",
    "gemma4_assistant": "it needs another model's hidden states",
    "gemma4_unified_assistant": "it needs another model's hidden states",
}
PROMPTS = ["the fox", "she sells sea shells by the shore " * 3, "the fox jumps over"]
NEW_TOKENS = 16


def save(model_type, folder, dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = shrink.config_of(model_type)
    is_whole = config.sub_configs and model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    model = (AutoModelForImageTextToText if is_whole else AutoModelForCausalLM).from_config(config)
    tiny.nudge_weights(model, 0)
    model.generation_config.eos_token_id = 1
    for parameter in model.parameters():  # buffers stay float32, as they do in real checkpoints
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return str(folder)


def check_job(world, name):
    """It drafts for itself in 8 bits, so some guesses are right and some are wrong."""
    flags = {"temperature": 0, "gamma": 3, "max_new_tokens": NEW_TOKENS, "device": "cpu"}
    run = world.run(workers=name, draft=name, prompt=PROMPTS, **flags)
    for prompt, tokens in zip(PROMPTS, run.tokens, strict=True):
        logits = oracle.logits(name, [*oracle.prompt_tokens(name, prompt), *tokens[:-1]])
        logits = logits[-len(tokens) :, :300]
        gaps = logits.amax(1) - logits[range(len(tokens)), tokens]
        assert gaps.max() < 1e-4, f"a greedy token is {gaps.max():.4f} below the best"


def verdict(model_type, folder, world):
    try:
        name = save(model_type, folder)
        oracle.logits(name, list(range(3, 100)))
    except Exception as error:
        return "unbuilt", cause_of(error)
    try:
        model, footprint = loaded(name)
    except InputError as error:
        return "refused", str(error).removeprefix(name)
    try:
        exercise(runner_of(model), partial(oracle.logits, name), tolerance=1e-3, rounds=6)
        if world:
            check_job(world, name)
    except Exception as error:
        return "WRONG", f"{model.route.name}: {cause_of(error)}"
    return model.route.name, "".join(note.partition("its check: ")[2] for note in footprint.notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--no-jobs", action="store_true", help="check only the runners")
    options, counts = parser.parse_args(), Counter()
    logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    for model_type in options.types:
        outcome, reason = "left out", LEFT_OUT.get(model_type)
        if not reason:
            with tempfile.TemporaryDirectory() as folder:
                world = None if options.no_jobs else World(Path(folder))
                outcome, reason = verdict(model_type, Path(folder, "model"), world)
            oracle.load.cache_clear()
        counts[outcome] += 1
        print(f"{model_type:26} {outcome:10} {reason[:200]}", flush=True)
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.most_common()))
    return bool(counts["WRONG"] or counts["unbuilt"])


if __name__ == "__main__":
    sys.exit(main())
