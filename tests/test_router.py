"""Fitting a router, its file, and the weights that it gives."""

import json
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from specfed_mpi import report
from specfed_mpi.errors import InputError
from specfed_mpi.report.scored import ScoredTokens
from specfed_mpi.router import Router, read_router
from specfed_mpi.router import __main__ as command
from specfed_mpi.router.assessment import assessment, held_out_table
from specfed_mpi.router.features import BUCKET_COUNT, buckets_of
from specfed_mpi.router.file import write_router
from specfed_mpi.router.fitting import fit_router
from specfed_mpi.router.training_data import training_data

TASKS, NAMES, LENGTH = ["Translate", "Add up", "阅读这段话"], ["a", "b", "c"], 12


def specialists(prompts, authors):
    """Each prompt's text is drawn from one of three unigram models, and scored by all."""
    random = np.random.default_rng(0)
    models = random.dirichlet([1] * 30, 3)
    tokens = np.concatenate([random.choice(30, LENGTH, p=models[one]) for one in authors])
    logprobs = np.log(models[:, tokens].T)
    return ScoredTokens(
        prompts=prompts,
        byte_counts=np.full(len(prompts), 4.0 * LENGTH),
        prompt_numbers=np.arange(len(prompts)).repeat(LENGTH),
        ensemble_logprobs=np.log(np.exp(logprobs).mean(1)),
        worker_logprobs=logprobs,
        was_scored_by=np.ones((len(prompts), 3), bool),
    )


@pytest.fixture(scope="module")
def scored():
    return specialists([f"{TASKS[n % 3]} {n}" for n in range(45)], np.arange(45) % 3)


@pytest.fixture(scope="module")
def fitted(scored):
    return fit_router(scored, NAMES)


def test_the_router_finds_each_tasks_specialist(scored, fitted):
    for worker, task in enumerate(TASKS):
        weights = fitted.router.weights(f"{task} 999")
        assert weights[worker] > 0.9 and math.fsum(weights) == pytest.approx(1)
        assert fitted.router.weights([{"role": "user", "content": f"{task} 999"}]) == weights
    bits = held_out_table(scored, fitted, NAMES)["bits/byte"]
    per_token = -scored.worker_logprobs / math.log(2) / 4
    by_true_task = per_token[range(45 * LENGTH), scored.prompt_numbers % 3].mean()
    assert bits["router"] == pytest.approx(by_true_task, rel=0.01)
    assert list(bits.iloc[3:]) == pytest.approx(per_token.mean(0))
    assert bits["equal weights"] == pytest.approx(-scored.ensemble_logprobs.mean() / math.log(16))
    saving = 1 - bits["router"] / bits["best fixed weights"]
    assert assessment(scored, fitted, NAMES).startswith(f"Better: the router needs {saving:.1%}")


def test_the_fit_is_a_minimum_of_the_documented_loss(scored, monkeypatch):
    monkeypatch.setattr("specfed_mpi.router.fitting.STRENGTHS", [2.0])
    fitted = fit_router(scored, NAMES)
    features = torch.zeros(45, BUCKET_COUNT, dtype=torch.float64)
    for row, prompt in zip(features, scored.prompts, strict=True):
        row[buckets_of(prompt)] = 1
    bias, coefficients = (
        torch.tensor(one, requires_grad=True)
        for one in (fitted.router.bias, fitted.router.coefficients)
    )
    logs = (bias + torch.nn.functional.normalize(features) @ coefficients).log_softmax(1)
    mixed = logs.repeat_interleave(LENGTH, 0) + torch.tensor(scored.worker_logprobs)
    penalty = 2 * coefficients.square().sum() + 0.01 * bias.square().sum()
    (penalty / 2 - mixed.logsumexp(1).sum()).backward()
    assert coefficients.grad.norm() < 0.02 * coefficients.norm() and bias.grad.norm() < 0.1


def test_a_held_out_prompts_scores_never_reach_its_weights(scored, fitted):
    is_held_out = fitted.folds == 2
    logprobs = scored.worker_logprobs.copy()
    tokens = is_held_out[scored.prompt_numbers]
    logprobs[tokens] = 5 * np.roll(logprobs[tokens], 1, axis=1)
    weights = fit_router(replace(scored, worker_logprobs=logprobs), NAMES).held_out_weights
    assert (weights == fitted.held_out_weights).all(1).tolist() == is_held_out.tolist()


