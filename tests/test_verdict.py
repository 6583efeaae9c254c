"""--with-members, and what the report makes of it."""

import json

import numpy as np
import oracle
import pytest
from mpi_jobs import Run
from test_report import Page, call, call_without_figures, with_texts
from test_resume import STOP_EARLY

from specfed_mpi import report
from specfed_mpi.merge import merge


@pytest.fixture(scope="module")
def run(world, zoo):
    return world.run(**zoo.job, with_members=True, weights=[1, 3])


def test_each_member_runs_as_it_would_alone(run, zoo):
    for rank, worker in enumerate(zoo.workers, 1):
        member = Run(run.folder / f"member-{rank}")
        assert member.tokens == [
            oracle.generate([worker], prompt, index, limit=24, ends=zoo.ends)
            for index, prompt in enumerate(zoo.prompts)
        ]
        assert not member.table("rounds")["scored_positions"][:, 2 - rank].any()


def test_members_resume_shard_and_merge(run, world, zoo, tmp_path):
    job, out = zoo.job | {"with_members": True, "weights": [1, 3]}, tmp_path / "out"
    world.run(**job | {"with_members": None}, shard="0/2", out=out)
    assert world.attempt(STOP_EARLY, **job, shard="0/2", out=out, batch_size=1).code == 75
    for shard in range(2):
        world.run(**job, shard=f"{shard}/2", out=out)
    merge(out)
    for name in ("", "member-1", "member-2"):
        assert Run(out / name).rows == Run(run.folder / name).rows


def test_agreement_is_each_workers_own_draw(run, zoo):
    table = report.agreement_table(report.load_runs([run.folder]))
    for name, worker in zip(table.index, zoo.workers, strict=True):
        agrees = [
            token
            == np.argmax(
                oracle.distribution(worker, row["prompt"], row["token_ids"][:at])
                / oracle.noise(0, row["index"], 0, at, range(300))
            )
            for row in run.rows
            for at, token in enumerate(row["token_ids"])
        ]
        assert table["% of tokens"][name] == pytest.approx(100 * np.mean(agrees))


@pytest.mark.parametrize(
    ("rights", "opening", "rival"),
    [
        ((20, 9, 12), "Better", "second"),
        ((9, 20, 9), "Worse", "first"),
        ((14, 2, 12), "Too few", "second"),
    ],
)
def test_the_report_opens_with_the_verdict(
    run, tmp_path, monkeypatch, capsys, rights, opening, rival
):
    for name, right in zip(("", "member-1", "member-2"), rights, strict=True):
        texts = ["so #### 7"] * right + ["<b>8"] * (20 - right)
        folder = with_texts(run.folder / name, tmp_path / f"made-{name}", texts, ["#### 7"] * 20)
        path = folder / "generations.jsonl"
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        (tmp_path / "made-" / name / path.name).write_text(
            "".join(json.dumps(r) + "\n" for r in rows)
        )
    assert call_without_figures(monkeypatch, tmp_path / "made-") == 0
    sentence = capsys.readouterr().out.splitlines()[0]
    assert sentence.startswith(opening) and f"for {rival}, on 20 prompts" in sentence
    # Two wins and no loss in 20 prompts need 20 · 2 · (1.96 + 0.84)² / 2² prompts, or 78.
    assert ("about 78 prompts in all" in sentence) == (opening == "Too few")
    page = Page(tmp_path / "made-/report/report.html")
    assert page.text.index(sentence) < page.text.index("Quality") < page.text.index("Speed")
    marks = [attributes.get("class") for _, attributes in page.tags]
    shown = sum(min(right, 6) for right in rights)
    assert (marks.count("card right"), marks.count("card wrong")) == (shown, 18 - shown)
    assert "answer: 7" in page.text
    scores = report.load_run(tmp_path / "made-").scores
    assert list(scores["number"]) == [True] * rights[0] + [False] * (20 - rights[0])
    assert scores["answer"][0] == "7"


def test_majority_vote_and_pass_at_k(run, tmp_path):
    texts = [*"11234", *"22111", *"22221", *"23456"]
    folder = with_texts(run.folder / "member-1", tmp_path / "run", texts, ["1"] * 20, samples=5)
    table = report.quality_table([report.load_run(folder)], ["number"])
    assert dict(zip(table["metric"], table["score"], strict=True)) == pytest.approx(
        {
            "number": 30,
            "number majority": 50,
            "number pass@4": (100 + 100 + 80) / 4,
            "number pass@5": 75,
        }
    )


def test_choices_give_each_members_accuracy_with_no_run_of_its_own(
    world, zoo, tmp_path, monkeypatch, capsys
):
    rows = [{"prompt": f"{n}", "c": list("gjkv"), "a": n % 4} for n in range(24)]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    job = {"prompts": tmp_path / "p.json", "choices_field": "c", "reference_field": "a"}
    runs = [world.run(**job, workers=workers) for workers in (zoo.workers, *zoo.workers)]
    wanted = [100 * np.mean([row["text"] == row["reference"] for row in run.rows]) for run in runs]
    assert list(report.quality_table(report.load_runs([runs[0].folder]))["score"]) == pytest.approx(
        wanted
    )
    assert call(monkeypatch, runs[0].folder) == 0
    assert capsys.readouterr().out.startswith("Too few prompts")
    drawn = {path.stem for path in runs[0].folder.glob("report/figures/*.png")}
    assert "quality" in drawn and not drawn & {"acceptance", "bias_against_bytes"}
