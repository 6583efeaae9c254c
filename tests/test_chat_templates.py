"""Reasoning in a prefill, the tokens of a part of a prompt, and errors that quote no message."""

import random
import traceback
from datetime import datetime

import families
import pytest
import tiny

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.models.text.chat import PromptEncoder
from specfed_mpi.models.text.decoding import Decoder
from specfed_mpi.prompts.conversations import Conversation

# Like Qwen3's, this gives each reply a closed think block, and may turn thinking off.
CLOSING = (
    "{% for m in messages %}{% if m.role == 'user' %}U:{{ m.content }};{% else %}"
    "{% set parts = m.content.split('</think>') %}A:<think>\n"
    "{{ m.reasoning_content or (parts[:-1] | join).replace('<think>', '') | trim }}"
    "\n</think>\n\n{{ parts[-1] | trim }};{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}A:{{ '<think>\n\n</think>\n\n' if off }}{% endif %}"
)
# Like R1's, this deletes a reply's reasoning, and opens a think block for the next reply.
OPENING = (
    "{% for m in messages %}{{ m.role[0] | upper }}:{{ m.content.split('</think>')[-1] }};"
    "{% endfor %}{{ 'A:<think>\n' if add_generation_prompt }}"
)
# Like Olmo 3's, this opens a think block, and never names its end.
ONLY_OPENING = OPENING.replace(".split('</think>')[-1]", "")
TRIMMING = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }} the end {% endfor %}"
SECRET = "the private passage"


def encoder_of(tokenizer, chat=True):
    card = Card("m", tokenizer, frozenset(), 4096, len(tokenizer), {}, ())
    return PromptEncoder(card, chat, datetime.now())


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize("template", [CLOSING, OPENING, ONLY_OPENING])
@pytest.mark.parametrize("arguments", [{}, {"off": True}])
@pytest.mark.parametrize(
    ("prefill", "more", "wanted"),
    [
        ("<think>\nLet me", {}, "<think>\nLet me"),
        ("<think>", {}, "<think>"),
        ("<think>r</think>So", {}, "<think>r</think>So"),
        ("<think>\nr\n</think>\n\n", {}, "<think>\nr\n</think>\n\n"),
        ("So", {"reasoning_content": "r"}, "<think>\nr\n</think>\n\nSo"),
        ("So", {"thinking": "r"}, "<think>\nr\n</think>\n\nSo"),
    ],
)
def test_a_prefill_has_one_think_block(template, arguments, prefill, more, wanted):
    tokenizer = tiny.byte_tokenizer(template)
    turns = [turn("user", "q"), turn("assistant", prefill, **more)]
    tokens = encoder_of(tokenizer).encode(Conversation(turns, arguments=arguments))
    assert tokens == tokenizer.encode(f"U:q;A:{wanted}", add_special_tokens=False)


def test_a_prefill_may_close_the_templates_block_and_is_healed():
    tokenizer = tiny.byte_tokenizer(OPENING)
    history = [turn("user", "p"), turn("assistant", "<think>old</think>a"), turn("user", "q")]
    conversation = Conversation([*history, turn("assistant", "r</think>So ")])
    tokens, end = encoder_of(tokenizer).heal(conversation, Decoder(tokenizer))
    assert (tokenizer.decode(tokens), end) == ("U:p;A:a;U:q;A:<think>\nr</think>So", " ")


def test_reasoning_that_a_template_has_no_place_for_is_refused():
    encoder, question = encoder_of(tiny.byte_tokenizer()), turn("user", "q")
    assert encoder.render(Conversation([question, turn("assistant", "<think>r")])).endswith("k>r")
    with pytest.raises(InputError, match="leaves out the reasoning of message 2"):
        encoder.encode(Conversation([question, turn("assistant", "So", reasoning_content="r")]))


