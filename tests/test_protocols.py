"""The protocols' maths, without MPI or models."""

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from specfed_mpi.errors import JobEnd
from specfed_mpi.protocols.audit import audit
from specfed_mpi.protocols.compression import Scheme, epsilon_of
from specfed_mpi.protocols.exact import ASKS, Race, scores_of, winner
from specfed_mpi.protocols.likelihoods import Likelihoods, MeanInquiry, look_up
from specfed_mpi.protocols.noise import Stream, exponential, hash_ids, uniform
from specfed_mpi.protocols.paper import Uplink, verify
from specfed_mpi.protocols.sampling import probabilities
from specfed_mpi.protocols.types import Draws, NoiseKey, Sampling, SamplingParams
from specfed_mpi.transport.set_up import UplinkConfig
from specfed_mpi.transport.wire import Wire

seeds = st.integers(0, 2**31)
WIRE, IDS = Wire(2**17), 2 * np.arange(1000)


def draws_of(logits, sampling, seed=0):
    places = [NoiseKey(seed, 0, 0, position) for position in range(len(logits))]
    return Draws(sampling, logits, places, 2 * torch.arange(logits.shape[1]))


def sent(race, draws, width):
    return race.unpack(race.pack(race.answer(draws, width)), len(draws.places))


def test_noise_values_are_pinned():
    ids = torch.tensor([0, 1, 49151, 200_000])
    values = exponential([NoiseKey(7, 3, 1, 5)], Stream.RACE, ids)[0]
    assert values.tolist() == pytest.approx(
        [0.51474989, 1.2985869, 0.65544238, 0.07582351], rel=1e-6
    )
    assert values.tolist() == pytest.approx(oracle.noise(7, 3, 1, 5, ids), rel=1e-5)
    # SplitMix64's published first output for the seed 0; this is the form that a GPU runs.
    assert hash_ids(torch.tensor([1]), 0).item() == 0xE220A8397B1DCDAF >> 24


@given(
    st.sampled_from([np.nan, np.inf]),
    st.integers(0, 49),
    st.builds(
        Sampling,
        st.sampled_from([0, 0.5, 1, 2]),
        st.booleans(),
        st.none() | st.just(3),
        st.none() | st.just(0.5),
        st.none() | st.just(0.2),
    ),
)
def test_no_filter_hides_a_bad_logit(value, column, sampling):
    logits = torch.linspace(-3, 3, 100).view(2, 50)
    logits[1, column] = value
    logits = torch.nn.functional.pad(logits, (0, 300))  # so that the last ask takes torch's route
    for half, width in [
        (Race(WIRE, 10, 4, IDS), 1),
        (Race(WIRE, 10, 4, IDS), ASKS),
        (Uplink(UplinkConfig("dense", None, [350], "float32"), 350), 1),
    ]:
        with pytest.raises(JobEnd, match="NaN or infinite"):
            half.answer(draws_of(logits, sampling), width)


