"""A generation's text as it grows: what is final, what a limit cuts, and what it costs."""

import codecs
import random
from types import SimpleNamespace

import families
import pytest
import tiny
from tokenizers import Tokenizer, decoders, models
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from specfed_mpi.models.text.decoding import Decoder, TextStream
from specfed_mpi.models.text.spelling import END, Speller
from specfed_mpi.sequences.byte_sequence import ByteSequence
from specfed_mpi.sequences.request import Request

WORDS = [*families.WORDS, "🦜", "\n", "日本", "theor", "shel", "  ", "x"]
STOPS = ["e s", "😀", "\n\n", "the fox", "seal 1", "ß", "本 "]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {
        "byte-level": tiny.byte_tokenizer(text=" ".join(families.sentences(50))),
        "byte-fallback": families.sentencepiece_tokenizer(tmp_path_factory.mktemp("sp") / "model"),
    }


def some_text(draw):
    return "".join(draw.choice(["", " ", " "]) + word for word in draw.choices(WORDS, k=14))


def before_any_stop(text, stops):
    """Returns the longest start of a text that no stop string can take back."""
    possible = (
        n
        for n in range(len(text))
        for stop in stops
        if stop.startswith(text[n:]) or text.startswith(stop, n)
    )
    return text[: min(possible, default=len(text))]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_tokens_stream_all_that_is_final_and_nothing_else(tokenizers, kind):
    tokenizer, draw, stopped = tokenizers[kind], random.Random(0), 0
    decoder = Decoder(tokenizer)
    for _ in range(300):
        text, stops = " the" + some_text(draw), draw.sample(STOPS, draw.randint(0, 2))
        tokens = tokenizer.encode(text, add_special_tokens=False)
        healed = draw.choice(["", " "])
        stream, data, streamed = TextStream(decoder, stops, healed), b"", ""
        for token in tokens[: draw.randint(1, len(tokens))]:
            stream.push(token)
            data += decoder.spelling(token)
            whole = codecs.getincrementaldecoder("utf-8")().decode(data).removeprefix(healed)
            assert text.encode().startswith(data)
            assert stream.stopped == any(stop in whole for stop in stops)
            if draw.random() < 0.8:
                streamed += stream.take_stable_text()
                assert streamed == before_any_stop(whole, stops)
            if stream.stopped:
                break
        cuts = [whole.index(stop) for stop in stops if stop in whole]
        final = whole[: min(cuts)] if cuts else data.decode(errors="replace").removeprefix(healed)
        assert stream.text() == final and final.startswith(streamed)
        stopped += stream.stopped
    assert 30 < stopped < 270


def pushed(tokenizer, tokens):
    stream, pieces = TextStream(Decoder(tokenizer), []), []
    for token in tokens:
        stream.push(token)
        pieces.append(stream.take_stable_text())
    return "".join(pieces), stream.text()


def test_a_broken_character_leaves_its_neighbours_whole(tokenizers):
    tokenizer = tokenizers["byte-fallback"]
    for data, streamed, text in [
        ("\n日🦜".encode()[:-2], "\n日", "\n日�"),
        (b"\n\xf0\n\x80" + "本".encode(), "\n�\n�本", "\n�\n�本"),
    ]:
        tokens = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])
        assert pushed(tokenizer, tokens) == (streamed, text)


def test_any_byte_level_tokens_decode_as_in_transformers(tokenizers):
    tokenizer, draw = tokenizers["byte-level"], random.Random(1)
    for _ in range(200):
        tokens = draw.choices(range(len(tokenizer)), k=12)
        streamed, text = pushed(tokenizer, tokens)
        assert text == tokenizer.decode(tokens) and text.startswith(streamed)


def test_tokens_whose_text_depends_on_their_neighbours():
    backend = Tokenizer(models.BPE({"a</w>": 0, "b": 1, "c</w>": 2}, [], end_of_word_suffix="</w>"))
    backend.decoder = decoders.BPEDecoder()
    suffixed, byt5 = PreTrainedTokenizerFast(tokenizer_object=backend), ByT5Tokenizer()
    assert pushed(suffixed, [1, 1, 2, 0, 1, 2]) == (" bbc a bc",) * 2
    assert pushed(byt5, byt5.encode("é🦜日x", add_special_tokens=False)) == ("é🦜日x",) * 2


@pytest.fixture(scope="module")
def spellers(tokenizers):
    cards = (
        SimpleNamespace(name=kind, tokenizer=one, head_size=len(one), end_tokens={one.eos_token_id})
        for kind, one in tokenizers.items()
    )
    return list(map(Speller, cards))


def written(spellers, symbols, limit, stops=(), rooms=(1000, 1000)):
    """Returns a finished sequence, and the text that it had streamed after each symbol."""
    request = Request(None, [0], max_new_tokens=limit, stops=list(stops))
    request.rooms = dict(enumerate(rooms))
    sequence, streamed = ByteSequence(request, 0, spellers), [""]
    for symbol in [*symbols, END]:
        sequence.commit(SimpleNamespace(token=symbol, metrics={}))
        streamed.append(streamed[-1] + sequence.take_stable_text())
        if sequence.finish_reason:
            return sequence, streamed[1:]
    raise AssertionError("The end symbol did not end the sequence.")


def test_bytes_keep_to_the_limit_and_stream_nothing_that_it_takes_back(spellers):
    draw, reasons = random.Random(2), set()
    for _ in range(600):
        order, data = draw.sample(spellers, 2), some_text(draw).encode()
        data = data[: draw.randint(0, len(data))].decode(errors="ignore").encode()
        limit, stops = draw.randint(1, 30), draw.sample(STOPS, draw.randint(0, 2))
        sequence, streamed = written(order, data, limit, stops, (1000, draw.choice([20, 1000])))
        text, token_ids, _ = sequence.output()
        assert len(token_ids) <= limit and sequence.output_tokens == len(token_ids)
        assert text.startswith(streamed[-1]) and data.decode().startswith(text)
        assert order[0].spell(token_ids).startswith(text.encode())
        assert not any(stop in text for stop in stops)
        reasons.add((sequence.finish_reason, sequence.symbols[-1] == END))
    assert len(reasons) == 4


def test_bytes_far_from_the_limit_stream_all_that_no_stop_string_can_take(spellers):
    draw = random.Random(3)
    for _ in range(100):
        data, stops = some_text(draw).encode(), draw.sample(STOPS, 2)
        for count, text in enumerate(written(spellers, data, 500, stops)[1], 1):
            assert text == before_any_stop(data[:count].decode(errors="ignore"), stops)


def test_near_the_limit_only_the_last_word_waits(spellers):
    words = " the fox sea shells seal"
    assert len(spellers[0].encode(words)) == 5
    sequence, streamed = written(spellers, words.encode(), 4)
    assert streamed[len(" the fox sea")].startswith(" the fox sea")
    assert (sequence.output().text, sequence.finish_reason) == (" the fox sea shells", "length")
    ended = [written(spellers, words.encode(), limit)[0] for limit in (5, 6)]
    assert [(one.output().text, one.finish_reason, one.output_tokens) for one in ended] == [
        (words, "length", 5),
        (words, "stop", 6),
    ]
