import json
import os
import re
import shutil
import signal
import subprocess
import sys
from fractions import Fraction
from html.parser import HTMLParser

import h5py
import nbformat
import numpy as np
import pytest
import sacrebleu
from mpi_jobs import ROOT
from nbclient import NotebookClient
from test_resume import STOP_EARLY

from specfed_mpi import report
from specfed_mpi.records.schema import TABLES
from specfed_mpi.report import __main__ as command
from specfed_mpi.report.answers import numeric_answer

MARKUP = '</div><script>alert("$x^$")</script> {{ 7*7 }} &amp;'


@pytest.fixture(scope="module")
def runs(world, zoo, tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "p.jsonl"
    path.write_text(
        "".join(json.dumps({"prompt": p, "ref": p}) + "\n" for p in [MARKUP, "", *zoo.prompts])
    )
    job = zoo.job | {"prompt": None, "prompts": path, "reference_field": "ref"}
    custom = f"{ROOT}/jobs/top_p.py:TopP"
    return [
        world.run(**job, protocol=custom, audit_k=[3, "10%", "100%"], logprobs=1).folder,
        world.run(**job, gamma=3, stop="$\\bad{$").folder,
        world.run(**job, protocol="redistribute", uplink_k=8).folder,
    ]


def call(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["report", *map(str, arguments)])
    return command.exit_code_of(command.main)


def call_without_figures(monkeypatch, *arguments):
    """Drawing takes most of the command's time."""
    with monkeypatch.context() as patch:
        patch.setattr("specfed_mpi.report.page._images", lambda *_: [])
        return call(patch, *arguments)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_run_from_before_a_setting_existed_opens_beside_a_new_one(
    runs, tmp_path, monkeypatch, capsys
):
    old = shutil.copytree(runs[1], tmp_path / "old")
    manifest = json.loads((old / "run.json").read_text())
    del manifest["settings"]["gpu_mode"]  # 0.1.0 had none
    (old / "run.json").write_text(json.dumps(manifest))
    assert report.load_run(old).settings == report.load_run(runs[1]).settings
    assert not call_without_figures(monkeypatch, runs[2], old, "--out", tmp_path / "report")
    assert "redistribute uplink-k=8" in capsys.readouterr().out


def test_the_page_is_whole_and_keeps_text_as_text(runs, tmp_path):
    arguments = ["-X", "importtime", "-m", "specfed_mpi.report", *runs]
    # The output is a pipe whose reader has left, as after `| head -1`.
    reading, writing = os.pipe()
    os.close(reading)
    pipes = {"stdout": writing, "stderr": subprocess.PIPE}
    result = subprocess.run([sys.executable, "-u", *arguments], cwd=tmp_path, text=True, **pipes)
    os.close(writing)
    assert result.returncode == -signal.SIGPIPE, result.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pandas" in imported and not {"torch", "mpi4py"} & imported
    assert all(line.startswith("import time:") for line in result.stderr.splitlines())
    page = Page(tmp_path / "report/report.html")
    assert "redistribute uplink-k=8" in page.text and "TopP" in page.text
    assert MARKUP in page.text and "script" not in {tag for tag, _ in page.tags}
    assert report.load_run(runs[1]).generations["text"][2] in page.text
    classes = [attributes.get("class") for _, attributes in page.tags]
    assert {"drafted", "corrected"} <= set(classes[classes.index("sample") :])
    images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert all(source.startswith("data:") for source in images)
    assert len(images) == len(list(tmp_path.glob("report/figures/*.pdf"))) == 9


def test_tables_load_as_data_frames(runs):
    run = report.load_run(runs[0] / "metrics.h5")
    with h5py.File(runs[0] / "metrics.h5") as file:
        assert (run.rounds["uplink_bytes_2"] == file["rounds/uplink_bytes"][:, 1]).all()
        assert (
            run.positions["audit_epsilon_redistribute_30_1"]
            == file["positions/audit_epsilon"][:, 4, 0]
        ).all()
    assert len(run.sequences) == len(run.generations) == 7
    speed = report.speed_table([run]).iloc[0]
    assert speed["tokens/s"] == pytest.approx(
        len(run.positions) / run.summary["generation_seconds"]
    )


def test_an_unfinished_run_can_be_reported_and_then_resumed(world, zoo, monkeypatch, capsys):
    run = world.attempt(STOP_EARLY, **zoo.job, batch_size=1)
    assert len(report.load_run(run.folder).sequences) == 2
    assert call(monkeypatch, run.folder) == 0
    shutil.rmtree(run.folder / "metrics.parts")  # as in a job's first seconds
    assert call(monkeypatch, run.folder) == 0
    assert capsys.readouterr().out.count("unfinished") >= 2
    assert len(world.run(**zoo.job, out=run.folder).rows) == 5


def test_missing_empty_and_foreign_files_get_one_line(runs, tmp_path, monkeypatch, capsys):
    for name in ("nothing", "empty", "foreign", "future"):
        (tmp_path / name).mkdir()
    (tmp_path / "empty/metrics.h5").touch()
    h5py.File(tmp_path / "foreign/metrics.h5", "w").close()
    (tmp_path / "future/run.json").write_text('{"format_version": 99, "settings": {}}')
    for path in [tmp_path / "missing", runs[0] / "summary.json", *tmp_path.iterdir()]:
        assert call(monkeypatch, path) == 2
        error = capsys.readouterr().err
        assert error.count("\n") == 1 and str(path) in error


def with_texts(source, folder, texts, references, cut=(), samples=1):
    shutil.copytree(source, folder)
    rows = [
        {"index": index // samples, "sample": index % samples, "text": text, "reference": reference}
        | {"prompt": "q", "token_ids": [], "finish_reason": "length" if index in cut else "stop"}
        for index, (text, reference) in enumerate(zip(texts, references, strict=True))
    ]
    (folder / "generations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_quality_equals_sacrebleu_and_pairing_sharpens_the_comparison(runs, tmp_path):
    random = np.random.default_rng(0)
    words = random.choice(["der", "die", "Haus", "geht", "schnell", "nicht"], (60, 12))
    references, kept = [" ".join(row) for row in words], random.integers(4, 11, 60)
    worse, better = (
        [" ".join(row[: n + extra]) for row, n in zip(words, kept, strict=True)] for extra in (0, 1)
    )
    folders = [
        with_texts(runs[1], tmp_path / str(n), t, references) for n, t in enumerate([worse, better])
    ]
    table = report.quality_table(report.load_runs(folders))
    for name, metric in [("bleu", sacrebleu.BLEU()), ("chrf", sacrebleu.CHRF())]:
        _, second = (row for _, row in table[table["metric"] == name].iterrows())
        scores = [metric.corpus_score(texts, [references]).score for texts in (worse, better)]
        assert (second["score"], second["difference"]) == pytest.approx(
            (scores[1], scores[1] - scores[0])
        )
        assert second["signature"] == str(metric.get_signature())
        assert second["low"] < second["score"] < second["high"]
        assert 0 < second["difference low"] < second["difference"] < second["difference high"]
        assert (
            second["difference high"] - second["difference low"]
            < (second["high"] - second["low"]) / 3
        )


def test_exact_match_and_the_number(runs, tmp_path):
    texts = [" 7 ", "It costs $1,200.00.", "none", "3 then 4", "so far 5", "#### 6\nNext: 2"]
    references = [["x", "7"], "#### 1200", "nothing", "3", "5", "6"]
    folder = with_texts(runs[1], tmp_path / "run", texts, references, cut=(4, 5))
    table = report.quality_table([report.load_run(folder)], ["exact", "number"])
    assert list(table["score"]) == pytest.approx([100 / 6, 50])
    assert list(table["% cut by length"]) == pytest.approx([100 / 3] * 2)


@pytest.mark.parametrize(
    ("text", "whole", "cut"),
    [
        ("1,2,3", 3, None),
        ("10-4", 4, None),
        ("is -$5", -5, None),
        ("a .5", Fraction(1, 2), None),
        ("x.5", 5, None),
        ("#### 2,125", 2125, 2125),
        ("1 + 2\n#### 3\n\nQuestion: 8 cats\n#### 9", 3, 3),
        ("#### 12. Add them\nThat makes 7.", 7, None),
        (r"\boxed{2}, no: $\boxed{3}$ after 4 steps", 3, 3),
        (r"\boxed{\$1{,}200 \text{ a day}} for 2", 1200, 1200),
        (r"\boxed{x = -\frac{3}{4}}", Fraction(-3, 4), Fraction(-3, 4)),
        (r"\boxed{2 \sqrt{3}}", r"2\sqrt{3}", r"2\sqrt{3}"),
        (r"\boxed{1/0}", None, None),
        ("9" * 5000, None, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_marked_answer_is_graded(text, whole, cut):
    assert (numeric_answer(text), numeric_answer(text, is_cut=True)) == (whole, cut)


def test_right_or_wrong_scores_claim_no_more_than_they_show(runs, tmp_path):
    def table(*rights, samples=1):
        folders = [
            with_texts(
                runs[1],
                tmp_path / f"{samples}-{number}",
                ["1"] * right + ["0"] * (12 - right),
                ["1"] * 12,
                samples=samples,
            )
            for number, right in enumerate(rights)
        ]
        rows = report.quality_table(report.load_runs(folders), ["number"])
        return [row for _, row in rows.iterrows() if row["metric"] == "number"]

    none, four, six, same = table(0, 4, 6, 0)
    # Wilson's bounds by hand, with z² = 3.8415; McNemar's p is twice 2⁻ⁿ for n wins and no loss.
    assert (none["low"], none["high"]) == pytest.approx((0, 100 * 3.8415 / 15.8415), abs=0.01)
    assert (four["low"], four["high"]) == pytest.approx((13.81, 60.94), abs=0.01)
    assert [row["p"] for row in (four, six, same)] == pytest.approx([2**-3, 2**-5, 1])
    assert (
        four["difference low"]
        < 0
        < six["difference low"]
        < six["difference"]
        < six["difference high"]
    )
    assert same["difference low"] < -20 and same["difference high"] > 20
    none, most = table(0, 11, samples=4)  # three prompts, however many samples
    assert (none["high"], most["p"]) == pytest.approx((100 * 3.8415 / 6.8415, 2**-2), abs=0.01)


def test_the_docs_describe_every_column(runs):
    page = (ROOT / "docs/run-folder.md").read_text()
    with h5py.File(runs[0] / "metrics.h5") as file:
        for table in TABLES:
            section = page.split(f"### `{table}`")[1].split("\n#")[0]
            documented = re.findall(r"^\| `(\w+)`.*? \| (.*?) \| (.*?) \|$", section, re.M)
            stored = [
                (name, data.attrs["unit"], data.attrs["description"])
                for name, data in file[table].items()
            ]
            assert documented == stored
            assert list(file[table]) == list(TABLES[table])
        assert [name for name in file.attrs if f"`{name}`" not in page] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("analysis/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run(runs, path):
    notebook = nbformat.read(path, 4)
    (parameters,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])
    )
    parameters.source = f"RUNS = {list(map(str, runs))}"
    NotebookClient(notebook, timeout=120).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
