"""Models that differ: each mix gives the right tokens, or is refused before any weights load."""

import json
from datetime import datetime

import oracle
import pytest
import tiny
import torch
from runners import card_of
from safetensors.torch import load_file, save_file

from specfed_mpi.errors import InputError
from specfed_mpi.models.checkpoints.files import ModelFiles, locate
from specfed_mpi.models.text.chat import PromptEncoder
from specfed_mpi.models.text.decoding import Decoder, TextStream
from specfed_mpi.prompts.conversations import Conversation


def with_added(folder, added, ends=None, size=320):
    """Rows past the common 300 get large logits, so that any which is not masked would win."""
    model, tokenizer = tiny.build(vocab_size=size, tie_word_embeddings=False), tiny.byte_tokenizer()
    tokenizer.add_tokens(added, special_tokens=True)
    with torch.no_grad():
        model.lm_head.weight[300:] *= 3
    return tiny.save(folder, model, tokenizer, ends=ends)


def test_padded_heads_and_added_tokens(world, zoo, tmp_path):
    workers = [
        with_added(tmp_path / "a", ["<x>", "<tool>", "<eot>"], [1, 302]),
        with_added(tmp_path / "b", ["<y>", "<tool>"], size=302),
    ]
    ids = [*range(300), 301, 302]
    job = zoo.job | {"workers": workers, "unit": "token"}
    run = world.run(**job, gamma=3)
    assert run.tokens == [
        oracle.generate(workers, prompt, index, limit=24, ends=(1, 302), ids=ids)
        for index, prompt in enumerate(zoo.prompts)
    ]
    assert {301, 302} <= {token for tokens in run.tokens for token in tokens}
    dense = world.run(**zoo.job | {"workers": workers}, protocol="dense", temperature=0)
    assert dense.tokens == world.run(**job, temperature=0).tokens


def test_base_and_instruct_workers_each_read_their_own_prompt(world, zoo, tmp_path):
    base = tiny.save(tmp_path / "base", tiny.build(nudge=1), tiny.byte_tokenizer(None))
    chat = tiny.save(
        tmp_path / "chat", tiny.build(nudge=2), tiny.byte_tokenizer(tiny.OTHER_TEMPLATE)
    )
    run = world.run(workers=[base, chat], prompt="the fox", max_new_tokens=12)
    assert run.tokens == [oracle.generate([base, chat], "the fox", 0, limit=12)]
    assert "'<s>user says: the fox</s>'" in run.output, run.output
    for name, text in [(base, "the"), (base, "<s>the"), (chat, "the")]:
        encoder = PromptEncoder(card_of(name), True, datetime.now())
        assert encoder.encode(Conversation([{"role": "user", "content": text}])).count(0) == 1


def test_conversations_and_system_messages(world, zoo, tmp_path):
    turns = [{"role": role, "content": "the fox"} for role in ("user", "assistant", "user")]
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": turns, "id": "007"}))
    job = {"workers": zoo.workers, "prompts": tmp_path / "p.jsonl", "max_new_tokens": 8}
    (row,) = world.run(**job, system="be brief").rows
    messages = [{"role": "system", "content": "be brief"}, *turns]
    assert row["token_ids"] == oracle.generate(zoo.workers, messages, 0, limit=8, ends=zoo.ends)
    assert (row["prompt"], row["id"]) == (turns, "007")
    assert "needs a chat template" in world.refusal(**job, chat="off")
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    )
    strict = tiny.save(tmp_path / "strict", tiny.build(), tiny.byte_tokenizer(template))
    message = world.refusal(**job | {"workers": [zoo.workers[0], strict]}, system="be brief")
    assert strict in message and "No system role" in message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "not a decoder-only"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "no remote code"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "pip install"),
        ("tokenizer.json", "no tokenizer"),
        ("model.safetensors", "no model.safetensors"),
        ("config.json", "no config.json"),
    ],
    ids=str,
)
def test_models_that_cannot_run(world, zoo, tmp_path, change, cause):
    name, config = tiny.save(tmp_path, tiny.build()), tmp_path / "config.json"
    if isinstance(change, dict):
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    else:
        (tmp_path / change).unlink()
    message = world.refusal(**zoo.job | {"workers": [zoo.workers[0], name]})
    assert cause in message and "rank 2 on" in message


def test_damaged_weights_are_never_filled_in(world, zoo, tmp_path):
    name, path = tiny.save(tmp_path, tiny.build()), tmp_path / "model.safetensors"
    job, tensors = zoo.job | {"workers": [name, name]}, load_file(path)
    del tensors["model.norm.weight"]
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, tmp_path / "new")
    (tmp_path / "new").replace(path)
    run = world.attempt(**job)
    assert run.code == 2 and "lacks model.norm.weight" in run.output
    path.write_bytes(path.read_bytes()[:-100])
    assert "Cannot read the weights" in world.refusal(**job)


def test_models_that_do_not_fit_in_memory(world, zoo):
    run = world.attempt(
        {"specfed_mpi.system.resources._free_bytes": lambda machines: 10**8}, **zoo.job
    )
    assert run.code == 2 and "0.1 GB is free" in run.output
    assert not run.folder.exists()


def test_pickled_weights_from_the_hub_need_consent(world, zoo, tmp_path, monkeypatch):
    model = tiny.build()
    name = tiny.save(tmp_path, model)
    job = {"workers": [name, name], "prompt": "the", "max_new_tokens": 4}
    tokens = world.run(**job).tokens
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert world.run(**job).tokens == tokens
    monkeypatch.setattr(
        "specfed_mpi.models.checkpoints.files.hf_hub_download", lambda *_, **__: None
    )
    from_hub = ModelFiles("someone/model", tmp_path, "commit")
    with pytest.raises(InputError, match="--allow-pickle"):
        from_hub.fetch_weights(allow_pickle=False)
    assert from_hub.fetch_weights(allow_pickle=True) == [tmp_path / "pytorch_model.bin"]


@pytest.mark.real_models
def test_hub_names_and_revisions():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    commit = locate(name).commit
    assert locate(f"{name}@{commit}").commit == commit
    for wrong in (f"{name}@no-such-branch", name[:-1]):
        with pytest.raises(InputError, match="Check the spelling"):
            locate(wrong)


def test_characters_split_across_tokens_decode_whole():
    tokenizer = tiny.byte_tokenizer()
    for stops, wanted in [
        ([], "größe 😀 the end"),
        (["😀 t"], "größe "),
        (["e 😀", "ße 😀"], "grö"),
    ]:
        stream = TextStream(Decoder(tokenizer), stops)
        for token in tokenizer.encode("größe 😀 the end", add_special_tokens=False):
            if not stream.stopped:
                stream.push(token)
        assert (stream.text(), stream.stopped) == (wanted, bool(stops))


def test_longrope_is_held_to_its_original_context(tmp_path):
    assert card_of(tiny.save(tmp_path, tiny.build("phi3-longrope"))).context == 512
