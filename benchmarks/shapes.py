"""Random models, among them the paper's shapes, and prompts for them."""

import random

import torch
from common import SCRATCH
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

# Layers, width, heads, and the feed-forward width. The paper's are LLaMA-68M, 7B and 13B.
PAPER = {
    "draft": (2, 768, 12, 3072),
    "small": (32, 4096, 32, 11008),
    "large": (40, 5120, 40, 13824),
}
QUICK = PAPER | {"small": (20, 2048, 16, 5632), "large": (24, 3072, 24, 8192)}
TINY = {"draft": (1, 32, 2, 32), "small": (2, 64, 2, 64), "large": (3, 64, 2, 64)}


def _tokenizer(vocabulary):
    words = ["<s>", "</s>", *(f"w{number}" for number in range(2, vocabulary))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "<s> {{ messages[0].content }}"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def random_model(model_type, shape, vocabulary=32_000, device="cpu"):
    """Every model gives a nearly flat distribution, so the shared noise alone picks each token.

    The output is thus known beforehand, however bfloat16 rounds.
    """
    folder = SCRATCH / "-".join(map(str, [model_type, *shape.values(), vocabulary]))
    if not (folder / "tokenizer.json").exists():
        tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
        options = shape | tokens | {"vocab_size": vocabulary, "tie_word_embeddings": False}
        with torch.device(device):
            config = AutoConfig.for_model(model_type, **options)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # Not zeros, which multiply faster.
        model.get_output_embeddings().weight.data.normal_(std=1e-6)
        model.save_pretrained(folder, max_shard_size="5GB")
        print(f"  (made a {model_type} of {model.num_parameters() / 1e6:,.0f}M)", flush=True)
        del model
        torch.cuda.empty_cache()
        _tokenizer(vocabulary).save_pretrained(folder)
    return str(folder)


def model_folder(shape, vocabulary, device):
    names = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"
    return random_model("llama", dict(zip(names, shape, strict=True)), vocabulary, device)


def prompts_file(count, vocabulary=32_000, longest=256):
    """Of 16 tokens or more."""
    draw, path = random.Random(0), SCRATCH / f"words-{count}-{vocabulary}-{longest}.txt"
    words = range(2, vocabulary)
    lines = (draw.choices(words, k=draw.randint(15, longest - 1)) for _ in range(count))
    path.write_text("".join(" ".join(f"w{id_}" for id_ in line) + "\n" for line in lines))
    return str(path)
