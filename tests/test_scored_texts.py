"""Tokens and bytes score the same text, in windows whose cost grows with the text."""

import json
import unicodedata
from datetime import datetime

import byte_oracle
import families
import numpy as np
import oracle
import pytest
import tiny
from runners import card_of
from tokenizers import normalizers

from specfed_mpi.engine.units import choose_unit
from specfed_mpi.intake.base import RunSettings
from specfed_mpi.models.text.spelling import Speller
from specfed_mpi.models.text.vocabulary import Vocabulary
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.settings import Settings

NFD = unicodedata.normalize("NFD", NFC := "größe the größe")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def saved(name, tokenizer, context=64):
        model = tiny.build(max_position_embeddings=context, eos_token_id=tokenizer.eos_token_id)
        return tiny.save(folder / name, model, tokenizer)

    pieces = families.sentencepiece_tokenizer(folder / "trained")
    found = {"pieces": saved("pieces", pieces)}
    pieces.backend_tokenizer.normalizer = normalizers.NFC()
    found["composing"] = saved("composing", pieces)
    pieces.chat_template = tiny.TEMPLATE
    found["unspaced"] = saved("unspaced", pieces)
    words = tiny.byte_tokenizer(text=" ".join(families.sentences(50)))
    found["words"] = saved("words", words, 90)
    words.chat_template = families.SPACED_TEMPLATE.replace(" {{ m.c", "{{ '\n' }}{{ m.c")
    return found | {"new line": saved("new line", words)}


def score_request(workers, prompt, on_progress=lambda: None, **options):
    settings = Settings(workers=workers, score=True, **options)
    cards = dict(enumerate(map(card_of, workers)))
    intake = choose_unit(settings, cards).intake(
        RunSettings(settings, datetime.now(), None, on_progress)
    )
    (request,) = intake.score_requests([prompt], ())
    return request


def likelihood(name, tokens, count):
    known = len(oracle.load(name)[1])  # The head's other columns are padding.
    logs = oracle.logits(name, tokens[:-1])[-count:, :known].log_softmax(-1)
    return logs[range(count), tokens[-count:]].sum().item()


@pytest.fixture
def scored(world, tmp_path):
    def scored(name, pairs, **options):
        rows = (json.dumps({"prompt": prompt, "then": text}) + "\n" for prompt, text in pairs)
        (path := tmp_path / "p.jsonl").write_text("".join(rows))
        job = {"workers": name, "prompts": path, "score": True, "reference_field": "then"}
        return world.run(**job, **options).rows

    return scored


@pytest.mark.parametrize("model", ["pieces", "new line"])
def test_a_reply_is_scored_as_the_template_renders_it(models, scored, model):
    name, replies = models[model], ["seal", "the fox"]
    for reply, row in zip(replies, scored(name, [("sea", r) for r in replies]), strict=True):
        turns = [{"role": "user", "content": "sea"}, {"role": "assistant", "content": reply}]
        whole = oracle.prompt_tokens(name, turns)[:-1]  # The last token ends the turn.
        tokens = whole[len(oracle.prompt_tokens(name, "sea")) :]
        assert row["token_ids"] == tokens
        assert row["logprob"] == pytest.approx(likelihood(name, whole, len(tokens)), abs=1e-3)


def test_templates_with_different_spaces_need_bytes(models):
    workers, prompt = [models["composing"], models["unspaced"]], Prompt(0, "sea", "seal")
    assert "--unit byte" in score_request(workers, prompt).error
    (window,) = score_request(workers, prompt, unit="byte").texts[0].windows
    assert window.request.given == {0: " ", 1: ""}


@pytest.mark.parametrize(("model", "added"), [("words", ""), ("pieces", " ")])
def test_a_prompt_of_white_space_starts_the_text(models, scored, model, added):
    name, pairs = models[model], [("\n", "seal"), ("", "seal")]
    encode = oracle.load(name)[1].encode
    on_tokens, on_bytes = (scored(name, pairs, chat="off", unit=u) for u in ("token", "byte"))
    for (prompt, text), token_row, byte_row in zip(pairs, on_tokens, on_bytes, strict=True):
        start, *tokens = encode(prompt + text)
        assert token_row["token_ids"] == tokens
        wanted = likelihood(name, [start, *tokens], len(tokens))
        assert token_row["logprob"] == pytest.approx(wanted, abs=1e-3)
        reader = byte_oracle.Reader(name, (start,), (added + prompt).encode())
        wanted = sum(np.log(reader.read(byte)[byte]) for byte in text.encode())
        assert byte_row["logprob"] == pytest.approx(wanted, abs=2e-3)


def test_without_healing_a_prompt_of_white_space_stays_a_prompt(models):
    name, prompt = models["words"], Prompt(0, "\n", "seal", is_empty=True)
    (window,) = score_request([name], prompt, chat="off", heal="off").texts[0].windows
    assert list(window.request.tokens[0]) == oracle.load(name)[1].encode("\n")


