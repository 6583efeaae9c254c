"""Searching with an embedding model agrees with plain transformers."""

import json
import random

import pytest
import torch
from document_files import write_files
from transformers import BertConfig, BertModel, BertTokenizer

from specfed_mpi.documents.corpus import open_corpus
from specfed_mpi.documents.embeddings import EmbeddingSearch
from specfed_mpi.errors import InputError

WORDS = [f"w{number}" for number in range(60)]
TEXTS = [" ".join(random.Random(seed).sample(WORDS, 3 + seed % 9)) for seed in range(50)]
PASSAGES, QUESTIONS = TEXTS[:20], TEXTS[20:]
MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def documents(tmp_path):
    return write_files(tmp_path / "documents", {f"{n}.txt": t for n, t in enumerate(PASSAGES)})


def save_encoder(folder, pooling=MEAN, usage=None, modules=("Transformer", "Pooling")):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(tokens), num_hidden_layers=1, initializer_range=0.3, **sizes)
    model = BertModel(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": f"{number}_{kind}"}
            for number, kind in enumerate(modules)
        ],
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 16},
        "config_sentence_transformers.json": usage or {},
    }
    write_files(folder, {name: json.dumps(value) for name, value in settings.items()})
    return lambda text: model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].detach()


@pytest.mark.parametrize(
    ("pooling", "usage", "pool"),
    [
        (MEAN, {}, lambda states: states.mean(0)),
        (MEAN, {"similarity_fn_name": "dot"}, lambda states: states.mean(0)),
        (MEAN, {"prompts": {"query": "w1 ", "document": "w2 "}}, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True}, {}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, {}, lambda states: states.max(0).values),
        ({"pooling_mode": "lasttoken"}, {}, lambda states: states[-1]),
    ],
    ids=["mean", "dot", "prompts", "cls", "max", "last"],
)
def test_the_models_own_pooling_decides(tmp_path, documents, pooling, usage, pool):
    states_of = save_encoder(tmp_path / "model", pooling, usage)
    corpus = open_corpus(documents, embedding_model=str(tmp_path / "model"))
    prompts = usage.get("prompts", {"query": "", "document": ""})
    vectors = torch.stack([pool(states_of(prompts["document"] + text)) for text in PASSAGES])
    for question in QUESTIONS:
        asked = pool(states_of(prompts["query"] + question))
        is_dot = "similarity_fn_name" in usage
        scores = vectors @ asked if is_dot else torch.cosine_similarity(vectors, asked[None])
        assert corpus.search(question).text == PASSAGES[scores.argmax()]
    assert corpus.search(" ") is None


def test_long_passages_are_read_whole_and_old_vectors_are_kept(tmp_path, documents, monkeypatch):
    model = str(tmp_path / "model")
    save_encoder(tmp_path / "model")
    long = "w1 " * 30 + "w59 " * 40
    write_files(tmp_path / "documents", {"long.txt": long, "z.txt": PASSAGES[3]})
    first = open_corpus(documents, embedding_model=model)
    keywords = open_corpus(documents)
    assert "embedding model" in keywords.changes_since(first.version)

    write_files(tmp_path / "documents", {"00.txt": QUESTIONS[0]})
    embedded, embed = [], EmbeddingSearch._embed
    monkeypatch.setattr(EmbeddingSearch, "_embed", lambda s, t: embedded.append(t) or embed(s, t))
    second = open_corpus(documents, embedding_model=model)
    assert embedded == [QUESTIONS[0]]
    assert second.search("w59 " * 14).name == "long.txt"
    assert second.search(QUESTIONS[0]).name == "00.txt"
    assert [second.search(text).name for text in PASSAGES] == [f"{n}.txt" for n in range(20)]

    save_encoder(tmp_path / "model", {"pooling_mode_cls_token": True})
    assert open_corpus(documents, embedding_model=model).version != second.version


def test_models_that_would_be_misread_are_refused(tmp_path, documents):
    def refusal(name):
        with pytest.raises(InputError) as caught:
            open_corpus(documents, embedding_model=str(tmp_path / name))
        return str(caught.value)

    def with_config(name, **changes):
        save_encoder(tmp_path / name)
        path = tmp_path / name / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return name

    save_encoder(tmp_path / "dense", modules=("Transformer", "Pooling", "Dense"))
    save_encoder(tmp_path / "plain", pooling={})
    assert "needs Dense" in refusal("dense") and "how to pool" in refusal("plain")
    assert "lacks the weights" in refusal(with_config("deeper", num_hidden_layers=2))
    (tmp_path / "deeper/model.safetensors").unlink()
    assert "weights as safetensors" in refusal("deeper")
    classes = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
    with_config("remote", model_type="unheard-of", auto_map=classes)
    (tmp_path / "remote/code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "custom code" in refusal("remote") and not (tmp_path / "ran").exists()
