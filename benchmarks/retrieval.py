"""Measures how often a search finds a question's paragraph: python benchmarks/retrieval.py DATA

DATA holds xquad_en.jsonl and xquad_de.jsonl, whose rows have an `id` (ARTICLE/NUMBER), a `text`
and `questions`, each with its `question` and `answer`. The peer is bm25s, told the language.
"""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import bm25s
import numpy as np
import Stemmer
from huggingface_hub import constants

from specfed_mpi.documents.corpus import open_corpus

LANGUAGES = {"en": "english", "de": "german"}
RESAMPLES = 10_000


def plain_bm25s(paragraphs, questions, language, stemmer):
    """Returns the text that each question finds."""
    texts = [paragraph["text"] for paragraph in paragraphs]
    options = {"stopwords": language, "stemmer": stemmer, "show_progress": False}
    index = bm25s.BM25()
    index.index(bm25s.tokenize(texts, **options), show_progress=False)
    best, _ = index.retrieve(bm25s.tokenize(questions, **options), k=1, show_progress=False)
    return [texts[number] for number in best[:, 0]]


def ours(path, questions, embedding_model=None):
    corpus = open_corpus(str(path), embedding_model=embedding_model)
    return [getattr(corpus.search(question), "text", "") for question in questions]


def write_articles(folder, paragraphs):
    """Writes a file for each article, so that the search must find the paragraphs' ends itself."""
    articles = defaultdict(list)
    for paragraph in paragraphs:
        articles[paragraph["id"].rpartition("/")[0]].append(paragraph["text"])
    folder.mkdir()
    for number, texts in enumerate(articles.values()):
        (folder / f"{number}.txt").write_text("\n\n".join(texts))
    return folder


def grades(paragraphs, found):
    """Returns [questions, 2]: whether the text found is of the right paragraph, and answers it."""
    asked = [(p["text"].strip(), q["answer"]) for p in paragraphs for q in p["questions"]]
    rows = []
    for (paragraph, answer), text in zip(asked, found, strict=True):
        # A passage may be a part of its paragraph, or hold a short neighbour as well.
        pieces = [piece.strip() for piece in text.split("\n\n") if piece.strip()]
        right = [piece for piece in pieces if piece in paragraph]
        rows.append((bool(right), any(answer in piece for piece in right)))
    return np.array(rows, dtype=float)


def interval(paragraphs, differences):
    """Returns a 95% interval of the mean. It resamples paragraphs, whose questions are alike."""
    counts = np.array([len(paragraph["questions"]) for paragraph in paragraphs])
    sums = np.add.reduceat(differences, counts.cumsum() - counts)
    drawn = np.random.default_rng(0).integers(len(counts), size=(RESAMPLES, len(counts)))
    return np.percentile(100 * sums[drawn].sum(1) / counts[drawn].sum(1), [2.5, 97.5])


def compare(table, language, scratch, embedding_models):
    paragraphs = [json.loads(line) for line in table.open()]
    questions = [q["question"] for paragraph in paragraphs for q in paragraph["questions"]]
    print(f"{table.name}: {len(paragraphs)} paragraphs, {len(questions)} questions")
    stemmer = Stemmer.Stemmer(LANGUAGES[language])
    found = {
        "bm25s": plain_bm25s(paragraphs, questions, language, None),
        "bm25s with a stemmer": plain_bm25s(paragraphs, questions, language, stemmer),
        "ours, a row for each paragraph": ours(table, questions),
        "ours, a file for each article": ours(
            write_articles(scratch / language, paragraphs), questions
        ),
        **{model: ours(table, questions, model) for model in embedding_models},
    }
    peer = grades(paragraphs, found["bm25s with a stemmer"])
    for name, texts in found.items():
        graded = grades(paragraphs, texts)
        low, high = interval(paragraphs, graded[:, 0] - peer[:, 0])
        print(
            f"  {name}: right paragraph {graded[:, 0].mean():.1%} ({low:+.1f} to {high:+.1f} "
            f"points over bm25s with a stemmer), with the answer {graded[:, 1].mean():.1%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES, default=list(LANGUAGES))
    parser.add_argument("--embedding-models", nargs="+", default=[])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # The indexes go to a scratch folder, and the models stay in the hub's usual cache.
        os.environ["HF_HOME"] = constants.HF_HOME
        os.environ["XDG_CACHE_HOME"] = scratch
        for language in options.languages:
            table = options.data / f"xquad_{language}.jsonl"
            compare(table, language, Path(scratch), options.embedding_models)


if __name__ == "__main__":
    main()
