"""A teacher's output, against plain transformers."""

import json

import datasets
import numpy as np
import oracle
import pytest
import tiny
import torch
from bench import LETTERS
from test_resume import STOP_EARLY

from specfed_mpi.merge import merge
from specfed_mpi.system.resources import LogitLimits
from specfed_mpi.worker.token_reader import TokenReader

ROW_BYTES = 4 * 300
PAIRS = [("a", " the fox jumps"), ("the dog", "Grüße"), ("b", LETTERS[:70]), ("no text", "")]


@pytest.fixture
def job(zoo, tmp_path):
    lines = (json.dumps({"prompt": prompt, "text": text}) for prompt, text in PAIRS)
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    source = {"prompts": tmp_path / "p.jsonl", "score": True, "reference_field": "text"}
    return source | {"workers": zoo.workers, "teacher_top_k": 20}


def opened(folder):
    return datasets.Dataset.from_parquet(
        str(folder / "teacher.parquet"), cache_dir=str(folder.parent)
    )


def teacher(workers, prompt, tokens, weights, temperature, combine):
    """The ensemble's log-probabilities [positions, V]. Each worker reads its own prompt."""
    logits = [
        oracle.logits(w, oracle.prompt_tokens(w, prompt) + tokens)[-len(tokens) - 1 : -1]
        for w in workers
    ]
    logs = (torch.stack(logits).double() / temperature).log_softmax(-1)
    weights = torch.tensor(weights).double()[:, None, None] / sum(weights)
    if combine == "product":
        return (weights * logs).sum(0).log_softmax(-1)
    return (weights * logs.exp()).sum(0).log()


def recall_without_a_pass(reader, at, recall=TokenReader.recall):
    before, rows = reader.runner.rows_computed, recall(reader, at)
    assert reader.runner.rows_computed == before
    return rows


@pytest.mark.parametrize(
    ("weights", "temperature", "combine", "top_k", "held_bytes"),
    [
        ([1, 3], 1, "mean", 20, 33 * ROW_BYTES),
        ([1, 1], 2.5, "mean", 5, 0),  # Second asks must then compute the logits again.
        ([0, 1], 0.5, "mean", 256, 2**28),
        ([3, -1], 2, "product", 20, 12 * ROW_BYTES),  # A round then reads 12 positions.
    ],
)
def test_the_arrays_are_the_ensembles(
    world, zoo, job, weights, temperature, combine, top_k, held_bytes
):
    limits = {
        "specfed_mpi.worker.reader.logit_limits": lambda _: LogitLimits(held_bytes, 2**27, 2**14)
    }
    if held_bytes:  # The server then knows the limit, and nothing is computed twice.
        limits["specfed_mpi.job.driving.logit_limits"] = lambda is_gpu: LogitLimits(
            held_bytes, 0, 0
        )
        limits["specfed_mpi.worker.token_reader.TokenReader.recall"] = recall_without_a_pass
    job |= {"weights": weights, "combine": combine, "teacher_top_k": top_k}
    run = world.run(patches=limits, **job, score_temperature=temperature)
    rows = opened(run.folder).with_format("torch")
    assert run.table("rounds")["committed_tokens"].sum() == run.summary["generated_tokens"]
    assert list(map(int, rows["index"])) == [0, 1, 2] and "error" in run.rows[3]
    for (prompt, text), row, line in zip(PAIRS, rows, run.rows, strict=False):
        tokens = tiny.byte_tokenizer().encode(text, add_special_tokens=False)
        read = oracle.prompt_tokens(zoo.workers[0 if weights[0] else 1], prompt)
        mask = row["mask"]
        assert row["input_ids"].tolist() == read + tokens and read[0] == 0
        assert row["input_ids"][1:][mask[:-1]].tolist() == tokens and not mask[-1]
        logs = teacher(zoo.workers, prompt, tokens, weights, temperature, combine)
        best = logs.topk(top_k).values
        assert np.allclose(row["top_logprobs"][mask], best, atol=1e-3)
        assert np.allclose(logs.gather(-1, row["top_ids"][mask]), best, atol=1e-3)
        assert np.allclose(row["rest_mass"][mask], 1 - best.exp().sum(-1), atol=1e-4)
        total = logs[range(len(tokens)), tokens].sum().item()
        assert line["logprob"] == pytest.approx(total, abs=1e-2)


def test_the_file_survives_resuming_and_merging(world, job, tmp_path, monkeypatch):
    monkeypatch.setattr("specfed_mpi.records.teacher._ENTRIES_PER_GROUP", 1)
    job |= {"batch_size": 1}
    whole, stopped = world.run(**job), world.attempt(STOP_EARLY, **job)
    world.run(**job, out=stopped.folder)
    for shard in range(2):
        world.run(**job, shard=f"{shard}/2", out=tmp_path / "out")
    merge(tmp_path / "out")
    first, *others = (opened(f).to_dict() for f in (whole.folder, stopped.folder, tmp_path / "out"))
    assert stopped.code == 75 and others == [first, first]


def test_a_plain_text_follows_the_start_token_and_may_outgrow_the_context(world, tmp_path):
    model = tiny.save(
        tmp_path / "m", tiny.build(vocab_size=8, max_position_embeddings=8), tiny.word_tokenizer()
    )
    run = world.run(workers=model, prompt=" ".join("abcdef" * 2), score=True, teacher_top_k=10)
    (row,) = opened(run.folder).with_format("numpy")
    assert row["input_ids"].tolist() == [0, *[2, 3, 4, 5, 6, 7] * 2] and row["mask"].sum() == 12
    # The vocabulary has 8 tokens, so two places are left empty.
    assert np.allclose(np.exp(row["top_logprobs"][:-1]).sum(-1), 1, atol=1e-5)
    assert np.isneginf(row["top_logprobs"][:-1, 8:]).all() and row["rest_mass"].max() < 1e-5


def test_bytes_and_generation_are_refused(world, job, zoo):
    assert "share a tokenizer" in world.refusal(**job, unit="byte")
    assert "needs --score" in world.refusal(workers=zoo.workers, teacher_top_k=5)
