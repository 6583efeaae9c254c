"""Compares a short answer with its reference word by word, as SQuAD's evaluation does."""

import re
import string
import unicodedata
from collections import Counter

ENGLISH_ARTICLES = frozenset({"a", "an", "the"})
GERMAN_ARTICLES = frozenset(
    {"der", "die", "das", "den", "dem", "des", "ein", "eine", "einen", "einem", "einer", "eines"}
)
# Thai, Japanese and Chinese put no spaces between words, so each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
# A point or comma between digits is part of a number, and so is not matched here.
_SYMBOL_OUTSIDE_NUMBER = re.compile(r"(?!(?<=\d)[.,]\d)[^\w\s]|_")
_SYMBOL = re.compile(r"[^\w\s]|_")


def _words(text: str, symbols: re.Pattern[str], replacement: str) -> list[str]:
    """Returns the words in lower case, with `replacement` in place of punctuation."""

    def replaced(symbol: re.Match[str]) -> str:
        is_punctuation = unicodedata.category(symbol[0])[0] == "P"
        return replacement if is_punctuation or symbol[0] in string.punctuation else symbol[0]

    text = _THOUSANDS_COMMA.sub("", unicodedata.normalize("NFKC", text).casefold())
    return _WORD.findall(symbols.sub(replaced, text))


def _without_articles(
    answer: list[str], reference: list[str], articles: frozenset[str]
) -> tuple[list[str], list[str]]:
    """A reference that is nothing but an article, such as the choice A, keeps it."""
    dropped = frozenset() if articles.issuperset(reference) else articles
    return [w for w in answer if w not in dropped], [w for w in reference if w not in dropped]


def f1(articles: frozenset[str], answer: str, reference: str) -> float:
    """Returns the harmonic mean of the words' precision and recall, from 0 to 1."""
    given, wanted = _without_articles(
        _words(answer, _SYMBOL, ""), _words(reference, _SYMBOL, ""), articles
    )
    if not wanted:
        return float(answer.strip() == reference.strip())
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))


def contains(articles: frozenset[str], answer: str, reference: str) -> bool:
    """Says whether the reference's words stand together, whole and in order, in the answer.

    Punctuation parts words here, so "Denver's" contains "Denver", and "3.5" does not contain "3".
    """
    given, wanted = _without_articles(
        _words(answer, _SYMBOL_OUTSIDE_NUMBER, " "),
        _words(reference, _SYMBOL_OUTSIDE_NUMBER, " "),
        articles,
    )
    if not wanted:
        return reference.strip() in answer
    return f" {' '.join(wanted)} " in f" {' '.join(given)} "
