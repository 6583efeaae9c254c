"""Each row's own settings, log-probabilities, healing, and OpenAI's batch format."""

import json

import numpy as np
import oracle
import pytest
import tiny
from openai.types import Completion
from openai.types.chat import ChatCompletion

from specfed_mpi.report import load_run

PENALTIES = {"repetition": 1.7, "presence": 0.6, "frequency": -0.4, "bias": {"70": 4, "1": -100}}
PENALTY_FLAGS = {
    "repetition_penalty": 1.7,
    "presence_penalty": 0.6,
    "frequency_penalty": -0.4,
    "logit_bias": PENALTIES["bias"],
}


@pytest.fixture
def job_on(zoo, tmp_path):
    def job_on(rows):
        (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return zoo.job | {"prompt": None, "prompts": tmp_path / "p.jsonl"}

    return job_on


def test_rows_with_their_own_settings_share_a_batch(mpi_world, zoo, job_on):
    cases = [
        ({}, {}),
        ({"temperature": 0, "max_tokens": 5}, {"temperature": 0, "limit": 5}),
        ({"top_k": 3, "weights": [0, 2]}, {"top_k": 3, "weights": [0, 1]}),
        ({"seed": 7, "min_p": 0.2}, {"seed": 7, "min_p": 0.2, "index": 0}),
        (PENALTY_FLAGS, {"penalties": PENALTIES}),
        ({"n": 2, "top_p": 0.8}, {"top_p": 0.8}),
    ]
    run = mpi_world.run(
        **job_on([{"prompt": "the fox", **own} for own, _ in cases]),
        temperature=0.8,
        seed=3,
        gamma=3,
    )
    assert len(run.rows) == 7 == run.table("rounds")["batch_size"][0]
    for row in run.rows:
        meant = {"index": row["index"], "limit": 24, "temperature": 0.8, "seed": 3}
        meant |= cases[row["index"]][1] | {"sample": row["sample"], "ends": zoo.ends}
        assert row["token_ids"] == oracle.generate(zoo.workers, "the fox", **meant)


@pytest.mark.parametrize("protocol", ["exact", "dense"])
def test_penalties_as_flags(world, zoo, protocol):
    run = world.run(**zoo.job, **PENALTY_FLAGS, temperature=0, protocol=protocol)
    options = {"limit": 24, "ends": zoo.ends, "temperature": 0}
    wanted = [
        oracle.generate(zoo.workers, p, 0, **options, penalties=PENALTIES) for p in zoo.prompts
    ]
    assert run.tokens == wanted != world.run(**zoo.job, temperature=0).tokens
    assert "token 300" in world.refusal(**zoo.job, logit_bias={"300": 1})


def test_the_bias_bound_uses_each_rows_weights(world, zoo, job_on):
    rows = [{"prompt": "a", "weights": weights} for weights in ([1, 0], [1, 3])]
    run = world.run(**job_on(rows), protocol="renormalize", uplink_k=[2, 50])
    table = run.table("positions")
    weights = np.array([[1, 0], [0.25, 0.75]])[table["index"]]
    assert run.summary["mean_epsilon"] == pytest.approx((table["epsilon"] * weights).sum(1).mean())


@pytest.mark.parametrize(
    "options", [{"gamma": 3}, {"protocol": "redistribute", "uplink_k": 4}], ids=str
)
def test_logprobs_are_exact_in_rows_and_tables(mpi_world, zoo, job_on, options):
    rows = ["the fox", {"prompt": "a", "top_logprobs": 0}, {"prompt": "b", "logprobs": False}]
    job = (
        job_on(rows)
        | options
        | {"temperature": 0.7, "top_k": 9, "weights": [1, 3], **PENALTY_FLAGS}
    )
    run = mpi_world.run(**job, logprobs=5)
    assert run.tokens == mpi_world.run(**job).tokens
    assert "logprobs" not in run.rows[2]
    frames = load_run(run.folder)
    for row, count in zip(run.rows, (5, 0), strict=False):
        mixed, each = oracle.logprobs(zoo.workers, row["prompt"], row["token_ids"], [1, 3])
        assert [entry["token_id"] for entry in row["logprobs"]] == row["token_ids"]
        for position, entry in enumerate(row["logprobs"]):
            token, likeliest = entry["token_id"], np.argsort(-mixed[position])[:count]
            assert entry["logprob"] == pytest.approx(mixed[position, token], abs=2e-4)
            assert entry["workers"] == pytest.approx(each[:, position, token], abs=2e-4)
            assert [other["token_id"] for other in entry["top"]] == list(likeliest)
            values = [other["logprob"] for other in entry["top"]]
            assert values == pytest.approx(mixed[position, likeliest], abs=2e-4)
        chosen = range(len(mixed)), row["token_ids"]
        own = frames.logprobs[frames.logprobs["index"] == row["index"]]
        assert list(own["logprob"]) == pytest.approx(mixed[chosen], abs=2e-4)
        assert list(own["worker_logprobs_2"]) == pytest.approx(each[1][chosen], abs=2e-4)
    top = [other["token_id"] for entry in run.rows[0]["logprobs"] for other in entry["top"]]
    assert list(frames.top_logprobs["token"]) == top


def test_a_batch_file_is_answered_in_openais_format(world, zoo, job_on):
    chat = {"model": "m", "messages": [{"role": "user", "content": "the fox"}], "max_tokens": 4}
    bodies = {
        "chat": chat | {"n": 2, "logprobs": True, "top_logprobs": 2},
        "text": {"model": "m", "prompt": "the fox", "max_tokens": 3, "logprobs": 1},
        "plain": chat,
        "long": {"model": "m", "prompt": "x" * 600},
    }
    rows = [
        {"custom_id": name, "method": "POST", "body": body}
        | {"url": "/v1/chat/completions" if "messages" in body else "/v1/completions"}
        for name, body in bodies.items()
    ]
    run = world.run(**job_on(rows))
    lines = list(map(json.loads, (run.folder / "batch_output.jsonl").read_text().splitlines()))
    assert [line["custom_id"] for line in lines] == list(bodies)
    first, text, plain = (
        kind.model_validate(line["response"]["body"], strict=True)
        for kind, line in zip((ChatCompletion, Completion, ChatCompletion), lines, strict=False)
    )
    assert [choice.message.content for choice in first.choices] == [r["text"] for r in run.rows[:2]]
    assert [len(entry.top_logprobs) for entry in first.choices[1].logprobs.content] == [2] * 4
    assert first.usage.prompt_tokens == len(oracle.prompt_tokens(zoo.workers[0], "the fox"))
    assert (first.usage.completion_tokens, plain.choices[0].logprobs) == (8, None)
    raw = tuple(tiny.byte_tokenizer().encode("the fox"))
    assert run.tokens[2] == oracle.generate(zoo.workers, raw, 1, limit=3, ends=zoo.ends)
    assert (text.choices[0].text, text.choices[0].finish_reason) == (run.rows[2]["text"], "length")
    assert lines[3]["response"] is None
    assert "leaves no room" in lines[3]["error"]["message"]


@pytest.mark.parametrize(
    "options", [{"gamma": 3}, {"protocol": "redistribute", "uplink_k": 1}], ids=str
)
def test_a_raw_prompt_that_ends_in_white_space_is_healed(world, zoo, options):
    tokenizer, job = tiny.byte_tokenizer(), zoo.job | {"prompt": "the fox ", "chat": "off"}
    job |= {"samples": 40, "max_new_tokens": 4, "logprobs": 0, "logit_bias": {"223": 5}}
    texts = [tokenizer.decode([token]) for token in range(300)]
    assert texts[223] == " "
    spaced = {token for token, text in enumerate(texts) if text.startswith(" ")}
    run, respelled = world.run(**job | options), 0
    for row in run.rows:
        tokens = row["token_ids"]
        assert len(tokens) == len(row["logprobs"]) == 4 or row["finish_reason"] == "stop"
        if "gamma" in options:
            meant = {"limit": 5, "ends": zoo.ends, "first": spaced, "penalties": {"bias": {223: 5}}}
            prompt = tuple(tokenizer.encode("the fox"))
            whole = oracle.generate(zoo.workers, prompt, 0, row["sample"], **meant)
            assert tokens == (whole[1:] if whole[0] == 223 else whole[:4])
            respelled += whole[0] == 223
            written = [token for token in whole[: 4 + (whole[0] == 223)] if token not in zoo.ends]
            assert " " + row["text"] == tokenizer.decode(written)
    if "gamma" in options:
        assert 0 < respelled < 40
        prompt = tuple(tokenizer.encode("the fox "))
        meant = {"limit": 4, "ends": zoo.ends, "penalties": {"bias": {223: 5}}}
        unhealed = world.run(**job | {"samples": 1}, heal="off")
        assert unhealed.tokens == [oracle.generate(zoo.workers, prompt, 0, **meant)]
    else:  # whatever is spread over the tail, the first token keeps to the prompt's space
        first = world.run(**job | options | {"max_new_tokens": 1, "logit_bias": {"223": -100}})
        assert sum(tokens[0] in spaced for tokens in first.tokens) > 30


@pytest.mark.real_models
def test_healing_lets_a_real_model_indent(world):
    prompt = 'def add(a, b):\n    """Return the sum of a and b."""\n'
    job = {"workers": "HuggingFaceTB/SmolLM2-135M-Instruct", "chat": "off", "temperature": 0}
    job |= {"prompt": [prompt, prompt + "    "], "stop": [r"\n"], "max_new_tokens": 8}
    run = world.run(**job)
    assert [row["text"] for row in run.rows] == ["    return a + b", "return a + b"]
    assert "Stop strings: '\\n'" in run.output and "Empty outputs: 0" in run.output
    assert world.run(**job, heal="off").summary["empty_outputs"] > 0
