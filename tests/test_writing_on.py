"""On a slow link, workers follow their own likeliest tokens. That changes speed alone."""

from unittest import mock

import oracle
import pytest
from bench import Bench

# The link takes 100 ms, and each worker has several rows for the price of one.
COSTS = [(0.1, 0), (0.002, 0.0001), (0.01, 0.001), (0.02, 0.002)]
LENGTH, BIAS = 40, {1: -100, 2: -100}
OPTIONS = {"draft": "none", "max_new_tokens": LENGTH, "logit_bias": BIAS}


def run(bench, rows):
    """Returns each sample's tokens, and the number of rounds."""
    return [sequence.symbols for sequence in bench.run(rows)], len(bench.rounds)


def without_writing():
    return mock.patch("specfed_mpi.drafting.policy.stints_for", lambda *_: {})


@pytest.mark.parametrize("ranks", [3, 2], ids=["a rank each", "one rank"])
def test_a_worker_with_all_the_weight_needs_few_rounds(zoo, ranks):
    workers = zoo.workers if ranks == 3 else zoo.workers[1:] * 2
    bench = Bench(zoo, COSTS, ranks, workers=workers, **OPTIONS)
    options = {"limit": LENGTH, "weights": [0, 1], "penalties": {"bias": BIAS}}
    wanted = [oracle.generate(workers, "the fox", 0, **options)]
    for row in ({}, {"logprobs": 1}):  # Rounds with log-probabilities do not overlap.
        rows = [{"prompt": "the fox", "weights": [0, 1]} | row]
        tokens, rounds = run(bench, rows)
        with without_writing():
            asked_tokens, asked_rounds = run(bench, rows)
        assert tokens == asked_tokens == wanted and rounds < 0.75 * asked_rounds


def test_following_the_runners_up_saves_rounds(zoo):
    bench, rows = (
        Bench(zoo, COSTS, batch_size=1, **OPTIONS),
        [{"prompt": p} for p in zoo.prompts[:3]],
    )
    options = {"limit": LENGTH, "penalties": {"bias": BIAS}}
    wanted = [oracle.generate(zoo.workers, p, n, **options) for n, p in enumerate(zoo.prompts[:3])]
    tokens, rounds = run(bench, rows)
    with mock.patch("specfed_mpi.drafting.writing_on._MOST_PATHS", 1):
        narrow_tokens, narrow_rounds = run(bench, rows)
    assert tokens == narrow_tokens == wanted and rounds < 0.85 * narrow_rounds


@pytest.mark.parametrize("sizes", [{"batch_size": 1}, {"cache_tokens": 160, "reach": 2}])
def test_writing_on_changes_no_token_under_any_setting(zoo, sizes):
    bench = Bench(zoo, COSTS, **{"draft": "none", "max_new_tokens": 16, "batch_size": 2} | sizes)
    rows = [
        {"prompt": "the fox", "n": 2, "temperature": 1.5, "repetition_penalty": 1.3},
        {"prompt": "she sells", "temperature": 0},
        {"prompt": "a dog", "combine": "product", "weights": [3, -1], "top_k": 5},
        {"prompt": "digits", "regex": "[0-9]{3}-[a-c]+ end"},
    ]
    tokens, _ = run(bench, rows)
    with without_writing():
        assert run(bench, rows)[0] == tokens and all(tokens)
    bench.assert_empty()
