"""Workers answer from their own documents, which never leave them."""

import json
from types import SimpleNamespace

import document_oracle
import driver
import numpy as np
import oracle
import pytest
import tiny
from mpi_jobs import Run, flags
from msgspec import msgpack
from tokenizers import processors

from specfed_mpi.models.passes.cache import keyed_blocks
from specfed_mpi.transport.local import LocalLink
from specfed_mpi.worker.host import WorkerHost

# Each file is one passage, and each question shares words with at most one of a worker's files.
FILES = [
    {
        "fox.txt": "Zorbly fox keeps {question} quillvex pebbles.",
        "sea.md": "Wexfrum sea has shells.",
    },
    {"den.txt": "Plimzo fox sleeps under jarnok bushes.", "dog.txt": "Vornish dog barks at dusk."},
]
QUESTIONS = {
    "fox": ["fox.txt", "den.txt"],
    "fox?": ["fox.txt", "den.txt"],
    "shells {passage}": ["sea.md", None],
    "dog": [None, "dog.txt"],
    "owl": [None, None],
}
LIMIT = 6


@pytest.fixture
def site(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folders = [tmp_path / "north", tmp_path / "south"]
    for folder, files in zip(folders, FILES, strict=True):
        folder.mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
    job = zoo.job | {"documents": folders, "prompt": list(QUESTIONS), "max_new_tokens": LIMIT}
    return SimpleNamespace(
        job=job, folders=folders, scoring={"workers": zoo.workers, "documents": folders}
    )


def prompts_for(question, history=()):
    passages = [files.get(name) for files, name in zip(FILES, QUESTIONS[question], strict=True)]
    return [document_oracle.prompt_of(question, passage, history) for passage in passages]


def written(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def assert_oracles(zoo, row, prompts, shares):
    assert row["weights"] == pytest.approx(shares, abs=1e-4)
    options = {"limit": LIMIT, "ends": zoo.ends}
    place = row["index"], row["sample"]
    assert row["token_ids"] == document_oracle.generate(
        zoo.workers, prompts, shares, *place, **options
    )


def test_weights_tokens_and_sources_are_the_oracles(world, zoo, site):
    run, kinds = world.run(**site.job, samples=2, weights=[3, 1], with_members=True), set()
    for row in run.rows:
        prompts, names = prompts_for(row["prompt"]), QUESTIONS[row["prompt"]]
        shares = document_oracle.weights(zoo.workers, prompts, row["prompt"], [3, 1])
        assert_oracles(zoo, row, prompts, shares)
        readers = [w for w in np.argsort(-shares) if shares[w] and names[w]]
        assert row["sources"] == [{"worker": w, "name": names[w]} for w in readers]
        kinds.add(np.count_nonzero(shares))
    assert kinds == {1, 2} and run.rows[-1]["unsupported"]
    for row in Run(run.folder / "member-2").rows:
        assert_oracles(zoo, row, prompts_for(row["prompt"]), np.array([0, 1]))
    tight = world.run(
        **site.job, samples=2, weights=[3, 1], gamma=0, cache_tokens=128, batch_size=3
    )
    assert tight.rows == run.rows


def test_a_worker_without_weight_does_no_more_work(world, site):
    run = world.run(**site.job | {"prompt": ["shells {passage}"]})
    positions = run.table("rounds")["scored_positions"].sum(0)
    assert list(positions > 0) == [weight > 0 for weight in run.rows[0]["weights"]] != [True, True]


def test_conversations_fixed_weights_products_and_errors(world, zoo, site, tmp_path):
    history = [{"role": "user", "content": "dog"}, {"role": "assistant", "content": "no"}]
    rows = [
        {"messages": [*history, {"role": "user", "content": "fox"}]},
        {"prompt": "fox", "weighting": "fixed", "weights": [1, 1]},
        {"prompt": "fox", "combine": "product"},
        {"prompt": "fox " + "z" * 470},
        {"prompt_token_ids": [5, 6]},
    ]
    job = site.job | {"prompt": None, "prompts": written(tmp_path / "rows.jsonl", *rows)}
    talk, fixed, product, too_long, tokens = world.run(**job).rows
    prompts = prompts_for("fox", history)
    assert_oracles(zoo, talk, prompts, document_oracle.weights(zoo.workers, prompts, "fox"))
    assert_oracles(zoo, fixed, prompts := prompts_for("fox"), np.array([0.5, 0.5]))
    shares = list(document_oracle.weights(zoo.workers, prompts, "fox"))
    options = {"limit": LIMIT, "weights": shares, "ends": zoo.ends}
    assert product["token_ids"] == oracle.generate_product(zoo.workers, prompts, 2, **options)
    assert "with a passage from fox.txt" in too_long["error"] and "no room" in too_long["error"]
    assert "need a question" in tokens["error"]


def test_choices_are_scored_after_the_passages(world, zoo, site, tmp_path):
    rows = [{"prompt": question, "c": ["the fox", "sea"]} for question in QUESTIONS]
    run = world.run(**site.scoring, prompts=written(tmp_path / "c.jsonl", *rows), choices_field="c")
    for row in run.rows:
        prompts, tokens = prompts_for(row["prompt"]), row["token_ids"]
        shares = document_oracle.weights(zoo.workers, prompts, row["prompt"])
        each = (
            document_oracle.distribution(zoo.workers, prompts, shares, tokens[:n])[token]
            for n, token in enumerate(tokens)
        )
        assert row["logprob"] == pytest.approx(np.log(list(each)).sum(), abs=1e-3)


@pytest.mark.parametrize("options", [{"unit": "byte"}, {"chat": "off"}], ids=str)
def test_a_passage_reads_as_it_would_from_a_template(world, zoo, site, options):
    """On bytes, and with a healed prompt, the server changes the end of the worker's prompt."""
    job = site.job | {"prompt": ["the fox "], "workers": [zoo.workers[0]] * 2} | options
    (row,) = world.run(**job, passage_template="{passage} {question}", weighting="fixed").rows
    texts = [FILES[0]["fox.txt"], FILES[1]["den.txt"]]
    templates = [text.replace("{", "{{").replace("}", "}}") + " {prompt}" for text in texts]
    (wanted,) = world.run(**job | {"documents": None}, template=templates).rows
    assert row["token_ids"] == wanted["token_ids"] and len(row["sources"]) == 2


def test_a_question_is_unsupported_unless_a_passage_makes_it_likelier(world, zoo, site):
    for nats in (-1.0, 0.5):
        run = world.attempt({"specfed_mpi.engine.retrieval.SUPPORT_NATS": nats}, **site.job)
        for row in run.rows:
            question, bare = row["prompt"], document_oracle.prompt_of(row["prompt"], None)
            gains = [
                document_oracle.question_logprob(name, prompt, question)
                - document_oracle.question_logprob(name, bare, question)
                for name, prompt in zip(zoo.workers, prompts_for(question), strict=True)
            ]
            assert row.get("unsupported", False) == (max(gains) < nats or not row["sources"])


def test_a_question_at_the_very_start_is_weighed_whole(world, site, tmp_path):
    """Without a template or a start token, the first token of a bare prompt has no probability."""
    tokenizer = tiny.byte_tokenizer(None)
    tokenizer.backend_tokenizer.post_processor = processors.Sequence([])
    model = tiny.save(tmp_path / "bare", tiny.build(), tokenizer)
    job = {"workers": [model] * 2, "documents": [site.folders[0], "none"], "max_new_tokens": 1}
    (row,) = world.run(**job, prompt="fox", passage_template="{passage}\\n{question}").rows
    question, logs = tokenizer.encode("fox"), []
    for before in (tokenizer.encode(FILES[0]["fox.txt"] + "\n"), [tokenizer.bos_token_id]):
        rows = oracle.logits(model, before + question).log_softmax(-1)[len(before) - 1 :]
        logs.append(sum(rows[n, token].item() for n, token in enumerate(question)))
    shares = np.exp(logs) / np.exp(logs).sum()
    assert row["weights"] == pytest.approx(shares, abs=0.01) and 0.01 < shares[0] < 0.99


class Tap(LocalLink):
    """Keeps every byte that crosses the transport."""

    def __init__(self, size):
        super().__init__(size, WorkerHost)
        self.sent, self.replied = [], []

    def broadcast(self, operation, common, private):
        self.sent.append([common + part for part in private])
        super().broadcast(operation, common, private)

    def gather(self):
        replies = super().gather()
        self.replied += [reply.data for reply in replies]
        return replies


def forms_of(tokens):
    """The ways in which a run of tokens could be written in a message."""
    arrays = [np.array(tokens, kind).tobytes() for kind in ("<u2", "<u4", "<i8")]
    return [*arrays, b"".join(map(msgpack.encode, tokens)), str(list(tokens))[1:-1].encode()]


def test_no_passage_leaves_its_worker(zoo, site, tmp_path, monkeypatch):
    link, tokenizer = Tap(3), tiny.byte_tokenizer()
    output = driver.run(flags(**site.job, logprobs=2, out=tmp_path / "out"), link)["output"]
    assert "fox.txt" in output or "No worker's passage" in output

    def quote(reader, prompts):
        raise KeyError(FILES[0]["fox.txt"], FILES[1]["den.txt"])

    monkeypatch.setattr("specfed_mpi.worker.responder.weigh", quote)
    failed = driver.run(flags(**site.job, out=tmp_path / "failed"), link)
    assert failed["code"] == 1 and "KeyError" in failed["output"]
    crossed = b"".join([*link.replied, *(part for parts in link.sent for part in parts)])
    saved = b"".join(
        p.read_bytes()
        for p in tmp_path.glob("*/*")
        if p.parent.name in ("out", "failed") and p.is_file()
    )
    seen = crossed + saved + (output + failed["output"]).encode()
    secrets = [b"Zorbly", b"quillvex", b"Wexfrum", b"Plimzo", b"jarnok", b"Vornish"]
    for text in (text for files in FILES for text in files.values()):
        secrets += forms_of(tokenizer.encode(text, add_special_tokens=False)[:6])
    for name, prompt in zip(zoo.workers, prompts_for("fox"), strict=True):
        secrets += [before for before, _ in keyed_blocks(oracle.prompt_tokens(name, prompt))][1:]
    assert [secret for secret in secrets if secret in seen] == []
    assert forms_of(tokenizer.encode("shells {passage}", add_special_tokens=False))[3] in crossed


def test_a_prompt_for_one_worker_goes_to_it_alone(zoo, tmp_path):
    link, tokenizer = Tap(3), tiny.byte_tokenizer()
    templates = ["Zorbly {prompt}", "Plimzo {prompt}"]
    assert driver.run(flags(**zoo.job, template=templates, out=tmp_path), link)["code"] == 0
    words = [forms_of(tokenizer.encode(t[:6], add_special_tokens=False))[3] for t in templates]
    received = [b"".join(parts[rank] for parts in link.sent) for rank in range(2)]
    assert [[word in data for word in words] for data in received] == [[True, False], [False, True]]


def test_a_run_resumes_only_with_the_same_documents(world, site):
    whole = world.run(**site.job)
    run = world.run(**site.job, limit=2)
    (site.folders[1] / "dog.txt").write_text("The dog has left.")
    refusal = world.refusal(**site.job, out=run.folder)
    assert "dog.txt was changed" in refusal and str(site.folders[0]) not in refusal
    (site.folders[1] / "dog.txt").write_text(FILES[1]["dog.txt"])
    assert world.run(**site.job, out=run.folder).rows == whole.rows
    shard = world.run(**site.job, shard="1/2")
    assert Run(shard.folder / "shard-1").rows == whole.rows[1::2]
    (site.folders[0] / "empty.txt").write_text(" ")
    assert "empty.txt" in world.refusal(**site.job)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"documents": ["a"]}, "one per worker"),
        ({"documents": ["./missing", "none"]}, "do not exist"),
        ({"passage_template": "{question} {passage}"}, "and then {question}"),
        ({"passage_template": "{passage} {title} {question}"}, "only other field"),
        ({"documents": None, "embedding_model": "a"}, "needs --documents"),
        ({"combine": "product", "weights": [2, -1]}, "negative weights"),
    ],
)
def test_refusals(world, site, options, message):
    assert message in world.refusal(**site.job | options)
