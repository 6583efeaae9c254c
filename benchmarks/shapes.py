"""Random models in the paper's shapes, and prompts for them."""

import random

import torch
from common import SCRATCH
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

# Layers, width, heads, and the feed-forward width.
PAPER = {"68M": (2, 768, 12, 3072), "7B": (32, 4096, 32, 11008), "13B": (40, 5120, 40, 13824)}
TINY = {"68M": (1, 32, 2, 32), "7B": (2, 64, 2, 64), "13B": (3, 64, 2, 64)}


def _tokenizer(vocabulary):
    words = ["<s>", "</s>", *(f"w{number}" for number in range(2, vocabulary))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "<s> {{ messages[0].content }}"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def model_folder(shape, vocabulary, device):
    """Every model gives a nearly flat distribution, so the shared noise alone picks each token.

    The output is thus known beforehand, however bfloat16 rounds.
    """
    folder = SCRATCH / "-".join(map(str, ["llama", *shape, vocabulary]))
    if not (folder / "tokenizer.json").exists():
        layers, width, heads, inner = shape
        config = LlamaConfig(
            vocab_size=vocabulary,
            num_hidden_layers=layers,
            hidden_size=width,
            num_attention_heads=heads,
            intermediate_size=inner,
            bos_token_id=0,
            eos_token_id=1,
        )
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.lm_head.weight.data.normal_(std=1e-6)  # not zeros, which multiply faster
        model.save_pretrained(folder, max_shard_size="5GB")
        del model
        torch.cuda.empty_cache()
        _tokenizer(vocabulary).save_pretrained(folder)
    return str(folder)


def prompts_file(count, vocabulary=32_000):
    """Of 16 to 256 tokens."""
    draw, path = random.Random(0), SCRATCH / f"words-{count}-{vocabulary}.txt"
    lines = (draw.choices(range(2, vocabulary), k=draw.randint(15, 255)) for _ in range(count))
    path.write_text("".join(" ".join(f"w{id_}" for id_ in line) + "\n" for line in lines))
    return str(path)
