"""`exact` against the oracle."""

import json

import oracle
import pytest
import tiny
import torch


def expected(zoo, workers=None, limit=24, **sampling):
    workers, ends = workers or zoo.workers, sampling.pop("ends", zoo.ends)
    return [
        oracle.generate(workers, prompt, index, limit=limit, ends=ends, **sampling)
        for index, prompt in enumerate(zoo.prompts)
    ]


@pytest.fixture(scope="module")
def sampled(zoo):
    return expected(zoo)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0, "top_k": 3},
        {"temperature": 0.7, "seed": 2**40, "weights": [3, 1]},
        {"temperature": 1.3},
        {"temperature": 8.0},
        {"temperature": 0.01},
        {"temperature": 0.7, "on_models": True},
        {"top_k": 2},
        {"temperature": 0.6, "top_p": 0.7},
        {"temperature": 1.5, "on_models": True, "top_k": 20, "top_p": 0.9, "min_p": 0.1},
        {"weights": [0, 1]},
    ],
    ids=str,
)
def test_output_equals_the_oracle(mpi_world, zoo, sampling):
    world = mpi_world
    options = dict(sampling)
    options["temperature_on"] = "models" if options.pop("on_models", False) else None
    tokens = expected(zoo, **sampling)
    assert world.run(**zoo.job, **options, gamma=3).tokens == tokens
    assert world.run(**zoo.job, **options, reach=1, cap=1).tokens == tokens


@pytest.mark.parametrize(
    "speed",
    [
        {"gamma": 0},
        {"gamma": 1, "batch_size": 1},
        {"gamma": 8, "batch_size": 2},
        {"gamma": 4, "draft": "none"},
        {"draft": "none"},
        {"reach": 1e6, "cap": 1000},
        {"cache_tokens": 130, "gamma": 2},
        {"threads": 2},  # with which even tiny workers take turns
    ],
    ids=str,
)
def test_speed_settings_change_no_token(mpi_world, zoo, sampled, speed):
    assert mpi_world.run(**zoo.job | speed).tokens == sampled


def test_a_reach_of_one_forces_second_asks_and_they_are_counted(world, zoo, sampled):
    run = world.run(**zoo.job, reach=1, cap=1, gamma=2)
    asks, rounds = run.table("positions")["asks"], run.table("rounds")
    assert run.tokens == sampled
    assert (asks - 1).sum() == rounds["second_asks"].sum() > 10
    # An 11-byte header a reply; 5 bytes a position; 6 an entry.
    least = 11 * len(rounds["seconds"]) * 2 + 11 * (
        run.summary["scored_positions"] + 2 * (asks - 1).sum()
    )
    assert run.summary["uplink_bytes"] >= least


def test_exact_ties_go_to_the_lowest_id(world, zoo, tmp_path):
    workers = []
    for number in range(2):
        model = tiny.build(nudge=number, tie_word_embeddings=False)
        with torch.no_grad():
            model.lm_head.weight[3:] = model.lm_head.weight[3:6].repeat(99, 1) * 3
            model.lm_head.weight[:3] = 0
        workers.append(tiny.save(tmp_path / str(number), model))
    run = world.run(**zoo.job | {"workers": workers}, temperature=0, reach=1, cap=1)
    assert run.tokens == expected(zoo, workers, temperature=0)
    assert {token for tokens in run.tokens for token in tokens} == {0, 3, 4, 5}
    assert run.table("positions")["asks"].max() == 4


def test_samples_differ_and_each_equals_the_oracle(world, zoo):
    run = world.run(**zoo.job | {"prompt": zoo.prompts[:2]}, samples=3, batch_size=4)
    assert [(row["index"], row["sample"]) for row in run.rows] == [
        (index, sample) for index in range(2) for sample in range(3)
    ]
    for row in run.rows:
        place = row["index"], row["sample"]
        assert row["token_ids"] == oracle.generate(
            zoo.workers, row["prompt"], *place, limit=24, ends=zoo.ends
        )
    assert len(set(map(tuple, run.tokens))) == 6


def test_eight_workers_of_mixed_families(world, zoo, tmp_path):
    families = ["llama", "mistral", "qwen3_moe", "gemma2", "phi3", "gpt2", "gpt_neox", "opt"]
    workers = [tiny.save(tmp_path / name, tiny.build(name)) for name in families]
    weights = list(range(1, 9))
    tokens = expected(zoo, workers, limit=6, weights=weights, ends=(1,))
    job = zoo.job | {"workers": workers, "weights": weights, "max_new_tokens": 6}
    assert world.run(**job, gamma=2).tokens == world.run(**job).tokens == tokens


@pytest.mark.real_models
def test_small_real_models(mpi_world, tmp_path, monkeypatch):
    family = "HuggingFaceTB/SmolLM2-"
    workers = [family + "135M-Instruct", family + "360M-Instruct"]
    prompts = ["What is the capital of France?", "Translate to German: The house is old."]
    rows = [{"prompt": prompt, "temperature": heat} for heat in (0, 1) for prompt in prompts]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    run = mpi_world.run(workers=workers, draft=workers[0], prompts=path, max_new_tokens=10)
    assert len(run.tokens) == 4 and "Paris" in run.rows[0]["text"]
    plain = oracle.logits
    for index, (row, tokens) in enumerate(zip(rows, run.tokens, strict=True)):
        # One pass over our text gives every row that the oracle needs, up to any first difference.
        text = oracle.prompt_tokens(workers[0], row["prompt"]) + tokens
        passes = {name: plain(name, text) for name in workers}
        monkeypatch.setattr(oracle, "logits", lambda name, own, p=passes: p[name][: len(own)])
        options = {"limit": 10, "ends": (2,), "temperature": row["temperature"]}
        assert tokens == oracle.generate(workers, row["prompt"], index, **options)
