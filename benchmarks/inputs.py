"""Each input format and model family, small and large: python benchmarks/inputs.py"""

import sys
import tempfile
import time
from pathlib import Path

import datasets
import pandas as pd
import torch
from transformers.utils import logging

from specfed_mpi.errors import InputError
from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.models.text.vocabulary import Vocabulary
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.settings import Settings

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import tiny

FAMILIES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma2",
    "gemma3_text",
    "phi3",
    "gpt2",
    "gpt_neox",
    "opt",
]


def seconds(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def formats(folder):
    table = pd.DataFrame(
        {"prompt": [f"Sentence number {n}, of ordinary length for a line." for n in range(10**6)]}
    )
    (folder / "p.txt").write_text("\n".join(table["prompt"]))
    table.to_json(folder / "p.jsonl", orient="records", lines=True)
    table.to_json(folder / "p.jsonl.gz", orient="records", lines=True)
    table.to_json(folder / "p.json", orient="records")
    table.to_csv(folder / "p.csv")
    table.to_csv(folder / "p.tsv", sep="\t")
    table.to_parquet(folder / "p.parquet")
    datasets.Dataset.from_pandas(table).save_to_disk(folder / "saved")
    for path in sorted(folder.iterdir()):
        source = {"dataset" if path.is_dir() else "prompts": str(path)}
        few, every = (seconds(Selection, Settings(**source, limit=limit)) for limit in (10, None))
        print(
            f"{path.name}: {few:.3f} s for 10 of a million rows, {every:.1f} s for all", flush=True
        )
    (folder / "line.txt").write_bytes(b"x" * 2**30)
    began = time.perf_counter()
    try:
        Selection(Settings(prompts=str(folder / "line.txt")))
    except InputError:
        print(f"a 1 GB line is refused in {time.perf_counter() - began:.2f} s")


def families(folder):
    shape = {
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "initializer_range": 0.02,
        "max_position_embeddings": 2048,
    }
    for family in FAMILIES:
        own = {
            "head_dim": 64,
            "sliding_window": 512,
            "moe_intermediate_size": 2048,
            "ffn_dim": 4096,
            "word_embed_proj_dim": 1024,
            "layer_types": ["sliding_attention", "full_attention"] * 4,
        }
        own = {name: value for name, value in own.items() if name in tiny.FAMILIES[family][1]}
        weights = tiny.build(family, **shape, **own, intermediate_size=4096, num_hidden_layers=8)
        model = LocalModel(ModelSpec(tiny.save(folder / family, weights, dtype=torch.bfloat16)))
        size = model.fetch().weight_bytes / 2e6
        runner = model.load(Vocabulary([model.card]).worker_view(0), 64)
        runner.cache.admit(0, [5] * 64)
        runner.cache.admit(1, [3 + n % 290 for n in range(1024)])
        step = min(seconds(runner.logits, [Feed(0, 0, [5], 1)]) for _ in range(10))
        prompt = seconds(runner.logits, [Feed(1, 0, [], 1)])
        print(
            f"{family} ({size:.0f}M): {1000 * step:.1f} ms a step, {prompt:.2f} s for 1,024 tokens",
            flush=True,
        )


if __name__ == "__main__":
    logging.disable_progress_bar()
    datasets.disable_progress_bars()
    for part in (formats, families):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
