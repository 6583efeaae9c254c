"""--score and --choices-field against the oracle."""

import json

import numpy as np
import oracle
import pytest
import tiny
from bench import LETTERS
from mpi_jobs import Run
from test_resume import STOP_EARLY

from specfed_mpi import report
from specfed_mpi.errors import InputError
from specfed_mpi.merge import merge
from specfed_mpi.prompts.choices import meant_choice
from specfed_mpi.report.scored import fit_weights

TOKENIZER = tiny.byte_tokenizer()


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def truth(workers, prompt, tokens, weights=None):
    """The ensemble's log-likelihood, and then each worker's."""
    mixed, each = oracle.logprobs(workers, prompt, tokens, weights)
    return [one[range(len(tokens)), tokens].sum() for one in (mixed, *each)]


@pytest.fixture
def job_on(zoo, tmp_path):
    def job_on(rows, **options):
        (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return {"workers": zoo.workers, "prompts": tmp_path / "p.jsonl"} | options

    return job_on


def test_references_are_scored_as_continuations(mpi_world, zoo, job_on):
    greedy = oracle.generate(zoo.workers, "b", 0, limit=5, weights=[1, 3], temperature=0, ends=())
    rows = [
        {"prompt": "a", "text to score": [" the fox", "Grüße"]},
        {"prompt": "the dog", "text to score": "\n"},
        {"prompt": "no reference"},
        {
            "prompt_token_ids": [oracle.prompt_tokens(w, "b") for w in zoo.workers],
            "reference_token_ids": greedy,
        },
    ]
    run = mpi_world.run(
        **job_on(rows, score=True, reference_field="text to score", weights=[1, 3], logprobs=2)
    )
    *scored, missing, given = run.rows
    assert [(row["sample"], row["text"]) for row in scored] == [
        (0, " the fox"),
        (1, "Grüße"),
        (0, "\n"),
    ]
    for row in scored:
        assert row["token_ids"] == encode(row["text"]) and not row["is_greedy"]
        wanted = truth(zoo.workers, row["prompt"], row["token_ids"], [1, 3])
        assert [row["logprob"], *row["worker_logprobs"]] == pytest.approx(wanted, abs=1e-3)
        mixed = oracle.logprobs(zoo.workers, row["prompt"], row["token_ids"], [1, 3])[0]
        tops = [[other["token_id"] for other in entry["top"]] for entry in row["logprobs"]]
        assert tops == np.argsort(-mixed)[:, :2].tolist()
    assert missing["error"] == "There is no text to score."
    assert given["is_greedy"]


def test_is_greedy_where_the_workers_disagree(world, zoo, job_on):
    context = [0, 70]
    rows = [{"prompt_token_ids": context, "reference_token_ids": [token]} for token in range(300)]
    for combine, logs in [
        ("mean", oracle.logprobs(zoo.workers, tuple(context), [0])[0][0]),
        ("product", oracle.product(zoo.workers, [tuple(context)] * 2, [], [1, 1])),
    ]:
        scored = world.run(**job_on(rows, score=True, combine=combine)).rows
        assert [row["logprob"] for row in scored] == pytest.approx(logs, abs=5e-4)
        assert [row["index"] for row in scored if row["is_greedy"]] == [logs.argmax()]


def test_a_raw_prompts_last_space_starts_the_text(world, zoo, job_on):
    rows = [{"prompt": "jumps ", "r": "the fox"}, {"prompt": "jumps th", "r": "e fox"}]
    spaced, split = world.run(**job_on(rows, score=True, reference_field="r", chat="off")).rows
    wanted = truth(zoo.workers, tuple(TOKENIZER.encode("jumps")), encode(" the fox"))
    assert spaced["logprob"] == pytest.approx(wanted[0], abs=1e-3)
    assert TOKENIZER.decode(split["token_ids"]) == "e fox"


def test_a_long_plain_text_is_scored_in_windows(world, tmp_path, job_on):
    model = tiny.save(tmp_path / "model", tiny.build("gpt2", max_position_embeddings=40))
    (row,) = world.run(**job_on([LETTERS[:100]], workers=model, score=True)).rows
    tokens, total = [0, *encode(LETTERS[:100])], 0.0
    for start, end in [(1, 41), (41, 81), (81, 101)]:
        logs = oracle.logits(model, tokens[end - 41 : end - 1]).log_softmax(-1)[start - end :]
        total += logs[range(end - start), tokens[start:end]].sum().item()
    assert (row["logprob"], row["windows"]) == (pytest.approx(total, abs=1e-3), 3)


def test_choices_share_their_prompt_and_the_best_is_the_answer(world, zoo, job_on, monkeypatch):
    from specfed_mpi.worker.responder import Responder

    passes, respond = [], Responder.respond

    def counting(responder, *messages):
        before, replies = responder.reader.runner.rows_computed, respond(responder, *messages)
        passes.append(responder.reader.runner.rows_computed - before)
        return replies

    monkeypatch.setattr(Responder, "respond", counting)
    choices = [" the", " fox jumps", "a b"]
    rows = [{"question": LETTERS[:200], "choices": choices, "answer": "B"}]
    (row,) = world.run(**job_on(rows, choices_field="choices", reference_field="answer")).rows
    wanted = np.array([truth(zoo.workers, LETTERS[:200], encode(text)) for text in choices])
    assert row["choice_logprobs"] == pytest.approx(wanted[:, 0], abs=1e-3)
    assert row["choice_worker_logprobs"] == pytest.approx(wanted[:, 1:], abs=1e-3)
    assert (row["text"], row["reference"]) == (choices[wanted[:, 0].argmax()], " fox jumps")
    assert 2 * 200 < sum(passes) < 2 * 250


@pytest.mark.parametrize(
    ("reference", "meant"),
    [
        ("x", "x"),
        ("b", "0"),
        (0, "1"),
        (2, "x"),
        ("2", "x"),
        ("0", "could mean"),
        (3, "is no choice"),
    ],
)
def test_a_reference_names_one_choice(reference, meant):
    choices = {"A": "1", "B": "0", "C": "x"}
    if meant in choices.values():
        assert meant_choice(reference, choices, "here") == meant
    else:
        with pytest.raises(InputError, match=meant):
            meant_choice(reference, choices, "here")


def test_scoring_resumes_shards_and_merges(world, zoo, job_on, tmp_path):
    job = job_on(zoo.prompts, score=True, batch_size=1)
    whole, stopped = world.run(**job), world.attempt(STOP_EARLY, **job)
    assert len(stopped.rows) == 2 and world.run(**job, out=stopped.folder).rows == whole.rows
    for shard in range(2):
        world.run(**job, shard=f"{shard}/2", out=tmp_path / "out")
    merge(tmp_path / "out")
    assert Run(tmp_path / "out").rows == whole.rows
    assert len(report.load_run(tmp_path / "out").logprobs) == sum(map(len, whole.tokens))


def test_fitting_finds_the_weights_that_made_the_text():
    random = np.random.default_rng(0)
    models = random.dirichlet([0.3] * 50, 3)
    tokens = random.choice(50, 40_000, p=np.array([0.6, 0.4, 0]) @ models)
    assert fit_weights(np.log(models[:, tokens].T)) == pytest.approx([0.6, 0.4, 0], abs=0.02)


def test_the_likelihood_and_weights_tables(world, zoo, job_on):
    texts = [f"{n} {LETTERS[n * 9 : n * 9 + 9]} ö" for n in range(12)]
    job = job_on(texts, score=True, weights=[1, 9])
    runs = report.load_runs([world.run(**job).folder])
    nats = -np.array([truth(zoo.workers, (0,), encode(text), [1, 9]) for text in texts]).sum(0)
    table, (_, fit) = report.likelihood_table(runs), next(report.weights_table(runs).iterrows())
    size, tokens = len("".join(texts).encode()), sum(len(encode(text)) for text in texts)
    assert list(table.index) == ["ensemble", "first", "second"]
    assert list(table["bits/byte"]) == pytest.approx(nats / np.log(2) / size, rel=1e-4)
    assert list(table["perplexity"]) == pytest.approx(np.exp(nats / tokens), rel=1e-3)
    assert fit["bits/byte as run"] == pytest.approx(table["bits/byte"].iloc[0], rel=1e-5)
    pasted = world.run(**job | {"weights": fit["fitted"].split()[1:]})
    on_its_own_text = report.likelihood_table([report.load_run(pasted.folder)])["bits/byte"].iloc[0]
    assert on_its_own_text < fit["fitted, held out"]
    assert fit["gain"] == pytest.approx(fit["bits/byte as run"] - fit["fitted, held out"])
