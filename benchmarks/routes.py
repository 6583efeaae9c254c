"""Each route beside a plain transformers ensemble: python benchmarks/routes.py [TYPE ...]

Two workers of about 300M random parameters, stored in bfloat16 and run in float32 by both. Nothing
is guessed, since random models would make that meaningless. --check times the default models'
start, with and without the check of their routes.
"""

import argparse
import statistics
import time
from functools import partial

import shapes
from common import contest, patched, peer, run_ours, speed_of
from transformers.utils import logging

_BODY = {"hidden_size": 1024, "num_attention_heads": 16}
_DENSE = _BODY | {"num_hidden_layers": 20, "intermediate_size": 2816, "num_key_value_heads": 4}
_HYBRID = _DENSE | {"num_hidden_layers": 12, "intermediate_size": 3584, "head_dim": 128}
_HYBRID |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
# By model type: the route that it takes, and its shape.
MODELS = {
    "llama": ("short", _DENSE),
    "olmo3": ("paged", _DENSE),
    "gpt_oss": ("paged", _DENSE | {"intermediate_size": 384, "num_local_experts": 8}),
    "qwen3_5_text": ("paged", _HYBRID),
    "mamba2": ("paged", {"hidden_size": 1024, "num_hidden_layers": 32, "num_heads": 32}),
    "bloom": ("padded", {"hidden_size": 1024, "n_head": 16, "n_layer": 21}),
    "gpt_neox_japanese": ("unpadded", _BODY | {"num_hidden_layers": 21}),
    "minimax": ("own cache", _DENSE | {"intermediate_size": 640, "num_local_experts": 4}),
    "qwen4_text": ("own cache", _HYBRID | {"indexer_n_heads": 4, "indexer_head_dim": 128}),
}


def cost_of_the_check(repeats):
    """From the launch to the end of a job of one token."""
    skip = "from specfed_mpi.models.passes.proof import Proof; Proof.check = lambda *_: None"
    programs, times = {"with": patched(""), "without": patched(skip)}, {"with": [], "without": []}
    for _ in range(repeats):
        for name, program in programs.items():
            began = time.perf_counter()
            run_ours(["--prompt", "Hello", "--max-new-tokens", "1", "--device", "cpu"], program)
            times[name].append(time.perf_counter() - began)
    for name, values in times.items():
        spread = f"{min(values):.2f}–{max(values):.2f}"
        print(f"{name} the check: {statistics.median(values):.2f} s ({spread})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    if options.check:
        return cost_of_the_check(options.repeats)
    options.skip = []
    logging.disable_progress_bar()
    for model_type in options.types:
        route, shape = MODELS[model_type]
        folder = shapes.random_model(model_type, shape)
        for batch in options.batches:
            flags = [
                *("--workers", folder, folder, "--draft", "none", "--gamma", "0"),
                *("--prompts", shapes.prompts_file(batch, longest=40), "--max-new-tokens", "24"),
                *("--device", "cpu", "--dtype", "float32", "--batch-size", str(batch)),
            ]
            ours = {"ours": lambda flags=flags: speed_of(run_ours(flags))}
            plain = {"transformers": partial(peer, flags, "A", "float32", batch)}
            contest(options, f"{model_type} ({route}), batch {batch}", ours, plain)


if __name__ == "__main__":
    main()