@given(
    seeds,
    st.sampled_from([0, 0.01, 0.7, 1, 1.3, 8]),
    st.sampled_from([0.001, 1, 8, 40]),
    st.sampled_from([1, 3, 10, 1e9]),
    st.integers(1, 40),
    st.none() | st.just(5),
)
def test_the_cpu_kernel_sends_the_best_of_all_scores(seed, temperature, spread, reach, cap, top_k):
    logits = spread * torch.randn(3, 1000, generator=torch.Generator().manual_seed(seed))
    draws = draws_of(logits, Sampling(temperature, top_k=top_k), seed)
    for answer, scores in zip(
        sent(Race(WIRE, reach, cap, IDS), draws, 1), scores_of(draws), strict=True
    ):
        best = scores.sort(descending=True).values
        count = min(
            cap, int(((best >= best[0] / reach ** (1 / max(temperature, 1))) & (best > 0)).sum())
        )
        close = {"rel": 1e-5, "abs": 1e-44}
        assert [*answer.scores.values(), answer.bound] == pytest.approx(
            best[: count + 1].tolist(), **close
        )
        assert answer.scores == pytest.approx(
            {t: scores[t // 2].item() for t in answer.scores}, **close
        )


@given(seeds, st.integers(1, 4), st.integers(2, 200), st.integers(0, 12), st.sampled_from([0.1, 3]))
def test_likelihoods_are_those_of_the_whole_distributions(seed, workers, size, top, spread):
    random = np.random.default_rng(seed)
    logits = torch.tensor(spread * random.normal(size=(workers, size)), dtype=torch.float32)
    logits[0, 0] = -torch.inf
    weights = random.choice([0, 1, 3], workers) + np.eye(workers)[-1]
    weights, token, ids = weights / weights.sum(), random.integers(1, size), np.arange(size)
    inquiry = MeanInquiry(tuple(weights), token, top)
    while not isinstance(found := inquiry.advance(), Likelihoods):
        inquiry.hear({n.worker: look_up(logits[n.worker, None], ids, [n])[0] for n in found})
    each = logits.double().softmax(-1).numpy()
    p = weights @ each
    likeliest = [other for other in np.argsort(-p)[:top] if p[other]]
    assert dict(found.top) == pytest.approx(
        {other: np.log(p[other]) for other in likeliest}, abs=1e-5
    )
    assert found.logprob == pytest.approx(np.log(p[token]), abs=1e-5)
    own = [np.log(q[token]) if weight else None for q, weight in zip(each, weights, strict=True)]
    assert found.workers == pytest.approx(own, abs=1e-5)


def test_noise_is_uniform_and_independent():
    base, size = NoiseKey(0, 4, 2, 9), 200_000
    near = [
        base,
        base._replace(prompt=5),
        base._replace(sample=3),
        base._replace(position=10),
        NoiseKey(0, 2, 4, 9),
    ]
    ids = torch.arange(size)
    rows = [
        *exponential(near, Stream.RACE, ids),
        exponential([base._replace(seed=1)], Stream.RACE, ids)[0],
        exponential([base], Stream.DRAFT, ids)[0],
    ]
    assert all(row.isfinite().all() and row.min() > 0 for row in rows)
    first, *others = [1 - np.exp(-row.double().numpy()) for row in rows]
    assert stats.kstest(first, "uniform").pvalue > 1e-3
    for other in [*others, *(np.roll(first, lag) for lag in (1, 2, 256, 65536))]:
        assert (
            stats.chisquare(np.histogram2d(first, other, 16, [[0, 1]] * 2)[0].ravel()).pvalue > 1e-4
        )
    draws = [uniform(NoiseKey(0, 0, 0, position), Stream.ACCEPT) for position in range(5000)]
    assert stats.kstest(draws, "uniform").pvalue > 1e-3


def test_noise_is_right_where_the_winners_are():
    places = [NoiseKey(0, 0, 0, position) for position in range(1000)]
    least, first = exponential(places, Stream.RACE, torch.arange(50_000)).min(-1)
    assert stats.kstest(least * 50_000, "expon").pvalue > 1e-3
    assert stats.kstest(first / 50_000, "uniform").pvalue > 1e-3
    assert (least.double() * 2**32 % 1 != 0).any()  # finer than 32 bits


@given(seeds, st.integers(1, 6), st.integers(2, 80), st.sampled_from([1, 3, 10]), st.integers(1, 4))
def test_a_decision_is_always_the_argmax(seed, workers, size, reach, cap):
    random = np.random.default_rng(seed)
    # Few distinct values, so that ties and zeros are common.
    scores = torch.tensor(
        random.choice([0, 0, 0.125, 0.5, 1, 4], (workers, size)), dtype=torch.float32
    )
    scores[:, random.integers(size)] += 0.125
    weights = random.choice([0, 0.25, 1], workers) + np.eye(workers)[0]
    draws, race = draws_of(scores.log(), Sampling(temperature=0)), Race(WIRE, reach, cap, IDS)
    params = SamplingParams(draws.sampling, tuple(weights.tolist()))
    truth = 2 * np.argmax(
        sum(w * p.double().numpy() for w, p in zip(weights, scores_of(draws), strict=True))
    )
    decisions = [
        winner(params, dict(enumerate(sent(race, draws, width)))) for width in range(1, ASKS + 1)
    ]
    assert set(decisions) <= {truth, None}
    assert decisions[-1] == truth


@given(
    seeds,
    st.sampled_from([0.3, 1.0, 1.7]),
    st.none() | st.integers(1, 60),
    st.none() | st.floats(0.01, 0.999),
    st.none() | st.floats(0.01, 1),
    st.booleans(),
)
def test_filters_keep_what_transformers_keeps(seed, temperature, top_k, top_p, min_p, has_ties):
    logits = 2 * torch.randn(50, generator=torch.Generator().manual_seed(seed))
    logits = logits.round() if has_ties else logits
    kept = probabilities(logits[None], Sampling(temperature, False, top_k, top_p, min_p))[0] > 0
    wanted = oracle.support(logits, temperature, top_k, top_p, min_p)
    # By value: which of several tied tokens top-p cuts is up to an unstable sort in transformers.
    assert sorted(logits[kept]) == sorted(logits[wanted])


@given(
    seeds, st.integers(1, 4), st.sampled_from([2, 50, 70_000]), st.floats(0, 1), st.floats(0.1, 20)
)
def test_the_papers_bounds(seed, workers, size, share, sharpness):
    generator = torch.Generator().manual_seed(seed)
    q, *each = (
        (sharpness * torch.randn(workers + 1, size, generator=generator))
        .double()
        .softmax(-1)
        .float()
    )
    weights, k = np.random.default_rng(seed).dirichlet([1] * workers), max(1, int(share**4 * size))
    schemes = [Scheme(name) for name in ("renormalize", "redistribute")]
    figures = audit(each, weights.tolist(), q, [scheme.build(k, size) for scheme in schemes])
    epsilon, error, bias = (figures[f"audit_{name}"] for name in ("epsilon", "local_error", "bias"))
    assert error[0] == pytest.approx(2 * epsilon[0], abs=1e-5)
    assert (error[1] <= 2 * epsilon[1] + 1e-5).all()
    assert (bias <= 2 * epsilon @ weights + 1e-5).all()
    assert (abs(figures["audit_acceptance"] - figures["acceptance"]) <= bias / 2 + 1e-5).all()
    for scheme in schemes:
        compressor = scheme.build(k, size, "float16")
        data = compressor.encode(each[0])
        assert compressor.rebuild(data).min() >= 0
        assert compressor.rebuild(data).sum() == pytest.approx(1, abs=1e-5)
        assert epsilon_of(data) == epsilon[0, 0]


def test_an_empty_residual_falls_back_to_the_estimate():
    p, q = torch.tensor([0, 0, 0.5]), torch.tensor([0, 0.5, 0.5])
    assert verify(p, (1, q), NoiseKey(0, 0, 0, 0), is_greedy=False) == 2
