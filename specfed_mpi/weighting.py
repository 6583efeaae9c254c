"""Weights for one prompt. A worker that would have almost no say is left out."""

import decimal
import math
from collections.abc import Sequence

NEGLIGIBLE_SHARE = 0.01  # This is a share of the heaviest worker's weight.
_DECIMALS = decimal.Context(prec=20, rounding=decimal.ROUND_HALF_EVEN, traps=[])


def without_negligible(weights: Sequence[float]) -> list[float]:
    """Sets each weight under 1% of the heaviest to 0, and scales the others to sum to 1.

    A product's weights may be negative, so their sizes are compared.
    """
    threshold = NEGLIGIBLE_SHARE * max(map(abs, weights))
    kept = [float(weight) if abs(weight) >= threshold else 0.0 for weight in weights]
    total = math.fsum(kept)
    return [weight / total for weight in kept]


def softmax(logits: Sequence[float]) -> list[float]:
    """Weights in proportion to the logits' exponentials, without the negligible ones.

    The output depends on the weights' last bits, so these must be the same on every machine.
    decimal's `exp` is correctly rounded, and neither numpy's nor the C library's is.
    """
    gaps = (_DECIMALS.create_decimal_from_float(logit - max(logits)) for logit in logits)
    return without_negligible([float(_DECIMALS.exp(gap)) for gap in gaps])


def by_likelihood(weights: Sequence[float], log_likelihoods: Sequence[float]) -> list[float]:
    """Weights in proportion to each given weight times its likelihood."""
    priors = (float(_DECIMALS.ln(decimal.Decimal(weight))) for weight in weights)
    return softmax([prior + log for prior, log in zip(priors, log_likelihoods, strict=True)])
