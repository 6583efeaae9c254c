"""Questions over documents that are spread among workers: python benchmarks/documents.py DATA

DATA holds xquad_en.jsonl and xquad_de.jsonl. A line has a paragraph's `id`, its `text`, and its
`questions`, each with a `question` and an `answer`.
"""

import argparse
import json
import random
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import bm25s
import numpy as np
import Stemmer
import torch
from common import MEDIUM, contest, new_out, run_ours, summary_of
from peers import TransformersModel
from transformers import PreTrainedTokenizerFast

from specfed_mpi import Ensemble
from specfed_mpi.report import words
from specfed_mpi.report.intervals import RightOrWrong, compared
from specfed_mpi.settings import DEFAULT_PASSAGE_TEMPLATE

NEW_TOKENS = 16
LANGUAGES = {
    "en": ("english", "Answer:", words.ENGLISH_ARTICLES),
    "de": ("german", "Antwort:", words.GERMAN_ARTICLES),
}


class Question(NamedTuple):
    text: str
    answers: list[str]  # A right reply contains all of these.
    paragraph: int


class Study:
    def __init__(self, options, language):
        lines = (options.data / f"xquad_{language}.jsonl").read_text().splitlines()
        self.paragraphs = list(map(json.loads, lines))
        random.Random(0).shuffle(self.paragraphs)
        self.questions = [
            Question(one["question"].strip(), [one["answer"]], number)
            for number, paragraph in enumerate(self.paragraphs)
            for one in paragraph["questions"]
        ]
        random.Random(options.seed).shuffle(self.questions)
        self.language, self._reply_start, self._articles = LANGUAGES[language]
        self.settings = {"dtype": options.dtype, "temperature": 0, "max_new_tokens": NEW_TOKENS}

    def deal(self, workers, paragraphs=None):
        """Paragraph n goes to worker n modulo `workers`. Returns each worker's file."""
        folder, paths = new_out(), []
        for worker in range(workers):
            dealt = (paragraphs or self.paragraphs)[worker::workers]
            paths.append(folder / f"{worker}.jsonl")
            rows = (json.dumps({"id": one["id"], "text": one["text"]}) for one in dealt)
            paths[-1].write_text("\n".join(rows))
        return list(map(str, paths))

    def federation(self, workers, paragraphs=None):
        documents = self.deal(workers, paragraphs)
        return Ensemble(workers=[MEDIUM] * workers, documents=documents, **self.settings)

    def conversation(self, text):
        reply = {"role": "assistant", "content": self._reply_start}
        return [{"role": "user", "content": text}, reply]

    def with_bm25(self, questions, paragraphs, count=1):
        """Puts plain BM25's best paragraphs before each question."""
        split = partial(
            bm25s.tokenize,
            stopwords=self.language,
            stemmer=Stemmer.Stemmer(self.language),
            show_progress=False,
        )
        index, texts = bm25s.BM25(), [one["text"] for one in paragraphs]
        index.index(split(texts), show_progress=False)
        best, _ = index.retrieve(split([q.text for q in questions]), k=count, show_progress=False)
        return [
            DEFAULT_PASSAGE_TEMPLATE.format(
                passage="\n\n".join(texts[n] for n in found[::-1]), question=question.text
            )
            for question, found in zip(questions, best, strict=True)
        ]

    def ask(self, ensemble, texts, **settings):
        return ensemble.generate(list(map(self.conversation, texts)), **settings)

    def show(self, questions, replies):
        """`replies` has the samples of each way of answering. Each is set against the first."""
        grades = {
            name: {
                n: (all(words.contains(self._articles, s.text, a) for a in q.answers), 1)
                for n, (q, s) in enumerate(zip(questions, samples, strict=True))
            }
            for name, samples in replies.items()
        }
        for name, alone, paired in compared(RightOrWrong(), grades):
            line = "{score:.0f}% ({low:.0f} to {high:.0f})".format(**alone)
            if paired:
                line += "; {difference:+.0f} ({difference low:+.0f} to {difference high:+.0f})"
            print(f"  {name:36} {line.format(**paired)}", flush=True)


def accuracy(options, study):
    questions = study.questions[: options.questions]
    texts = [question.text for question in questions]
    with Ensemble(workers=[MEDIUM], **study.settings) as ensemble:
        replies = {
            "one model, BM25": study.ask(ensemble, study.with_bm25(questions, study.paragraphs))
        }
    for workers in options.workers:
        with study.federation(workers) as ensemble:
            samples = replies[f"{workers} workers"] = study.ask(ensemble, texts)
            replies[f"{workers} workers, equal"] = study.ask(ensemble, texts, weighting="fixed")
        weights = np.array([sample.weights for sample in samples])
        is_top = weights.argmax(1) == [question.paragraph % workers for question in questions]
        print(
            f"  {workers} workers: the right one has the top weight for {is_top.mean():.1%}, and "
            f"{(weights > 0).sum(1).mean():.2f} have a weight",
            flush=True,
        )
    study.show(questions, replies)


