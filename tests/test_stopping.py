"""A generation ends exactly where it should, also inside an accepted draft."""

import oracle
import pytest
import tiny
import torch

PROMPT = "the fox"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model whose every draft of itself is accepted, and its 40 sampled tokens."""
    model = tiny.save(tmp_path_factory.mktemp("plain"), tiny.build())
    tokens = oracle.generate([model], PROMPT, 0, limit=40)
    assert len(tokens) == 40
    return model, tokens


def job(model, **options):
    return {"workers": [model, model], "draft": model, "prompt": PROMPT, "gamma": 8} | options


def test_any_workers_end_token_ends_it(world, plain, tmp_path):
    model, tokens = plain
    at = next(n for n in range(3, 8) if tokens[n] not in tokens[:n])
    other = tiny.save(tmp_path, tiny.build(), ends=[1, tokens[at]])
    run = world.run(**job(model, workers=[model, other]))
    (row,) = run.rows
    assert (row["token_ids"], row["finish_reason"]) == (tokens[: at + 1], "stop")
    assert row["text"] == tiny.byte_tokenizer().decode(tokens[:at])
    assert run.table("positions")["from_draft"].all()
    assert run.summary["scored_positions"] == 2 * (at + 1)  # the end token was never fed


def test_the_drafts_end_token_does_not(world, plain, tmp_path):
    model, tokens = plain
    draft = tiny.save(tmp_path, tiny.build(), ends=[tokens[2]])
    assert world.run(**job(model, draft=draft, max_new_tokens=40)).tokens == [tokens]


@pytest.mark.parametrize("protocol", ["exact", "dense"])
@pytest.mark.parametrize("limit", [1, 2, 9, 13])
def test_the_length_limit(world, plain, protocol, limit):
    (row,) = world.run(**job(plain[0], max_new_tokens=limit, protocol=protocol)).rows
    assert (len(row["token_ids"]), row["finish_reason"]) == (limit, "length")


@pytest.mark.parametrize("gamma", [0, 8])
def test_a_stop_string_across_tokens_and_rounds(world, tmp_path, gamma):
    model = tiny.build(
        vocab_size=8, initializer_range=0.05, eos_token_id=None, tie_word_embeddings=False
    )
    tokenizer = tiny.word_tokenizer(["a", "bb", "cc", "dd", "ee", "ff"])
    tokenizer.eos_token = None
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    model = tiny.save(tmp_path, model, tokenizer)
    run = world.run(
        **job(model, prompt="a", stop=["b c", "never"], gamma=gamma, samples=20, max_new_tokens=30)
    )
    for row in run.rows:
        whole = oracle.generate([model], "a", 0, row["sample"], limit=30, ends=())
        texts = [tokenizer.decode([2, *whole[:n]])[1:] for n in range(1, 31)]
        count = next((n for n, text in enumerate(texts, 1) if "b c" in text), 30)
        assert row["token_ids"] == whole[:count]
        assert row["text"] == texts[count - 1].split("b c")[0]
        assert row["finish_reason"] == ("stop" if "b c" in texts[-1] else "length")
    assert {row["finish_reason"] for row in run.rows} == {"stop", "length"}
    assert any(row["text"].startswith(" ") for row in run.rows)


@pytest.mark.parametrize("protocol", ["exact", "dense"])
def test_a_full_context_ends_it_and_a_short_draft_only_stops_drafting(world, tmp_path, protocol):
    start = len(
        tiny.byte_tokenizer().apply_chat_template(
            [{"role": "user", "content": PROMPT}], add_generation_prompt=True
        )["input_ids"]
    )
    worker, draft = (
        tiny.save(tmp_path / str(room), tiny.build("gpt2", max_position_embeddings=start + room))
        for room in (21, 5)
    )
    for drafter in (worker, draft):
        options = job(worker, draft=drafter, protocol=protocol, temperature=0)
        run = world.run(**options | {"prompt": [PROMPT, "x" * 100, " "]})
        first, too_long, empty = run.rows
        assert first["token_ids"] == oracle.generate([worker], PROMPT, 0, limit=21, temperature=0)
        assert first["finish_reason"] == "length"
        assert f"context of {worker} ({start + 21} tokens)" in too_long["error"]
        assert empty["error"] == "The prompt is empty."
        assert run.summary["finish_reasons"] == {"length": 1, "error": 2}


def test_nan_never_becomes_a_token(world, plain, tmp_path):
    model, tokens = plain
    broken = tiny.build(tie_word_embeddings=False)
    with torch.no_grad():
        broken.model.embed_tokens.weight[tokens[5]] = torch.nan
    broken = tiny.save(tmp_path, broken)
    (row,) = world.run(**job(model, workers=[model, broken], weights=[1, 1e-9], gamma=0)).rows
    assert row["token_ids"] == tokens[: tokens.index(tokens[5]) + 1]
    assert row["finish_reason"] == "error" and f"{broken} (worker 2) gave NaN" in row["error"]
    unread = world.run(**job(model, workers=[model, broken], weights=[1, 0], max_new_tokens=40))
    assert unread.tokens == [tokens] and not unread.table("rounds")["scored_positions"][:, 1].any()
