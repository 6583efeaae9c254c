"""Searches passages by their words, with BM25."""

from array import array
from collections import defaultdict
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import bm25s
import numpy as np
import Stemmer
from bm25s.tokenization import Tokenized
from scipy.sparse import csr_matrix

from specfed_mpi.documents.passages import PassageStore
from specfed_mpi.documents.progress import ProgressLines
from specfed_mpi.documents.terms import Analyzer, stop_words_for, words_of

# Words such as "what" and "the" decide only between passages that are otherwise about equal.
_STOP_WORD_WEIGHT = 0.1
_REMEMBERED_WORDS = 2**18


class _KeywordIndex(bm25s.BM25):  # type: ignore[misc]
    nonoccurrence_array = None  # bm25s expects this of whoever builds the index.

    def build_index_from_ids(
        self, unique_token_ids: list[int], corpus_token_ids: csr_matrix, **options: Any
    ) -> dict[str, Any]:
        """Computes bm25s's default scores on whole arrays, where bm25s loops over passages.

        `corpus_token_ids` is [passages, terms], with an entry of 1 for each occurrence.
        """
        lengths = np.diff(corpus_token_ids.indptr)
        counts = corpus_token_ids.tocsc()
        counts.sum_duplicates()
        holders = np.diff(counts.indptr)  # [terms]: how many passages hold each term
        idf = np.log1p((len(lengths) - holders + 0.5) / (holders + 0.5))
        saturation = self.k1 * (1 - self.b + self.b * lengths / lengths.mean())  # [passages]
        scores = saturation.astype(np.float32)[counts.indices]
        scores += counts.data
        np.divide(counts.data, scores, out=scores)
        scores *= np.repeat(idf.astype(np.float32), holders)
        return {
            "data": scores,
            "indices": counts.indices,
            "indptr": counts.indptr,
            "num_docs": len(lengths),
        }


class KeywordSearch:
    def __init__(self) -> None:
        self.method = f"BM25 with PyStemmer {Stemmer.version()}"
        self._analyzer = Analyzer()
        self._index: Any = None

    def build(
        self, passages: PassageStore, earlier: Path | None, entry: Path, progress: ProgressLines
    ) -> None:
        """Every score depends on the whole corpus, so an earlier index is of no use."""
        vocabulary: dict[str, int] = defaultdict(count().__next__)

        @lru_cache(_REMEMBERED_WORDS)
        def packed_ids(word: str) -> bytes:
            return array("i", [vocabulary[t] for t in self._analyzer.terms_of(word)]).tobytes()

        ids, ends = array("i"), [0]
        for text in passages.texts(progress, "Found the words of {} of {} passages"):
            # BM25 divides by the mean length, so a passage without words gets an empty term.
            ids.frombytes(
                b"".join(map(packed_ids, words_of(text))) or array("i", [vocabulary[""]]).tobytes()
            )
            ends.append(len(ids))
        occurrences = csr_matrix((np.ones(len(ids), np.uint16), np.asarray(ids), ends))
        index = _KeywordIndex()
        index.index(Tokenized(occurrences, dict(vocabulary)), show_progress=False)
        progress.report("Saving the index of {} passages", len(passages))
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
