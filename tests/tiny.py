"""Tiny random models and tokenizers, made on the spot."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from specfed_mpi.models.checkpoints.hub_kernels import forbid_hub_kernels

# Tests also call transformers and PEFT themselves, and must download no kernels either.
forbid_hub_kernels()

TEXT = "the quick brown fox jumps over the lazy dog and then she sells sea shells by the shore"
TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
OTHER_TEMPLATE = "<s>{% for m in messages %}{{ m.role }} says: {{ m.content }}</s>{% endfor %}"

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 = _WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 9}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


# By test id: the model type, and the options that make it awkward.
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-wide-heads": ("llama", {"head_dim": 80, "num_key_value_heads": 1, "hidden_size": 64}),
    "llama-gelu": ("llama", {"hidden_act": "gelu", "intermediate_size": 51}),
    "llama-linear-rope": ("llama", _rope("linear", factor=4.0)),
    "llama-dynamic-rope": ("llama", _rope("dynamic", factor=4.0)),
    "llama-3-rope": (
        "llama",
        _rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    ),
    "mistral": ("mistral", {"sliding_window": 40}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 9}),
    "qwen2": ("qwen2", _WINDOWS | {"use_sliding_window": True}),
    "qwen2-yarn": ("qwen2", _rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "qwen2_moe": (
        "qwen2_moe",
        _EXPERTS
        | _WINDOWS
        | {"num_experts": 4, "shared_expert_intermediate_size": 24, "use_sliding_window": True},
    ),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"num_experts": 4, "norm_topk_prob": True}),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma2": ("gemma2", _GEMMA3 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3_text": ("gemma3_text", _GEMMA3),
    "gemma3": ("gemma3", _GEMMA3),
    "phi": ("phi", {}),
    "phi3": ("phi3", {"sliding_window": 11}),
    "phi3-longrope": (
        "phi3",
        {"max_position_embeddings": 1024, "original_max_position_embeddings": 512}
        | _rope(
            "longrope",
            short_factor=[1.5] * 6,
            long_factor=[4.0] * 6,
            original_max_position_embeddings=512,
        ),
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": None}),
    "gpt_neox": ("gpt_neox", {"num_key_value_heads": None}),
    "opt": (
        "opt",
        {"ffn_dim": 40, "word_embed_proj_dim": 24, "init_std": 0.2, "num_key_value_heads": None},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", _WINDOWS),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.2},
    ),
    "smollm3": ("smollm3", _WINDOWS | {"no_rope_layers": [1, 0], "use_sliding_window": True}),
}


def _wrap(backend, template):
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def byte_tokenizer(template=TEMPLATE, text=TEXT):
    """300 ids: <s>, </s>, <end>, every byte, and a few merges."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text], trainer)
    return _wrap(backend, template)


def word_tokenizer(words="abcdef"):
    """Drops a text's leading space when decoding, as SentencePiece models do."""
    pieces = ["<s>", "</s>", *(f"▁{word}" for word in words)]
    backend = Tokenizer(models.WordLevel({p: n for n, p in enumerate(pieces)}, unk_token="▁a"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return _wrap(backend, None)


def build(family="llama", seed=0, nudge=0, **overrides):
    """Models with one seed and different nudges agree often, as a draft and its workers do."""
    model_type, options = FAMILIES[family]
    return of_type(model_type, seed, nudge, **options | overrides)


def of_type(model_type, seed=0, nudge=0, **options):
    """Builds a model of one of transformers' types. An option that is None keeps its default."""
    common = {
        "vocab_size": 300,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 0,
    }
    options = {k: v for k, v in (common | options).items() if v is not None}
    if model_type == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
        options = {"text_config": options, "vision_config": vision, "mm_tokens_per_image": 4}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **options))
    return nudge_weights(model, nudge)


@torch.no_grad()
def nudge_weights(model, nudge):
    torch.manual_seed(1000 + nudge)
    for parameter in model.parameters():  # biases and norms start out trivial
        parameter += 0.03 * torch.randn_like(parameter)
    return model.eval()


def save(folder, model, tokenizer=None, dtype=torch.float32, ends=None):
    if ends:
        model.generation_config.eos_token_id = ends
    model.to(dtype).save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def save_lora(folder, base, seed):
    """Saves a random adapter of the model in the folder `base`."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return str(folder)
