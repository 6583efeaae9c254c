"""Searches passages by their words, with BM25."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import bm25s
import Stemmer
from bm25s.tokenization import Tokenized

from specfed_mpi.documents.passages import PassageStore
from specfed_mpi.documents.progress import Progress
from specfed_mpi.documents.terms import Analyzer, stop_words_for, words_of

# Words such as "what" and "the" decide only between passages that are otherwise about equal.
_STOP_WORD_WEIGHT = 0.1
_REMEMBERED_WORDS = 2**18


class _TermIds:
    """Holds each passage's term ids as bytes, and reports progress as bm25s goes over them."""

    def __init__(self, progress: Progress) -> None:
        self.packed: list[bytes] = []
        self._progress, self._passes = progress, count(1)

    def __len__(self) -> int:
        return len(self.packed)

    def __iter__(self) -> Iterator[list[int]]:
        template = f"Weighed the words of {{}} of {{}} passages, in pass {next(self._passes)}"
        return (array("i", ids).tolist() for ids in self._progress.over(self.packed, template))


class KeywordSearch:
    def __init__(self) -> None:
        self.method = f"BM25 with PyStemmer {Stemmer.version()}"
        self._analyzer = Analyzer()
        self._index: Any = None

    def build(
        self, passages: PassageStore, earlier: Path | None, entry: Path, progress: Progress
    ) -> None:
        """Every score depends on the whole corpus, so an earlier index is of no use."""
        vocabulary: dict[str, int] = defaultdict(count().__next__)

        @lru_cache(_REMEMBERED_WORDS)
        def packed_ids(word: str) -> bytes:
            return array("i", [vocabulary[t] for t in self._analyzer.terms_of(word)]).tobytes()

        term_ids = _TermIds(progress)
        for text in passages.texts(progress, "Found the words of {} of {} passages"):
            # bm25s divides by the mean length, so a passage without words gets an empty term.
            term_ids.packed.append(
                b"".join(map(packed_ids, words_of(text))) or array("i", [vocabulary[""]]).tobytes()
            )
        index = bm25s.BM25(csc_backend="scipy")
        index.index(Tokenized(term_ids, dict(vocabulary)), show_progress=False)
        index.save(entry, show_progress=False)

    def load(self, entry: Path) -> None:
        self._index = bm25s.BM25.load(entry, allow_pickle=False, show_progress=False)

    def _scores(self, words: list[str]) -> Any:
        terms = [term for word in words for term in self._analyzer.terms_of(word)]
        return self._index.get_scores_from_ids(self._index.get_tokens_ids(terms))

    def best(self, question: str) -> int | None:
        words = list(dict.fromkeys(words_of(question)))
        stop_words = stop_words_for(words)
        scores = self._scores([word for word in words if word not in stop_words])
        scores += _STOP_WORD_WEIGHT * self._scores([word for word in words if word in stop_words])
        best = int(scores.argmax())
        return best if scores[best] > 0 else None
