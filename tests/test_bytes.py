"""Workers with different tokenizers, against the byte unit's definition."""

import json
from collections import defaultdict
from functools import cache

import architectures
import byte_oracle
import families
import numpy as np
import oracle
import pytest
import tiny
import torch
from bench import DEAR_DRAFT, DISTANT, MEMORY_BOUND, Bench
from byte_oracle import END, Reader
from hypothesis import given, settings
from hypothesis import strategies as st

from specfed_mpi import report
from specfed_mpi.worker import byte_reader, byte_text

PROMPTS = ["the fox", "größe 😀", "a seal"]
SPACES = [b"", b" ", b""]  # the second worker's template puts a space before a reply
LIMIT = 9
ROW_SETTINGS = [
    ({}, {}),
    ({"temperature": 0}, {"temperature": 0}),
    ({"temperature": 1.6, "weights": [3, 1, 1]},) * 2,
    ({"top_k": 3, "temperature": 0.7},) * 2,
    ({"combine": "product"}, {"is_product": True}),
    (
        {"combine": "product", "weights": [1, 0.5, -0.5], "min_p": 0.1},
        {"is_product": True, "weights": [1, 0.5, -0.5], "min_p": 0.1},
    ),
    ({"repetition_penalty": 1.5}, {"penalties": {"repetition": 1.5}}),
]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return tuple(families.build(tmp_path_factory.mktemp("families")))


def readers(workers, prompt, **options):
    return [Reader(w, prompt, space, **options) for w, space in zip(workers, SPACES, strict=False)]


@cache
def truth(workers, prompt, case, sample):
    options = dict(ROW_SETTINGS[case][1])
    each = readers(workers, prompt, penalties=options.pop("penalties", None))
    return byte_oracle.generate(each, 0, sample, limit=LIMIT, seed=5, **options)


@settings(max_examples=12)
@given(
    st.randoms(use_true_random=True),
    st.sampled_from([1, 3, 16]),
    st.sampled_from([256, 3000]),
    st.sampled_from([0, 1, 5, MEMORY_BOUND, DEAR_DRAFT, DISTANT]),
    st.integers(0, 2),
)
def test_any_draft_and_batch_gives_the_oracles_bytes(
    zoo, three, draw, batch_size, cache_tokens, drafting, draft
):
    options = {"batch_size": batch_size, "cache_tokens": cache_tokens, "draft": three[draft]}
    options |= {"gamma": drafting} if isinstance(drafting, int) else {"costs": drafting}
    bench = Bench(zoo, workers=three, reach=draw.choice([1, 15]), max_new_tokens=LIMIT, **options)
    cases = [(PROMPTS[case % 3], case) for case in draw.sample(range(len(ROW_SETTINGS)), 4)]
    rows = [{"prompt": text, "seed": 5, "n": 2} | ROW_SETTINGS[case][0] for text, case in cases]
    assert [(s.output().text, s.finish_reason) for s in bench.run(rows)] == [
        truth(three, text, case, sample) for text, case in cases for sample in range(2)
    ]


def test_trimming_a_long_output_changes_no_byte_and_no_probability(zoo, tmp_path, monkeypatch):
    """The first worker's contexts outgrow its room, and the second worker is recurrent."""
    workers = [
        tiny.save(tmp_path / "llama", tiny.build(), ends=[2]),
        architectures.save("qwen3_5_text", tmp_path / "recurrent"),
    ]
    bench = Bench(zoo, workers=workers, draft=workers[0], unit="byte", chat="off", gamma=1, reach=1)
    bench.link.hosts[0].responder.reader._context = 44
    rows = [
        {"prompt": "the fox ", "max_tokens": 56, "seed": 1} | extra
        for extra in ({"logprobs": 1}, {"repetition_penalty": 1.5, "frequency_penalty": 1})
    ]
    whole, lengths = bench.run(rows), []
    drop = byte_text.ByteText._drop
    monkeypatch.setattr(byte_text, "_KEPT_TOKENS", 16)
    monkeypatch.setattr(byte_text, "_TRIMMED_TOKENS", 3)
    monkeypatch.setattr(byte_text.ByteText, "_drop", lambda *a: lengths.append(a[2]) or drop(*a))
    trimmed = bench.run(rows)
    assert np.count_nonzero(lengths) > 5
    assert [one.symbols for one in trimmed] == [one.symbols for one in whole]
    after, before = ([p.likelihoods.logprob for p in run[0].positions] for run in (trimmed, whole))
    assert after == pytest.approx(before, abs=1e-3)