@pytest.mark.real_models
def test_a_real_model_reads_a_numbered_list_and_a_blank_prompt(scored):
    """AutoTokenizer would split the list otherwise, and this tokenizer adds no start token."""
    steps = "\n\n1. Boil water.\n\n2. Add the leaves.\n\n3. Wait."
    pairs = [("To make tea, follow these steps:", steps), ("\n", "Hello")]
    rows = scored("HuggingFaceTB/SmolLM2-135M-Instruct", pairs, chat="off")
    assert [row["logprob"] for row in rows] == pytest.approx([-28.13, -14.96], abs=0.01)


@pytest.mark.parametrize("unit", ["token", "byte"])
def test_an_empty_prompt_keeps_its_system_message(models, unit):
    name, prompt = models["words"], Prompt(0, "", "seal", is_empty=True)
    (window,) = score_request([name], prompt, unit=unit, system="fox").texts[0].windows
    turns = [{"role": "system", "content": "fox"}, {"role": "user", "content": ""}]
    assert list(window.request.tokens[0]) == oracle.prompt_tokens(name, turns)


@pytest.mark.parametrize("unit", ["token", "byte"])
def test_a_text_is_scored_as_the_normaliser_leaves_it(models, scored, unit):
    pairs = [("sea:", NFD), ("sea:", NFC)]
    given, normal = scored(models["composing"], pairs, chat="off", unit=unit)
    assert given["text"] == NFD and given["token_ids"] == normal["token_ids"]
    assert given["logprob"] == pytest.approx(normal["logprob"], abs=1e-4)


def test_a_text_that_only_some_workers_normalise_is_refused(models):
    workers = [models["words"], models["composing"]]
    assert f"{workers[1]} changes this text" in score_request(workers, Prompt(0, "a", NFD)).error
    assert not score_request(workers, Prompt(0, "a", NFC)).error


@pytest.mark.parametrize("unit", ["token", "byte"])
def test_a_character_with_no_token_is_refused(tmp_path, unit):
    name = tiny.save(tmp_path, tiny.build())
    description = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    vocabulary["unused"] = vocabulary.pop("Ą")  # This letter stands for the byte 4.
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert "04" in score_request([name], Prompt(0, "a", "the\x04fox"), unit=unit).error


@pytest.mark.parametrize("joiner", [" ", "", "日本"])
def test_each_window_on_bytes_follows_the_text_before_it(models, monkeypatch, joiner):
    encoded, encode, beats = [], Speller.encode, []
    monkeypatch.setattr(Speller, "encode", lambda s, t: encoded.append(len(t)) or encode(s, t))
    workers = [models["pieces"], models["words"]]
    text = joiner.join(sentence.replace(" ", joiner) for sentence in families.sentences(200, 5))
    request = score_request(workers, Prompt(0, "sea", text), lambda: beats.append(1))
    windows, done = request.texts[0].windows, b""
    assert len(beats) >= len(windows) > 20 and sum(encoded) < 8 * len(text)
    for window in windows:
        for worker, (name, space) in enumerate(zip(workers, [b" ", b""], strict=True)):
            spellings, prompt = byte_oracle.spellings(name), oracle.prompt_tokens(name, "sea")
            context, size = window.request.tokens[worker], [64, 90][worker]
            whole = b"".join(map(spellings.get, prompt)) + (done and space) + done
            assert whole.endswith(spelled := b"".join(map(spellings.get, context)))
            assert spelled == whole or len(context) == size // 2
            assert (
                len(context + tuple(byte_oracle.own_tokens(name, bytes(window.symbols).decode())))
                <= size
            )
        done += bytes(window.symbols)
    assert done == text.encode()


def test_each_window_on_tokens_reports_progress(models):
    beats, prompt = [], Prompt(0, "sea", " ".join(families.sentences(200, 5)))
    request = score_request([models["words"]], prompt, lambda: beats.append(1))
    assert len(beats) == len(request.texts[0].windows) > 10


def test_a_foreign_draft_reads_and_guesses_letters_as_letters(models):
    words, pieces = card_of(models["words"]), card_of(models["pieces"])
    piece_id, word_id = (card.tokenizer.convert_tokens_to_ids for card in (pieces, words))
    view, translate = Vocabulary([words]).draft_view(pieces)
    for letter, piece in [*zip("thefoxsal", "thefoxsal", strict=True), ("Ġ", "▁"), ("Z", "<0x5A>")]:
        assert translate(word_id(letter)) == (piece_id(piece),)
        assert view.columns[word_id(letter)] == piece_id(piece)
    view, translate = Vocabulary([pieces]).draft_view(words)
    assert translate(piece_id("<0x61>")) == translate(piece_id("a")) == (word_id("a"),)
    assert piece_id("<0x61>") in view.absent and piece_id("a") not in view.absent
