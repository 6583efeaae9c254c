"""Turns text into the terms that BM25 matches, with no need to know its language."""

import unicodedata

import regex
import Stemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS, STOPWORDS_GERMAN

_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
# These scripts put no spaces between words, or (Korean) join particles to them.
_UNSPACED_RUN = regex.compile(
    r"([\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]+)"
)
_PREFIX_LETTERS = 5
_STOP_WORD_LISTS = [
    frozenset(word.casefold() for word in words) for words in (STOPWORDS_EN_PLUS, STOPWORDS_GERMAN)
]


def words_of(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\N{SOFT HYPHEN}", "")
    words: list[str] = _WORD.findall(plain)
    return words


def stop_words_for(words: list[str]) -> frozenset[str]:
    """Takes one language's list, because German's holds English words such as "war" and "die"."""
    return max(_STOP_WORD_LISTS, key=lambda stop_words: len(stop_words.intersection(words)))


class Analyzer:
    """A stemmer is not thread-safe, so each index has its own analyzer."""

    def __init__(self) -> None:
        self._english, self._german = Stemmer.Stemmer("english", 0), Stemmer.Stemmer("german", 0)

    def terms_of(self, word: str) -> list[str]:
        terms: list[str] = []
        for index, run in enumerate([word] if word.isascii() else _UNSPACED_RUN.split(word)):
            if index % 2:
                # Most Chinese words have one or two characters.
                terms += [*run, *(run[start : start + 2] for start in range(len(run) - 1))]
            elif run:
                terms.append(self._german.stemWord(self._english.stemWord(run)))
                # A word's start finds compounds, and inflections in the other languages.
                terms.append(f"{run[:_PREFIX_LETTERS]}*")
        return terms
