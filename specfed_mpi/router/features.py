"""Turns a prompt into the hash buckets of its character 3-grams and 4-grams."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Content = str | list[dict[str, Any]]  # a row's `prompt`: text, or messages
# Router files depend on everything below, so a change to it needs a new version of their format.
_BUCKET_BITS = 15
BUCKET_COUNT = 2**_BUCKET_BITS
_NGRAM_LENGTHS = (3, 4)
_START, _END = "\x02", "\x03"
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, as in Fibonacci hashing


def text_of(content: Content) -> str:
    """Joins a conversation's messages, so that one user message reads like its plain text."""
    if isinstance(content, str):
        return content
    return "\n".join(message["content"] for message in content)


def buckets_of(text: str) -> NDArray[np.intp]:
    """Returns, in order, each bucket that at least one of the text's n-grams falls into."""
    encoded = (_START + text + _END).encode("utf-32-le", "surrogatepass")
    characters = np.frombuffer(encoded, "<u4").astype(np.uint64)
    is_hit, hashes = np.zeros(BUCKET_COUNT, bool), characters * _MULTIPLIER
    for length in range(2, max(_NGRAM_LENGTHS) + 1):
        # Each hash takes in the next character. The products wrap around at 2⁶⁴.
        hashes = (hashes[:-1] + characters[length - 1 :]) * _MULTIPLIER
        if length in _NGRAM_LENGTHS:
            is_hit[hashes >> np.uint64(64 - _BUCKET_BITS)] = True
    return np.flatnonzero(is_hit)


def feature_value(bucket_count: int) -> float:
    """Every bucket that a prompt hits has this value, which gives its features a length of 1."""
    return float(1 / np.sqrt(max(bucket_count, 1)))
