"""--combine product, and a prompt for each worker."""

import json

import numpy as np
import oracle
import pytest
from bench import MEMORY_BOUND, Bench


@pytest.mark.parametrize(
    "options",
    [
        {"weights": [1, 1]},
        {"weights": [1, 2], "temperature": 0},
        {"weights": [3, 1], "temperature": 2.5, "top_k": 5},
        {"weights": [1, 1], "temperature": 0.1},
        {"weights": [1.5, -0.5], "min_p": 0.1, "temperature": 0},
        {"weights": [1.5, -0.5], "top_p": 0.99, "temperature": 0.7},
        {"weights": [-1, 2], "top_k": 3},
        {"weights": [1, 1, -1]},
        {"weights": [0, 2, -1], "min_p": 0.05},
    ],
    ids=str,
)
def test_a_product_equals_the_oracle_whatever_the_draft_and_batch(world, zoo, options):
    workers = [*zoo.workers, zoo.draft][: len(options["weights"])]
    wanted = [
        oracle.generate_product(workers, [p] * len(workers), n, limit=12, ends=zoo.ends, **options)
        for n, p in enumerate(zoo.prompts)
    ]
    job = options | {"workers": workers, "combine": "product", "max_new_tokens": 12}
    for speed in ({"gamma": 0}, {"gamma": 4, "batch_size": 2, "reach": 1, "cap": 1}):
        assert world.run(**zoo.job | job, **speed).tokens == wanted
    bench = Bench(zoo, [*MEMORY_BOUND, MEMORY_BOUND[1]][: len(workers) + 1], batch_size=1, **job)
    assert [sequence.symbols for sequence in bench.run(zoo.prompts)] == wanted


def test_products_and_means_share_a_batch_with_their_logprobs(mpi_world, zoo, tmp_path):
    rows = [{"prompt": "a", "combine": "product", "weights": [3, -1]}, {"prompt": "a"}]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    job = zoo.job | {"prompt": None, "prompts": tmp_path / "p.json", "max_new_tokens": 6}
    product, mean = mpi_world.run(**job, logprobs=3, gamma=2, repetition_penalty=1.5).rows
    meant = {"limit": 6, "ends": zoo.ends, "penalties": {"repetition": 1.5}}
    tokens = oracle.generate_product(zoo.workers, "aa", 0, weights=[3, -1], **meant)
    assert (product["token_ids"], mean["token_ids"]) == (
        tokens,
        oracle.generate(zoo.workers, "a", 1, **meant),
    )
    for position, entry in enumerate(product["logprobs"]):
        logs = oracle.product(zoo.workers, "aa", tokens[:position], [3, -1])
        assert entry["logprob"] == pytest.approx(logs[tokens[position]], abs=5e-4)
        assert [other["token_id"] for other in entry["top"]] == list(np.argsort(-logs)[:3])


def test_guidance_reads_one_model_with_and_without_the_context(world, zoo, tmp_path):
    (tmp_path / "p.json").write_text('[{"prompt": "a", "context": "the fox", "answer": "b"}]')
    job = {"workers": [zoo.draft] * 2, "prompts": tmp_path / "p.json", "max_new_tokens": 8}
    job |= {"combine": "product", "weights": [1.5, -0.5], "reference_field": "answer"}
    run = world.run(**job, template=["{context}: {prompt}", "Say"], system=["", "s"])
    prompts = [
        "the fox: a",
        [{"role": "system", "content": "s"}, {"role": "user", "content": "Say"}],
    ]
    assert run.tokens == [
        oracle.generate_product(job["workers"], prompts, 0, limit=8, weights=[1.5, -0.5])
    ]
    assert run.rows[0]["worker_prompts"] == ["the fox: a", "Say"]
    assert "(worker 2):\n  '<s>[system]s" in run.output
    for number, text in enumerate(["{prompt}", "{answer} {prompt}"]):
        (tmp_path / str(number)).write_text(text)
    assert "see the answer" in world.refusal(**job, template_file=[tmp_path / "0", tmp_path / "1"])