def test_no_gain_is_claimed_where_only_learning_by_heart_would_give_one():
    random = np.random.default_rng(1)
    prompts = ["".join(random.choice(list("abcdefghij"), 12)) for _ in range(20)]
    scored = specialists(prompts * 3, np.tile(random.integers(3, size=20), 3))
    said = assessment(scored, fit_router(scored, NAMES), NAMES)
    assert said.startswith("The router shows no clear gain") and "--weights 0." in said


def test_a_negligible_worker_is_left_out():
    router = Router(NAMES, np.log([1, 0.011, 0.009]), np.zeros((BUCKET_COUNT, 3)))
    first, second, third = router.weights("")
    assert (first, second) == pytest.approx((1 / 1.011, 0.011 / 1.011)) and third == 0


def test_the_hashes_are_those_that_stored_routers_rely_on():
    def bucket(ngram):
        hashed = 0
        for character in ngram:
            hashed = (hashed + ord(character)) * 0x9E3779B97F4A7C15 % 2**64
        return hashed >> 49

    text = "\x02Grüße 🦜\x03"
    ngrams = [text[at : at + size] for size in (3, 4) for at in range(len(text) - size + 1)]
    assert list(buckets_of(text[1:-1])) == sorted(set(map(bucket, ngrams)))


def test_the_file_keeps_the_router_and_damage_is_named(fitted, tmp_path):
    write_router(fitted.router, path := tmp_path / "router.json")
    assert read_router(path, ["./a", "b@main", "c/"]).digest == fitted.router.digest
    with pytest.raises(InputError, match="fitted for the workers a b c, in that order"):
        read_router(path, ["b", "a", "c"])
    content = json.loads(path.read_text())
    for change, cause in [
        ({"format": "other"}, "not a router's file"),
        ({"version": 2}, "has version 2"),
        ({"workers": "a"}, "'workers'"),
        ({"bias": [0, math.nan, 0]}, "'bias'"),
        ({"buckets": [-1, *content["buckets"][1:]]}, "'buckets'"),
        ({"coefficients": content["coefficients"][1:]}, "'coefficients'"),
    ]:
        path.write_text(json.dumps(content | change))
        with pytest.raises(InputError, match=cause):
            read_router(path, NAMES)


def test_the_command_fits_a_scoring_run_or_says_why_not(world, zoo, tmp_path, monkeypatch, capsys):
    def score(rows, **options):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        job = {"prompts": tmp_path / "rows.json", "reference_field": "answer", "score": True}
        return world.run(**job | options, workers=zoo.workers)

    def call(run, out):
        monkeypatch.setattr(sys, "argv", ["router", str(run.folder), "--out", str(out)])
        return command.exit_code_of(command.main), "".join(capsys.readouterr())

    rows = [{"prompt": f"{TASKS[n % 2]} {n}", "answer": ["fox", "sea"][n % 2]} for n in range(12)]
    run, out = score([*rows, {"prompt": "no answer", "answer": ""}]), tmp_path / "new/router.json"
    code, said = call(run, out)
    assert code == 0 and "first alone" in said and "1 of the input's prompts" in said
    router = read_router(out, list(map(str, zoo.workers)))
    weights = [router.weights(row["prompt"]) for row in rows]
    routed = score([row | {"weights": one} for row, one in zip(rows, weights, strict=True)])
    predicted = training_data(report.load_run(run.folder)).nats_under(np.array(weights))
    assert [-row["logprob"] for row in routed.rows] == pytest.approx(predicted, rel=1e-4)
    assert predicted.sum() < -sum(row["logprob"] for row in run.rows[:12])
    for refused, path, cause in [
        (run, run.folder / "run.json", "is not a router's file"),
        (run, tmp_path, "is not a router's file"),
        (score(rows[:4] * 3), out, "at least 10 different prompts"),
        (score([rows[0] | {"weights": [1, 0]}, *rows[1:]]), out, "second had a weight of 0 for 1"),
        (score(rows[:1], score=None, max_new_tokens=1), out, "not made with --score"),
    ]:
        code, said = call(refused, path)
        assert code == 2 and cause in said
    assert read_router(out, list(map(str, zoo.workers))).digest == router.digest
