"""The rule that leaves a worker out of a prompt on which it has almost no say."""

import math
from collections.abc import Sequence

NEGLIGIBLE_SHARE = 0.01  # of the heaviest worker's weight


def without_negligible(weights: Sequence[float]) -> list[float]:
    """Sets each weight under 1% of the heaviest to 0, and scales the others to sum to 1.

    A product's weights may be negative, so their sizes are compared.
    """
    threshold = NEGLIGIBLE_SHARE * max(map(abs, weights))
    kept = [float(weight) if abs(weight) >= threshold else 0.0 for weight in weights]
    total = math.fsum(kept)
    return [weight / total for weight in kept]
