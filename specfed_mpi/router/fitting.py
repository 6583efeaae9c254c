"""Fits a router to a scoring run's numbers, and cross-validates it."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from specfed_mpi.report.scored import FOLD_COUNT, Floats, ScoredTokens, relative_probabilities
from specfed_mpi.router.features import BUCKET_COUNT, buckets_of, feature_value, text_of
from specfed_mpi.router.model import Router
from specfed_mpi.weighting import without_negligible

# The loss is in nats, plus a strength times half the sum of the squared coefficients.
STRENGTHS = (100.0, 10.0, 1.0, 0.1, 0.01, 0.001)
_BIAS_STRENGTH = 0.01  # It only keeps a useless worker's bias finite.
_TOLERANCE = 1e-6  # The search ends once a step gains less than this share of the loss.
_THREAD_POOLS = ThreadpoolController()


class Parameters(NamedTuple):
    bias: Floats  # [workers]
    coefficients: Floats  # [features, workers]

    def weights(self, features: sparse.csr_array) -> Floats:
        """Returns the softmax for [prompts, features], as [prompts, workers]."""
        weights: Floats = special.softmax(self.bias + features @ self.coefficients, axis=1)
        return weights


@dataclass(frozen=True)
class FittedRouter:
    router: Router
    strength: float
    folds: NDArray[np.intp]  # [prompts]
    # [prompts, workers]. Neither the coefficients nor the strength behind a row saw its prompt.
    held_out_weights: Floats


def _features(texts: list[str]) -> tuple[sparse.csr_array, NDArray[np.intp]]:
    """Returns [prompts, features], and the bucket of each feature. Unused buckets are left out."""
    rows = [buckets_of(text) for text in texts]
    counts = [len(row) for row in rows]
    buckets, columns = np.unique(np.concatenate(rows), return_inverse=True)
    values = np.repeat([feature_value(count) for count in counts], counts)
    shape = len(texts), len(buckets)
    return sparse.csr_array((values, columns, np.cumsum([0, *counts])), shape), buckets


def _folds(texts: list[str]) -> NDArray[np.intp]:
    """Deals the prompts at random, so that no order in the input keeps a task in one fold.

    Copies of a prompt share a fold, or a router would be judged on what it had learnt by heart.
    """
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    folds = np.random.default_rng(0).permutation(len(numbers)) % FOLD_COUNT
    return folds[[numbers[text] for text in texts]]


class _Training:
    """The loss of the workers' weighted mean on some of a run's prompts."""

    def __init__(
        self, scored: ScoredTokens, features: sparse.csr_array, is_used: NDArray[np.bool_]
    ) -> None:
        tokens = is_used[scored.prompt_numbers]
        self._features = features[is_used]
        self._prompt_numbers = (np.cumsum(is_used) - 1)[scored.prompt_numbers[tokens]]
        self._token_counts = np.bincount(self._prompt_numbers)[:, None]  # [prompts, 1]
        self._probabilities = relative_probabilities(scored.worker_logprobs[tokens])
        self._worker_count = self._probabilities.shape[1]

    def _parameters(self, flat: Floats) -> Parameters:
        rows = flat.reshape(-1, self._worker_count)
        return Parameters(rows[0], rows[1:])

    def _loss_and_gradient(self, flat: Floats, strength: float) -> tuple[float, Floats]:
        bias, coefficients = parameters = self._parameters(flat)
        weights = parameters.weights(self._features)
        terms = weights[self._prompt_numbers] * self._probabilities  # [tokens, workers]
        mixture = np.einsum("tw->t", terms)
        # A worker's logit should rise where its share of the tokens' probability passes its weight.
        shares = [np.bincount(self._prompt_numbers, column / mixture) for column in terms.T]
        by_logit = self._token_counts * weights - np.transpose(shares)  # [prompts, workers]
        penalty = _BIAS_STRENGTH * (bias**2).sum() + strength * (coefficients**2).sum()
        by_bias = by_logit.sum(0) + _BIAS_STRENGTH * bias
        by_coefficient = self._features.T @ by_logit + strength * coefficients
        return penalty / 2 - np.log(mixture).sum(), np.vstack([by_bias, by_coefficient]).ravel()

    def fit(self, strength: float) -> Parameters:
        """Starts from equal weights, since a worker whose weight is near 0 has no gradient."""
        start = np.zeros((1 + self._features.shape[1]) * self._worker_count)
        # BLAS's threads gain nothing on these vectors, and spin where the cores are shared.
        with _THREAD_POOLS.limit(limits=1):
            result = optimize.minimize(
                self._loss_and_gradient,
                start,
                args=(strength,),
                method="L-BFGS-B",
                jac=True,
                options={"ftol": _TOLERANCE, "maxcor": 5},
            )
        return self._parameters(result.x)


def fit_router(scored: ScoredTokens, workers: list[str]) -> FittedRouter:
    """Chooses the strength by cross-validation, and then fits on all the prompts.

    The held-out weights come from nested cross-validation: each fold's strength is chosen by
    cross-validation over the other folds. Their gain is therefore not flattered by the choice.
    """
    texts = [text_of(prompt) for prompt in scored.prompts]
    (features, buckets), folds = _features(texts), _folds(texts)
    all_folds = range(FOLD_COUNT)
    # By the folds that training left out: [strengths, prompts, workers], and [strengths, folds].
    weights: dict[frozenset[int], Floats] = {}
    nats: dict[frozenset[int], Floats] = {}
    splits = [*combinations(all_folds, 1), *combinations(all_folds, 2)]
    for split in tqdm(splits, "Cross-validating", unit="split", leave=False, delay=2):
        training = _Training(scored, features, ~np.isin(folds, split))
        by_strength = [training.fit(strength).weights(features) for strength in STRENGTHS]
        as_used = np.array([list(map(without_negligible, one.tolist())) for one in by_strength])
        weights[frozenset(split)] = as_used
        nats[frozenset(split)] = np.array(
            [np.bincount(folds, scored.nats_under(one)) for one in as_used]
        )

    def best_strength(unseen: Iterable[int]) -> int:
        """Returns the strength's number, chosen without the `unseen` folds."""
        others = set(all_folds).difference(unseen)
        return int(np.argmin(sum(nats[frozenset([*unseen, fold])][:, fold] for fold in others)))

    held_out = np.empty((len(texts), len(workers)))
    for fold in all_folds:
        held_out[folds == fold] = weights[frozenset([fold])][best_strength([fold]), folds == fold]
    strength = STRENGTHS[best_strength([])]
    parameters = _Training(scored, features, np.ones(len(texts), bool)).fit(strength)
    coefficients = np.zeros((BUCKET_COUNT, len(workers)))
    coefficients[buckets] = parameters.coefficients
    return FittedRouter(Router(workers, parameters.bias, coefficients), strength, folds, held_out)
