"""A checkpoint's own files decide how text is split, also after its card has travelled."""

import json
import pickle
import random
import shutil

import families
import oracle
import pytest
import tiny
from runners import card_of
from tokenizers import Tokenizer, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card

PARTS = [*families.WORDS, " ", "\n\n", "1717", "Fox", "e\u0301", "<s>", "</s>", "<unk>", "<end>"]
TEXTS = ["".join(random.Random(seed).choices(PARTS, k=seed % 9)) for seed in range(100)]
TURNS = [{"role": "user", "content": "the 17 <end>"}, {"role": "assistant", "content": "fox"}]


def configured(folder, model_type="llama", **settings):
    """Adds a model's configuration, and these settings to the tokenizer's."""
    AutoConfig.for_model(model_type, vocab_size=310).save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    return str(folder)


def unusual_file(folder, tokenizer_class, model_type="llama"):
    """Writes a tokenizer.json with two steps that no class of transformers has."""
    tokenizer = tiny.byte_tokenizer(text=" ".join(families.sentences(50)))
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Lowercase()
    steps = [pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save_pretrained(folder)
    return configured(folder, model_type, tokenizer_class=tokenizer_class)


@pytest.mark.parametrize(
    ("tokenizer_class", "model_type"),
    [
        ("GPT2Tokenizer", "llama"),
        ("GPT2Tokenizer", "gpt2"),
        ("GPTNeoXTokenizer", "gpt_neox"),
        ("Qwen2Tokenizer", "qwen3"),
        ("GemmaTokenizer", "gemma"),
        ("TokenizersBackend", "qwen2"),
    ],
)
def test_the_file_decides_and_not_the_class(tmp_path, tokenizer_class, model_type):
    name = unusual_file(tmp_path / "first", tokenizer_class, model_type)
    file = Tokenizer.from_file(f"{name}/tokenizer.json")
    wanted = [file.encode(text).ids for text in TEXTS]
    assert "Digits" not in str(AutoTokenizer.from_pretrained(name).backend_tokenizer.pre_tokenizer)
    tokenizer = card_of(name).tokenizer
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = card_of(configured(tmp_path / "saved", model_type)).tokenizer
    for loaded in (tokenizer, saved, pickle.loads(pickle.dumps(tokenizer))):
        assert loaded(TEXTS)["input_ids"] == wanted and len(loaded) == file.get_vocab_size()
        assert loaded.decode(wanted) == file.decode_batch(wanted, skip_special_tokens=False)
    assert oracle.load_tokenizer(name)(TEXTS)["input_ids"] == wanted


def test_a_class_still_names_the_special_tokens(tmp_path):
    """GPT-2's own files do not say which token starts and ends a text."""
    backend = tiny.byte_tokenizer().backend_tokenizer
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = card_of(configured(tmp_path, "gpt2")).tokenizer
    assert tokenizer.bos_token_id == tokenizer.eos_token_id == 300


def with_many_settings(folder):
    templates = [
        {"name": "default", "template": "{{ image_token }}{{ eos_token }}" + tiny.TEMPLATE},
        {"name": "tool_use", "template": "{{ tools | tojson }}" + tiny.TEMPLATE},
    ]
    unusual_file(folder, "GPT2Tokenizer")
    (folder / "chat_template.jinja").unlink()
    settings = {"image_token": "<image>", "extra_special_tokens": ["<x>"], "padding_side": "left"}
    return configured(folder, chat_template=templates, split_special_tokens=True, **settings)


def with_pieces(folder):
    families.sentencepiece_tokenizer(folder)
    return configured(folder, chat_template=tiny.TEMPLATE, add_bos_token=True)


def with_merges(folder, tokenizer_class="GPT2Tokenizer", model_type="gpt2"):
    folder.mkdir()
    tiny.byte_tokenizer().backend_tokenizer.model.save(str(folder))
    settings = {"chat_template": tiny.TEMPLATE, "eos_token": "</s>", "unk_token": "<end>"}
    return configured(folder, model_type, tokenizer_class=tokenizer_class, **settings)


def in_python(folder):
    return with_merges(folder, "CTRLTokenizer", "ctrl")


def behaviour(tokenizer):
    tokens = tokenizer(TEXTS)["input_ids"]
    return [
        tokens,
        tokenizer.decode(tokens),
        tokenizer.decode(tokens, skip_special_tokens=True),
        [tokenizer.apply_chat_template(TURNS, tools)["input_ids"] for tools in (None, [{"a": 1}])],
        tokenizer.get_vocab(),
        tokenizer.added_tokens_decoder,
        tokenizer.special_tokens_map,
        tokenizer.all_special_ids,
        (tokenizer.name_or_path, tokenizer.padding_side),
    ]


@pytest.mark.parametrize("save", [with_many_settings, with_pieces, with_merges, in_python])
def test_a_card_is_rebuilt_from_json_alone(tmp_path, save):
    card = card_of(name := save(tmp_path / "model"))
    wanted, data = behaviour(card.tokenizer), card.to_json()
    if save is not with_many_settings:  # Without a tokenizer.json, the class does decide.
        assert wanted == behaviour(AutoTokenizer.from_pretrained(name))
    shutil.rmtree(name)
    assert json.loads(json.dumps(data)) == data
    rebuilt = Card.from_json(data)
    assert behaviour(rebuilt.tokenizer) == wanted
    assert vars(rebuilt) | {"tokenizer": None} == vars(card) | {"tokenizer": None}


def test_a_card_can_name_only_a_tokenizer_class(tmp_path):
    data = card_of(in_python(tmp_path / "model")).to_json()
    data["tokenizer"]["class"] = "AutoConfig"
    with pytest.raises(InputError, match="no tokenizer class 'AutoConfig'"):
        Card.from_json(data)
