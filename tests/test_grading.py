"""What the report takes as an answer, how it grades it, and what it says of an open verdict."""

import string

import numpy as np
import pytest
from scipy import stats

from specfed_mpi.report import words
from specfed_mpi.report.grading import Answer
from specfed_mpi.report.intervals import Bootstrap, RightOrWrong
from specfed_mpi.report.reasoning import final_answer, template_opens_reasoning
from specfed_mpi.report.shares import NO_WORKER, drivers

PREFILL = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>\nFirst"}]


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"text": "<think> 4? No.</think> It is 5."}, " It is 5."),
        ({"text": "<think> 4? No"}, ""),
        ({"text": "4? No.</think>5"}, "5"),
        ({"text": "<think>a</think>b<think>c</think>d"}, "d"),
        ({"text": " add 4", "prompt": PREFILL}, ""),
        ({"text": " add 4", "prompt": "Q: q\n<think>\n"}, ""),
        ({"text": "It is 5.", "prompt": "What does <think> mean?"}, "It is 5."),
        ({"text": "[THINK]4? No.[/THINK]5", "reasoning": "4? No."}, "5"),
    ],
)
def test_only_what_follows_the_reasoning_is_the_answer(row, answer):
    assert final_answer({"prompt": "q", "finish_reason": "stop"} | row, False) == answer


def test_a_block_that_the_template_opened_is_known_from_the_other_rows():
    cut, closed = (
        {"prompt": "q", "text": text, "finish_reason": "length"} for text in ("4? N", "a</think>5")
    )
    assert final_answer(cut, template_opens_reasoning([cut, closed])) == ""
    assert (
        final_answer(cut, template_opens_reasoning([cut, closed | {"prompt": PREFILL}])) == "4? N"
    )


def squad_f1(answer, reference):
    """Follows the definition in the SQuAD paper, for ASCII text."""
    bare = str.maketrans("", "", string.punctuation)
    given, wanted = (
        [word for word in text.lower().translate(bare).split() if word not in ("a", "an", "the")]
        for text in (answer, reference)
    )
    shared = sum(min(given.count(word), wanted.count(word)) for word in set(given))
    return shared and stats.hmean([shared / len(given), shared / len(wanted)])


def test_f1_follows_squads_definition():
    random = np.random.default_rng(0)
    pool = ["The", "a", "an", "fox", "Fox,", "fox's", "3.5", "1,200", "(sea)", "well-known", "$5"]
    for _ in range(300):
        answer, reference = (" ".join(random.choice(pool, random.integers(5))) for _ in range(2))
        reference += " sea"
        assert words.f1(words.ENGLISH_ARTICLES, answer, reference) == pytest.approx(
            squad_f1(answer, reference)
        )
    german = Answer(0, 0, ("Lima", "der Fuchs"), "Ein Fuchs lief.", False)
    assert german.f1("f1-de") == pytest.approx(200 / 3)


@pytest.mark.parametrize(
    ("text", "reference", "is_right"),
    [
        ("It was the Denver Broncos.", "denver broncos", True),
        ("Denver's team", "Denver.", True),
        ("Broncos of Denver", "Denver Broncos", False),
        ("in 1924", "24", False),
        ("3.5 metres", "3", False),
        ("1200 men", "1,200", True),
        ("„Straße“", "STRASSE", True),
        ("首都是北京。", "北京", True),
        ("B", "A", False),
        ("anything", "?", False),
    ],
)
def test_contains_takes_whole_words_in_order(text, reference, is_right):
    assert Answer(0, 0, (reference,), text, False).is_right("contains") is is_right


def test_the_heaviest_agreeing_worker_drives_a_token():
    agrees = np.array([[1, 1, 1], [0, 1, 0], [0, 1, 1], [0, 0, 0], [-1, -1, -1]])
    assert list(drivers(agrees, [0.5, 0.25, 0.25])) == [0, 1, *[NO_WORKER] * 3]
    assert list(drivers(agrees, [0, 0, 1])) == [2] * 5


def test_as_many_prompts_as_named_settle_a_gap_about_four_times_in_five():
    random, ones = np.random.default_rng(0), np.ones(40)
    gains = np.array([1] * 8 + [-1] * 4 + [0] * 28)
    ours, theirs = np.c_[gains > 0, ones], np.c_[gains < 0, ones]
    for estimator in (RightOrWrong(), Bootstrap(lambda total: total[0] / total[1])):
        count = round(estimator.paired(ours, theirs)["prompts to settle"])
        larger_runs = random.choice(gains, (2000, count))
        wins, losses = ((larger_runs == sign).sum(1) for sign in (1, -1))
        assert 0.7 < (stats.binom.cdf(losses, wins + losses, 0.5) < 0.025).mean() < 0.88