def weights(options, study):
    """Uses every question. The second federation lacks half of the articles."""
    texts = [question.text for question in study.questions]
    with study.federation(4) as ensemble:
        samples = study.ask(ensemble, texts, max_new_tokens=1)
    tops = [
        np.argmax(s.weights) == q.paragraph % 4
        for s, q in zip(samples, study.questions, strict=True)
    ]
    marked = np.mean([sample.unsupported for sample in samples])
    print(f"  {len(texts)} questions: top weight right {np.mean(tops):.1%}, marked {marked:.1%}")
    articles = [one["id"].partition("/")[0] for one in study.paragraphs]
    kept = set(sorted(set(articles))[::2])
    absent = [q.text for q in study.questions if articles[q.paragraph] not in kept]
    rest = [one for one, article in zip(study.paragraphs, articles, strict=True) if article in kept]
    with study.federation(4, rest) as ensemble:
        samples = study.ask(ensemble, absent[: options.questions], max_new_tokens=1)
    marked = np.mean([sample.unsupported for sample in samples])
    print(f"  {len(samples)} questions whose article is absent: marked {marked:.1%}", flush=True)


def two_passages(options, study):
    """Joins two questions whose paragraphs are with different workers."""
    pairs = zip(study.questions[::2], study.questions[1::2], strict=False)
    questions = [
        Question(f"{a.text} {b.text}", a.answers + b.answers, -1)
        for a, b in pairs
        if a.paragraph % 4 != b.paragraph % 4
    ][: options.questions // 2]
    longer = {"max_new_tokens": 3 * NEW_TOKENS}
    with Ensemble(workers=[MEDIUM], **study.settings) as ensemble:
        texts = study.with_bm25(questions, study.paragraphs, count=2)
        replies = {"one model, BM25's best two": study.ask(ensemble, texts, **longer)}
    with study.federation(4) as ensemble:
        replies["4 workers"] = study.ask(ensemble, [q.text for q in questions], **longer)
    study.show(questions, replies)


@torch.inference_mode()
def transformers_loop(study, questions, batch_size):
    """Averages four readers of one float32 model. Its search and its loading are not timed."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MEDIUM, padding_side="left")
    model = TransformersModel(MEDIUM, "float32")
    by_worker = [study.with_bm25(questions, study.paragraphs[n::4]) for n in range(4)]
    prompts = [list(map(study.conversation, texts)) for texts in zip(*by_worker, strict=True)]
    prompts.sort(key=lambda group: max(len(turns[0]["content"]) for turns in group))
    began = time.perf_counter()
    for start in range(0, len(prompts), batch_size):
        batch = [turns for group in prompts[start : start + batch_size] for turns in group]
        read = tokenizer.apply_chat_template(
            batch, continue_final_message=True, padding=True, return_tensors="pt"
        )
        tokens, mask = read["input_ids"], read["attention_mask"]
        is_done = torch.zeros(len(batch) // 4, dtype=torch.bool)
        model.start()
        for _ in range(NEW_TOKENS):
            chosen = model.probabilities(tokens, mask).unflatten(0, (-1, 4)).mean(1).argmax(-1)
            if (is_done := is_done | (chosen == tokenizer.eos_token_id)).all():
                break
            tokens = torch.cat([tokens, chosen.repeat_interleave(4)[:, None]], 1)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return len(questions) / (time.perf_counter() - began)


def speed(options, study):
    """Every run starts with empty caches, and works in float32."""
    questions = study.questions[-options.timed_questions :]
    (prompts := new_out() / "questions.json").write_text(
        json.dumps([{"messages": study.conversation(question.text)} for question in questions])
    )
    flags = ["--prompts", str(prompts), "--workers", *[MEDIUM] * 4, "--documents", *study.deal(4)]
    flags += ["--temperature", "0", "--max-new-tokens", str(NEW_TOKENS), "--device", "cpu"]
    flags += ["--dtype", "float32"]

    def ours(ranks):
        return len(questions) / summary_of(run_ours(flags, ranks=ranks))["generation_seconds"]

    entrants = {"a rank each": partial(ours, 5), "one rank": partial(ours, 2)}
    loops = {f"loop, batch {n}": partial(transformers_loop, study, questions, n) for n in (1, 4)}
    contest(options, "Questions a second", entrants, loops, unit="questions/s")


def main():
    cases = {case.__name__: case for case in (accuracy, weights, two_passages, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES, default=list(LANGUAGES))
    parser.add_argument("--workers", nargs="+", type=int, default=[4, 16])
    parser.add_argument("--questions", type=int, default=150)
    parser.add_argument("--timed-questions", type=int, default=12)
    parser.add_argument("--seed", type=int, default=1, help="chooses the questions")
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--skip", nargs="+", default=[])
    options = parser.parse_args()
    for language in options.languages:
        for case in options.cases:
            print(f"\n{language}: {case}", flush=True)
            cases[case](options, Study(options, language))


if __name__ == "__main__":
    main()
