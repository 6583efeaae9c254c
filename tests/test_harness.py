"""The real lm-evaluation-harness, on local task files."""

import json
import subprocess
import sys
from types import SimpleNamespace

import harness_tasks
import lm_eval
import numpy as np
import oracle
import pytest
import tiny
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from specfed_mpi import Ensemble
from specfed_mpi.library.harness_model import HarnessModel


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context is shorter than some texts, and its template ends in white space."""
    tokenizer = tiny.byte_tokenizer(tiny.TEMPLATE.replace("[assistant]", "[assistant] "))
    return tiny.save(
        tmp_path_factory.mktemp("model"), tiny.build(max_position_embeddings=128), tokenizer
    )


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    return folder, harness_tasks.write(folder)


def answers(backend, tasks, **options):
    manager = TaskManager(include_path=str(tasks[0]), include_defaults=False)
    names = ["pick", "tail", "roll", "write"]
    results = lm_eval.simple_evaluate(
        backend, tasks=names, task_manager=manager, bootstrap_iters=0, **options
    )
    return {
        name: [row["filtered_resps"] for row in rows] for name, rows in results["samples"].items()
    }


def assert_same(ours, theirs):
    assert ours["write"] == theirs["write"] and any(text for (text,) in ours["write"])
    for name in ("pick", "tail", "roll"):
        assert np.array(ours[name], float) == pytest.approx(np.array(theirs[name], float), rel=1e-5)


def test_one_worker_scores_as_the_hf_backend_does(model, tasks):
    theirs = HFLM(pretrained=model, device="cpu", dtype="float32")
    with Ensemble(workers=model) as ensemble:
        for options in ({}, {"apply_chat_template": True, "system_instruction": "Be brief."}):
            assert_same(
                answers(HarnessModel(ensemble), tasks, **options), answers(theirs, tasks, **options)
            )


def test_the_command_and_each_workers_own_template(zoo, tasks, tmp_path):
    command = [sys.executable, "-m", "specfed_mpi.harness", "--tasks", tasks[1][1], "--limit", "1"]
    command += [
        "--model_args",
        f"workers={'+'.join(zoo.workers)},weights=1+3",
        "--apply_chat_template",
    ]
    command += ["--log_samples", "--output_path", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr[-3000:]
    (sample,) = map(json.loads, next(tmp_path.rglob("samples_*.jsonl")).read_text().splitlines())
    tokens = tiny.byte_tokenizer().encode(" the fox", add_special_tokens=False)
    mixed = oracle.logprobs(zoo.workers, sample["doc"]["long"], tokens, [1, 3])[0]
    wanted = mixed[range(len(tokens)), tokens].sum()
    assert float(sample["filtered_resps"][0][0]) == pytest.approx(wanted, abs=1e-3)


def test_on_bytes_each_worker_reads_its_own_tokens(model, tmp_path):
    other = tiny.save(tmp_path, tiny.build(), tiny.byte_tokenizer(text=tiny.TEXT[::-1]))
    with Ensemble(workers=[model, other], chat="off") as ensemble:
        backend = HarnessModel(ensemble)

        def ask(kind, *arguments):
            return getattr(backend, kind)([SimpleNamespace(args=arguments)])[0]

        pair, text = ensemble.score([("the fox", " jumps"), ("", tiny.TEXT * 5)])
        assert ask("loglikelihood", "the fox ", "jumps")[0] == pytest.approx(pair.logprob)
        assert ask("loglikelihood_rolling", text.text) == pytest.approx(text.logprob)
        (sample,) = ensemble.generate("the fox", temperature=0, max_new_tokens=5)
        assert ask("generate_until", "the fox", {"max_gen_toks": 5}) == sample.text
