"""Goodness of fit on the joint distribution of three tokens."""

from collections import Counter

import numpy as np
import oracle
import pytest
import tiny
from scipy.stats import chisquare

SAMPLES, LENGTH, PROMPT, WEIGHTS, KS = 3000, 3, "a b", [0.7, 0.3], [2, 3]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    draft, *workers = (
        tiny.save(
            folder / str(seed),
            tiny.build(seed=seed, nudge=seed, vocab_size=8),
            tiny.word_tokenizer(),
        )
        for seed in range(3)
    )
    sizes = {"samples": SAMPLES, "max_new_tokens": LENGTH, "batch_size": 500, "gamma": 2}
    return {"workers": workers, "draft": draft, "weights": WEIGHTS, "prompt": PROMPT, **sizes}


def joint(workers, protocol, temperature=1.0, on_models=True, prefix=(), **filters):
    if len(prefix) == LENGTH or prefix[-1:] == (1,):
        return {prefix: 1.0}
    each = [
        oracle.distribution(w, PROMPT, prefix, temperature, on_models, **filters) for w in workers
    ]
    p = np.array(WEIGHTS) @ [
        oracle.compress(p, k, protocol)[0] for p, k in zip(each, KS, strict=True)
    ]
    p = p if on_models else p ** (1 / temperature)
    return {
        tokens: chance * p[token] / p.sum()
        for token in np.flatnonzero(p > 1e-12).tolist()
        for tokens, chance in joint(
            workers, protocol, temperature, on_models, (*prefix, token), **filters
        ).items()
    }


def p_value(run, chances):
    seen = Counter(map(tuple, run.tokens))
    assert seen.total() == SAMPLES
    if not seen.keys() <= chances.keys():
        return 0.0
    common = [tokens for tokens, chance in chances.items() if chance * SAMPLES >= 5]
    assert len(common) > 15
    observed = [seen[tokens] for tokens in common]
    wanted = [chances[tokens] * SAMPLES for tokens in common]
    if len(common) < len(chances):
        observed, wanted = [*observed, SAMPLES - sum(observed)], [*wanted, SAMPLES - sum(wanted)]
    return chisquare(observed, wanted).pvalue


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 6, "top_p": 0.9, "min_p": 0.05}], ids=["", "filters"]
)
@pytest.mark.parametrize("place", ["ensemble", "models"])
def test_exact_follows_the_ensemble(world, job, place, filters):
    run = world.run(**job, **filters, temperature=0.6, temperature_on=place)
    on_models = place == "models"
    assert p_value(run, joint(job["workers"], "dense", 0.6, on_models, **filters)) > 1e-3
    assert p_value(run, joint(job["workers"], "dense", 0.6, not on_models, **filters)) < 1e-6


@pytest.mark.parametrize(
    ("weights", "filters"), [([0.7, 0.3], {}), ([1.5, -0.5], {}), ([1.5, -0.5], {"min_p": 0.1})]
)
@pytest.mark.slow
def test_exact_follows_the_product(world, job, weights, filters):
    def chances(prefix=()):
        if len(prefix) == LENGTH or prefix[-1:] == (1,):
            return {prefix: 1.0}
        p = np.exp(
            oracle.product(job["workers"], [PROMPT] * 2, prefix, weights, 1.4, **filters) / 1.4
        )
        return {
            tokens: chance * p[token] / p.sum()
            for token in np.flatnonzero(p).tolist()
            for tokens, chance in chances((*prefix, token)).items()
        }

    run = world.run(**job | {"weights": weights}, **filters, combine="product", temperature=1.4)
    assert p_value(run, chances()) > 1e-3
    assert p_value(run, joint(job["workers"], "dense", 1.4, False, **filters)) < 1e-6


@pytest.mark.parametrize("filters", [{}, {"top_k": 6, "top_p": 0.95}], ids=["", "filters"])
@pytest.mark.parametrize("protocol", ["dense", "renormalize", "redistribute"])
@pytest.mark.slow
def test_the_papers_protocols_follow_their_estimate(world, job, protocol, filters):
    is_lossy = protocol != "dense"
    run = world.run(
        **job, **filters, protocol=protocol, temperature=0.8, uplink_k=KS if is_lossy else None
    )
    assert 0.1 < run.summary["acceptance_rate"] < 0.9  # both branches are well used
    assert p_value(run, joint(job["workers"], protocol, 0.8, **filters)) > 1e-3
    if is_lossy:
        assert p_value(run, joint(job["workers"], "dense", 0.8, **filters)) < 1e-6