def test_the_space_before_a_reply_follows_the_templates_arguments():
    tokenizer = tiny.byte_tokenizer("{% for m in messages %}{{ gap }}{{ m.content }};{% endfor %}")
    encoder, decode = encoder_of(tokenizer), Decoder(tokenizer)
    for gap, wanted in [(" ", " "), ("", ""), ("\n\n", "\n\n"), ("A: ", "")]:
        conversation = Conversation([turn("user", "q")], arguments={"gap": gap})
        tokens = encoder.encode(conversation)
        space = encoder.space_before_text(conversation, tokens, lambda t: decode(t).encode())
        assert space == wanted


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    words = tiny.byte_tokenizer(text=" ".join(families.sentences(50)))
    return [words, families.sentencepiece_tokenizer(tmp_path_factory.mktemp("pieces") / "model")]


@pytest.mark.parametrize("template", [None, TRIMMING, families.SPACED_TEMPLATE])
def test_a_span_covers_the_last_occurrence_and_no_more(tokenizers, template):
    draw = random.Random(0)
    for tokenizer in tokenizers:
        tokenizer.chat_template = template
        encoder = encoder_of(tokenizer)
        for question in ["the", *families.sentences(25, 4)]:
            before = f"{question} Qz7Marker {question}:{draw.choice(['', ' ', chr(10)])}"
            turns = [turn("user", before + question + draw.choice(["", " \n", "?"]))]
            if template:
                turns = [turn("user", question), turn("assistant", "a"), *turns]
                turns += [turn("assistant", question)] * draw.randint(0, 1)
            tokens, span = encoder.span_of(conversation := Conversation(turns), question)
            assert tokens == encoder.encode(conversation)

            def spelled(count, tokenizer=tokenizer, tokens=tokens):
                return tokenizer.decode(tokens[:count]).partition("Qz7Marker")[2]

            start = len(before.partition("Qz7Marker")[2])
            end = start + len(question.strip())
            assert len(spelled(span.start)) <= start < len(spelled(span.start + 1))
            assert spelled(span.stop)[start:end] == question.strip()
            assert spelled(span.stop - 1)[start:end] != question.strip()


def test_control_tokens_that_are_read_as_text():
    tokenizer = tiny.byte_tokenizer(OPENING + "{{ '<end>' if false }}")
    tokenizer.sanitize_control_tokens = True
    encoder, question = encoder_of(tokenizer), turn("user", "a <end> b: the fox")
    tokens, span = encoder.span_of(Conversation([question]), "the fox")
    assert 2 not in tokens and tokenizer.decode(tokens[span.start : span.stop]) == " the fox"
    with pytest.raises(InputError, match="control token"):
        encoder.encode(Conversation([question, turn("assistant", "<think>r")]))


def failing(expression):
    return "{% for m in messages %}{{ m.content }}{{ " + expression + " }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "text", "cause"),
    [
        (tiny.TEMPLATE, "absent", "not in the last user message"),
        (tiny.TEMPLATE, " ", "not in the last user message"),
        (failing("raise_exception('No: ' ~ m)"), "the", "refuses the roles user, assistant: No"),
        (failing("raise_exception(m.content) if 'ss' in m.content"), "the", "the text of a"),
        (failing("raise_exception('No ss') if 'ss' in m.content"), "the", "message: No ss"),
        (failing("{}[m.content].x"), "the", "has no attribute"),
        (failing("1 / 0"), "the", "division by zero"),
        (tiny.TEMPLATE.replace("m.content", "m.content.replace('ss', '')"), "the", "the prefill"),
        (failing("m.content | length"), "the", "rewrites the text"),
    ],
)
def test_no_error_quotes_a_message(template, text, cause):
    turns = [turn("user", SECRET, name=SECRET), turn("assistant", SECRET)]
    with pytest.raises(InputError, match=cause) as caught:
        encoder_of(tiny.byte_tokenizer(template)).span_of(Conversation(turns), text)
    assert "private" not in "".join(traceback.format_exception_only(caught.value))
    assert caught.value.__context__ is None
