"""The log-probabilities in batch_output.jsonl, read through the `openai` package's types."""

import json

import families
import pytest
import tiny
from openai.types import Completion
from openai.types.chat import ChatCompletion

from specfed_mpi.records.batch_output import write_batch_output

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def choices(folder):
    """Returns the choices of a chat request and of a text request."""
    lines = map(json.loads, (folder / "batch_output.jsonl").read_text().splitlines())
    return [
        kind.model_validate(line["response"]["body"], strict=True).choices
        for kind, line in zip((ChatCompletion, Completion), lines, strict=True)
    ]


@pytest.mark.parametrize(
    ("kind", "unit"), [("byte-level", "token"), ("byte-fallback", "token"), ("byte-level", "byte")]
)
def test_bytes_alternatives_and_offsets_fit_the_text(world, tmp_path, kind, unit):
    """A random model writes many tokens that are parts of characters."""
    tokenizer = tiny.byte_tokenizer()
    if kind == "byte-fallback":
        tokenizer = families.sentencepiece_tokenizer(tmp_path / "pieces")
    model = tiny.save(tmp_path / "model", tiny.build(initializer_range=0.05), tokenizer)
    shared = {"n": 30, "max_tokens": 12, "stop": ["e", "h"]}
    chat = {"messages": [{"role": "user", "content": "the"}], "logprobs": True, "top_logprobs": 5}
    bodies = {CHAT: chat, TEXT: {"prompt": "the fox ", "logprobs": 5}}  # The space is healed.
    requests = [{"custom_id": u, "url": u, "body": shared | body} for u, body in bodies.items()]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, requests)))
    run = world.run(workers=[model], prompts=tmp_path / "p.jsonl", unit=unit, gamma=0)
    chats, texts = choices(run.folder)
    counts = {5} if unit == "token" else {1, 2, 3, 4, 5}  # Inside a token, few bytes can follow.
    for choice in chats:
        data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert data.decode(errors="replace") == choice.message.content
        for entry in choice.logprobs.content:
            assert len(entry.top_logprobs) in counts
            assert all(other.bytes is not None for other in entry.top_logprobs)
    for choice, row in zip(texts, run.rows[30:], strict=True):
        logprobs, before = choice.logprobs, b""
        for top, entry in zip(logprobs.top_logprobs, row["logprobs"], strict=False):
            assert len(top) == len(entry["top"]) in counts
        for entry, offset in zip(row["logprobs"], logprobs.text_offset, strict=False):
            through_first_byte = before + bytes(entry["bytes"][:1])
            assert offset == len(through_first_byte.decode(errors="replace")) - 1 < len(choice.text)
            before += bytes(entry["bytes"])
        assert before.decode(errors="replace").startswith(choice.text)
        for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
            assert "\\x" in token or choice.text.startswith(token, offset)
    for group in (chats, texts):
        assert {choice.finish_reason for choice in group} == {"stop", "length"}
    assert any("\\x" in token for choice in texts for token in choice.logprobs.tokens)


def rewritten(folder, text, entries):
    """Writes the batch output of two stored rows, and returns their log-probabilities."""
    row = {"sample": 0, "prompt": "a", "text": text, "token_ids": [], "finish_reason": "length"}
    rows = [
        row
        | {"index": index, "logprobs": entries}
        | {"request": {"custom_id": url, "url": url, "prompt_tokens": 1}}
        for index, url in enumerate((CHAT, TEXT))
    ]
    (folder / "generations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_batch_output(folder, {"date": "2026-01-01", "workers": [{"name": "m"}]})
    return [group[0].logprobs for group in choices(folder)]


def test_a_probability_of_0_is_a_number_and_the_chosen_token_keeps_its_text(tmp_path):
    top = [{"token_id": n, "token": "A", "bytes": [65], "logprob": -n} for n in (1, 2)]
    entries = [top[1] | {"top": top}, top[0] | {"logprob": None, "top": []}]
    chat, text = rewritten(tmp_path, "AA", entries)
    assert [entry.logprob for entry in chat.content] == text.token_logprobs == [-2, -9999]
    assert text.top_logprobs[0] == {"token_id:1": -1, "A": -2}


def test_rows_of_earlier_releases_have_no_bytes_and_are_still_answered(tmp_path):
    top = [{"token_id": n, "token": "�", "logprob": -1.0} for n in range(3)]
    entries = [{"token_id": 9, "token": " é", "logprob": -1.0}, *[top[0]] * 4]
    chat, text = rewritten(tmp_path, " é🦜", [entry | {"top": top} for entry in entries])
    assert [entry.bytes for entry in chat.content] == [[32, 195, 169], *[None] * 4]
    assert text.text_offset == [0, 2, 3, 3, 3]
    assert [len(top) for top in text.top_logprobs] == [3] * 5