def test_a_job_stops_counts_resumes_and_reports(world, three, tmp_path):
    job = {"workers": list(three), "prompt": PROMPTS, "samples": 3, "max_new_tokens": LIMIT}
    run = world.run(**job, logprobs=2)
    for row in run.rows:
        assert row["token_ids"][: len(row["token_ids"]) - (row["finish_reason"] == "stop")] == (
            byte_oracle.own_tokens(three[0], row["text"])
        )
        spelled = bytes(byte for entry in row["logprobs"] for byte in entry["bytes"])
        assert spelled == row["text"].encode() and len(row["token_ids"]) <= LIMIT
    assert {row["finish_reason"] for row in run.rows} == {"stop", "length"}
    assert "different vocabularies" in run.output and "--unit auto takes bytes" in run.output
    assert run.table("rounds")["committed_tokens"].sum() == run.summary["generated_tokens"]
    each, row = readers(three, PROMPTS[0]), run.rows[0]
    for entry in row["logprobs"]:
        p = np.array([reader.distribution() for reader in each])
        assert entry["logprob"] == pytest.approx(np.log(p.mean(0)[entry["token_id"]]), abs=1e-3)
        assert entry["top"][0]["token_id"] == p.mean(0).argmax()
        for reader in each if entry["bytes"] else ():
            reader.read(entry["token_id"])
    stopped = world.run(**job, stop=["e s", "😀"]).rows
    assert [row["text"] for row in stopped] == [
        row["text"].split("e s")[0].split("😀")[0] for row in run.rows
    ]
    assert [row["text"] for row in stopped] != [row["text"] for row in run.rows]
    whole, path = run.rows, run.folder / "generations.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[::2]))
    again = world.run(**job, logprobs=2, out=run.folder, gamma=2, draft=three[1]).rows
    assert [row["token_ids"] for row in again] == [row["token_ids"] for row in whole]
    assert report.load_run(run.folder).positions["token"].max() == END


def test_a_limit_cuts_neither_a_character_nor_a_token(world, three):
    job = {"prompt": "the", "samples": 40, "chat": "off", "weights": [1, 9]}
    rows = world.run(**job, workers=[three[1], three[0]], max_new_tokens=3).rows
    assert {row["text"] for row in rows if len(row["token_ids"]) == 1} >= {" "}  # before an emoji
    rows = world.run(**job | {"weights": [9, 1]}, workers=list(three[:2]), max_new_tokens=1).rows
    assert {" theory", " shells"} <= {row["text"] for row in rows}


def test_white_space_that_ends_a_raw_prompt_is_read_as_the_next_tokens_start(mpi_world, three):
    run = mpi_world.run(workers=list(three[:2]), prompt="the fox ", chat="off", max_new_tokens=6)
    starts = [tuple(oracle.load(worker)[1].encode("the fox")) for worker in three[:2]]
    each = [Reader(worker, start, b" ") for worker, start in zip(three, starts, strict=False)]
    assert run.rows[0]["text"] == byte_oracle.generate(each, 0, limit=6)[0]


def scores(world, workers, texts, folder, **options):
    (folder / "texts.jsonl").write_text("\n".join(map(json.dumps, ({"prompt": t} for t in texts))))
    return world.run(workers=list(workers), prompts=folder / "texts.jsonl", score=True, **options)


@pytest.mark.parametrize("combine", ["mean", "product"])
def test_scores_equal_the_oracles_and_wake_any_sleeper(
    world, three, tmp_path, monkeypatch, combine
):
    if combine == "mean":  # Short strides make room for trimming within these short texts.
        monkeypatch.setattr(byte_reader, "_BYTES_AT_ONCE", 1)
        monkeypatch.setattr(byte_text, "_KEPT_TOKENS", 16)
        monkeypatch.setattr(byte_text, "_TRIMMED_TOKENS", 1)
    texts = [" ".join(families.sentences(3, 7)), "the", "theorx thx 日本\n\n\n  se"]
    run = scores(world, three, texts, tmp_path, combine=combine)
    for text, row in zip(texts, run.rows, strict=True):
        starts = [(oracle.load(worker)[1].bos_token_id,) for worker in three]
        each = [Reader(*parts) for parts in zip(three, starts, SPACES, strict=True)]
        data = text.encode()
        p = np.array([[reader.read(byte) for reader in each] for byte in data])
        if combine == "product":
            p += [
                [[1e-8 * byte_oracle.is_valid(data[:n], s) for s in range(256)]]
                for n in range(len(data))
            ]
        logs = [byte_oracle.combined(row, [1] * 3, combine == "product") for row in p]
        wanted = np.log(p[range(len(data)), :, list(data)]).sum(0)
        assert row["worker_logprobs"] == pytest.approx(wanted, abs=2e-3)
        assert row["logprob"] == pytest.approx(
            np.array(logs)[range(len(data)), list(data)].sum(), abs=2e-3
        )
        assert row["token_ids"] == byte_oracle.own_tokens(three[0], text)
    if combine == "mean":
        fitted = report.weights_table([report.load_run(run.folder)])["fitted"].iloc[0]
        assert sum(map(float, fitted.split()[1:])) == pytest.approx(1, abs=0.01)


