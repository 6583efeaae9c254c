"""What transformers loads, we load; and a generation ends where the model ends its turn."""

import io
import json
import logging
import shutil

import oracle
import pytest
import sentencepiece
import tiny
import torch
from runners import card_of, exercise, load
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from specfed_mpi.errors import InputError
from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.models.spec import ModelSpec

TURNS = "{% for m in messages %}{{ m.content }}END{% endfor %}"
ROLES = (
    "{% for m in messages %}{% if m.role == 'user' %}<end>{% endif %}{{ m.content }}{% endfor %}"
)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("template", "eos", "ends"),
    [
        (None, "<end>", {1, 2}),
        (TURNS.replace("END", " <end>\n"), "</s>", {1, 2}),
        (ROLES, "</s>", {1, 2}),
        (TURNS.replace("END", "\nUser: <end>"), "</s>", {1}),
        ("{{ raise_exception('no') }}", "</s>", {1}),
    ],
)
def test_end_tokens_of_the_tokenizer_and_the_template(tmp_path, template, eos, ends):
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.eos_token = eos
    assert card_of(tiny.save(tmp_path, tiny.build(), tokenizer)).end_tokens == ends


def test_the_turns_end_stops_it_and_unused_sampling_settings_are_named_once(world, tmp_path):
    name = tiny.save(tmp_path, tiny.build(), tiny.byte_tokenizer(TURNS.replace("END", "<end>")))
    edit_json(tmp_path / "generation_config.json", do_sample=True, temperature=0.6, top_k=20)
    run = world.run(workers=[name, name], prompt="a", logit_bias={2: 100}, top_k=5)
    assert [(row["token_ids"], row["text"]) for row in run.rows] == [([2], "")]
    assert run.output.count("asks for --temperature 0.6, which") == 1
    assert "Empty outputs: 1" in run.output


@pytest.mark.parametrize(("rows", "is_tied"), [(302, False), (320, True)])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_with_added_tokens(tmp_path, rows, is_tied):
    from peft import LoraConfig, get_peft_model

    base = tiny.save(tmp_path / "base", tiny.build(tie_word_embeddings=is_tied))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.byte_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>"], special_tokens=True)
    model.resize_token_embeddings(rows, mean_resizing=False)
    saved = None if is_tied else ["embed_tokens", "lm_head"]
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, modules_to_save=saved)
    model = get_peft_model(model, config).eval().requires_grad_(False)
    name = tiny.save(tmp_path / "adapter", model, tokenizer)
    runner = load(name)
    exercise(runner, lambda tokens: model(torch.tensor([tokens])).logits[0], rounds=2)
    runner.cache.admit(9, [300, 301])
    logits = runner.logits([Feed(9, (), 1)])[0]
    torch.testing.assert_close(
        logits, model(torch.tensor([[300, 301]])).logits[0, -1, :302], atol=2e-4, rtol=0
    )


def test_a_folder_saved_again_beside_a_stale_index(tmp_path):
    tiny.build(seed=1).save_pretrained(tmp_path / "old", max_shard_size="50KB")
    name = tiny.save(tmp_path / "new", tiny.build(), dtype=torch.bfloat16)
    shutil.copy(tmp_path / "old/model.safetensors.index.json", name)
    exercise(load(name), lambda tokens: oracle.logits(name, tokens), rounds=2)


def test_a_tokenizer_with_only_a_sentencepiece_model(world, tmp_path):
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny.TEXT]),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    tiny.build(bos_token_id=1, eos_token_id=2).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(pieces.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    theirs = sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue()).encode("the fox")
    assert oracle.prompt_tokens(str(tmp_path), "the fox")[-len(theirs) :] == theirs
    run = world.run(workers=tmp_path, prompt="the fox", max_new_tokens=8)
    assert run.tokens == [oracle.generate([str(tmp_path)], "the fox", 0, limit=8, ends=(2,))]


@pytest.mark.parametrize("family", ["qwen2-yarn", "llama-linear-rope"])
def test_a_context_extended_by_rope_scaling(world, tmp_path, family):
    name = tiny.save(tmp_path, tiny.build(family, max_position_embeddings=128))
    assert card_of(name).context == 512
    run = world.run(workers=name, prompt="x" * 300, max_new_tokens=4)
    assert run.tokens == [oracle.generate([name], "x" * 300, 0, limit=4, ids=range(300))]


@pytest.mark.parametrize(
    ("extra", "shape"),
    [
        ("model.layers.0.self_attn.rotary_emb.inv_freq", [6]),
        ("model.norm.weight", [48]),
        ("model.layers.0.self_attn.k_proj.weight", [24, 48]),
    ],
)
def test_a_stray_float32_tensor(tmp_path, extra, shape):
    """On a CPU it is kept whole and widens no larger matrix. On a GPU it follows the rest."""
    name = tiny.save(tmp_path, model := tiny.build(), dtype=torch.float16)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    save_file(
        tensors | {extra: torch.rand(shape)}, tmp_path / "model.safetensors", {"format": "pt"}
    )
    local = LocalModel(ModelSpec(name, "cpu"))
    assert 2 <= local.fetch().weight_bytes / model.num_parameters() < 2.3
    exercise(load(name), lambda tokens: oracle.logits(name, tokens), rounds=2)
    local._mode = "plain"
    assert local.fetch().arithmetic == "float16"


def test_a_tokenizers_warnings_and_errors_reach_the_user(world, zoo, monkeypatch):
    def warning(*arguments, real=AutoTokenizer.from_pretrained, **options):
        logging.getLogger("transformers.tokenization").warning("an incorrect regex pattern")
        return real(*arguments, **options)

    def failing(*arguments, **options):
        raise ValueError("Cannot convert:\nsee above") from ImportError("tiktoken is missing")

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", warning)
    output = world.run(**zoo.job | {"max_new_tokens": 1}).output
    assert f"{zoo.workers[1]}: an incorrect regex pattern" in output
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", failing)
    with pytest.raises(InputError, match=r"see above .*tiktoken is missing"):
        card_of(zoo.draft)