def test_a_text_longer_than_the_context_is_scored_in_windows(world, three, tmp_path):
    text = " ".join(families.sentences(70, 3))
    run = scores(world, three[:2], [text], tmp_path)
    assert run.rows[0]["windows"] > 1 and np.isfinite(run.rows[0]["worker_logprobs"]).all()
    assert bytes(run.table("logprobs")["token"].tolist()) == text.encode()


def test_one_worker_follows_its_own_distribution_over_texts(world, three, tmp_path):
    """Every way to spell the first bytes is enumerated, down to a chance of 1e-4."""
    name, length, exact = three[0], 6, defaultdict(float)
    spellings, ways = byte_oracle.spellings(name), [([0], b"", 1.0)]
    while ways:
        tokens, text, chance = ways.pop()
        for token, share in enumerate(
            (chance * oracle.logits(name, tokens)[-1].softmax(-1)).tolist()
        ):
            longer = text + (bytes([END]) if token == 1 else spellings.get(token, b"?"))
            if token == 1 or len(longer) >= length:
                exact[longer[:length]] += share
            elif share > 1e-4:
                ways.append(([*tokens, token], longer, share))
    likely = {
        text.decode(): share
        for text, share in exact.items()
        if share > 2e-3 and text.decode(errors="ignore").encode() == text
    }
    rows = scores(world, [name], likely, tmp_path, unit="byte").rows
    errors = [abs(np.exp(row["logprob"]) - likely[row["text"]]) for row in rows]
    assert sum(likely.values()) > 0.6 and sum(errors) < length * 0.01


def test_added_tokens_are_not_lost(world, zoo, tmp_path):
    """One worker has <think>, and their end tokens have the same id and other meanings."""
    workers = []
    for name, added, ends in [("a", ["<think>"], [1]), ("b", ["<eot>"], [1, 300])]:
        model, tokenizer = tiny.build(vocab_size=301), tiny.byte_tokenizer()
        tokenizer.add_tokens(added)
        with torch.no_grad():
            model.model.layers[1].mlp.down_proj.bias[0] = 30  # gives the head a steady input
            model.model.norm.weight[0], model.lm_head.weight = (
                1,
                torch.nn.Parameter(model.lm_head.weight.clone()),
            )
            model.lm_head.weight[300, 0] = 2 if name == "a" else 0
        model.config.tie_word_embeddings = False
        workers.append(tiny.save(tmp_path / name, model, tokenizer, ends=ends))
    job = {"workers": workers, "prompt": "the", "max_new_tokens": 3, "temperature": 0}
    each = [Reader(workers[0], "the"), Reader(workers[1], "the", ends=[1, 300])]
    run = world.run(**job, weights=[9, 1])
    assert "<think>" in (text := run.rows[0]["text"])
    assert "added tokens, such as '<think>'. So --unit auto takes bytes" in run.output
    assert text == byte_oracle.generate(each, 0, limit=3, weights=[9, 1], temperature=0)[0]
    assert "such as '<think>', and none of those" in world.run(**job, unit="token").output


def test_recurrent_and_legacy_models_take_trees_of_cuts(world, tmp_path):
    workers = [architectures.save(kind, tmp_path / kind) for kind in ("qwen3_5_text", "bloom")]
    job = {"workers": workers, "draft": workers[0], "unit": "byte", "chat": "off"}
    run = world.run(**job, prompt=["the fox", "she"], max_new_tokens=12, gamma=2, top_k=3)
    for index, row in enumerate(run.rows):
        start = tuple(tiny.byte_tokenizer().encode(row["prompt"]))
        each = [Reader(worker, start) for worker in workers]
        assert row["text"] == byte_oracle.generate(each, index, limit=12, top_k=3)[0]


def test_a_draft_with_another_tokenizer_changes_no_token(world, three):
    job = {"workers": [three[0]] * 2, "prompt": PROMPTS, "max_new_tokens": 20, "samples": 3}
    drafted = world.run(**job, draft=three[1], gamma=3)
    assert drafted.tokens == world.run(**job, gamma=0).tokens
    assert drafted.summary["acceptance_rate"] > 0.3


def test_what_has_no_meaning_on_bytes_is_refused_by_name(world, three, tmp_path):
    words = tiny.save(tmp_path, tiny.build(), tiny.word_tokenizer())
    for options, cause in [
        ({"workers": [three[0], words]}, f"{words} cannot spell every text"),
        ({"unit": "token"}, "different vocabularies: id "),
        ({"protocol": "dense", "draft": three[0]}, "--protocol dense needs one tokenizer"),
        ({"logit_bias": {"5": 1}}, "logit_bias names token ids"),
        ({"logprobs": 1, "presence_penalty": 1}, "logprobs are taken before penalties"),
    ]:
        assert cause in world.refusal(**{"workers": list(three), "prompt": "a"} | options)
