"""The report's wording, its shares and breakdowns, and what it leaves out as untrue."""

import json
import re
import shutil
from collections import Counter

import pytest
from test_report import Page, call_without_figures, with_texts

from specfed_mpi import report

TOPICS = ["maths", "<b>art", "maths", "", "maths", "<b>art"]
WEIGHTS = [[1, 0], [1, 3], [3, 1], [0, 1], [1, 1], [1, 0]]


@pytest.fixture(scope="module")
def run(world, zoo, tmp_path_factory):
    path = tmp_path_factory.mktemp("sections") / "rows.json"
    rows = [{"prompt": f"{n} fox", "answer": "x", "topic": one} for n, one in enumerate(TOPICS)]
    path.write_text(json.dumps(rows))
    job = {"prompts": path, "reference_field": "answer", "max_new_tokens": 8, "weights": [1, 3]}
    return world.run(**job, workers=zoo.workers, with_members=True)


@pytest.fixture
def routed(run, tmp_path):
    """Copies the run, and gives its rows the keys that a job with documents writes."""
    folder = shutil.copytree(run.folder, tmp_path / "routed")
    rows = run.rows
    for row, weights, is_right in zip(rows, WEIGHTS, [1, 1, 0, 1, 1, 0], strict=True):
        row["weights"] = [weight / sum(weights) for weight in weights]
        row["sources"] = [{"worker": weights.index(max(weights)), "name": f"<i>{row['index']}.md"}]
        row["reference"], row["text"] = "fox", "The red fox." if is_right else "A hen."
    rows[5]["unsupported"] = True
    (folder / "generations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_reasoning_is_not_graded(run, tmp_path):
    texts = [r"<think> \boxed{7}? No</think> So 8.", r"<think> \boxed{7}? No", "<think></think>\nA"]
    folder = with_texts(run.folder, tmp_path / "run", texts, ["#### 8", "#### 7", "A"])
    scores = report.sample_scores(report.load_run(folder), ["number", "exact"])
    assert scores[["number", "exact"]].to_numpy().tolist() == [[1, 0], [0, 0], [0, 1]]


def test_the_report_says_what_ran_and_gives_each_interval_one_cell(run, monkeypatch, capsys):
    assert call_without_figures(monkeypatch, run.folder, "--metric", "exact", "f1") == 0
    said = capsys.readouterr().out
    assert re.search(r"the mean of \S*first \(.*second .* 6 answers for 6 prompts of .*rows", said)
    assert "difference from ensemble (95% interval)" in said
    assert "0.0 (0.0 to 39.0)" in said  # Wilson's upper bound is 3.8415 / (6 + 3.8415).
    assert re.search(r"f1 +6 +0.0 +\d", said)  # Six prompts are too few to resample.


def test_a_member_has_a_speed_only_after_a_cold_start(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    for rank, starts in enumerate([[True], [False, True]], 1):
        manifest = json.loads((path := folder / f"member-{rank}/run.json").read_text())
        attempts = [manifest["attempts"][0] | {"cold_cache": is_cold} for is_cold in starts]
        path.write_text(json.dumps(manifest | {"attempts": attempts}))
    runs = report.load_runs([folder])
    assert list(report.speed_table(runs)["tokens/s"].notna()) == [True, True, False]
    assert len(report.figures.speed(runs).axes[0].patches) == 2
    assert report.speed_table([report.load_run(folder / "member-2")])["tokens/s"].isna().all()


def test_shares_and_sources_come_from_the_rows(routed, monkeypatch, capsys):
    shares = report.share_table(report.load_runs([routed]))
    assert list(shares["answers"]) == [2.5, 2.5, 1]
    assert list(shares["mean weight"][:2]) == pytest.approx([3.5 / 6, 2.5 / 6])
    assert call_without_figures(monkeypatch, routed) == 0
    assert "weights that vary by prompt" in capsys.readouterr().out
    page = Page(routed / "report/report.html")
    assert "second: weight 0.75, read <i>1.md" in page.text and "No worker's passage" in page.text
    assert "weights = " not in page.text.split("Settings")[-1].split("member-1")[0]


def test_a_breakdown_by_a_column_of_the_input(routed, tmp_path, monkeypatch, capsys):
    parts = report.split_runs([report.load_run(routed)], "Topic")
    quality = report.breakdown_table(parts, report.quality_table)["score"]
    assert [list(quality[value]) for value in ("maths", "<b>art", "(none)")] == [
        pytest.approx([100 * share, 100 * share * 2 / 3]) for share in (2 / 3, 1 / 2, 1)
    ]  # These are "contains" and F1, which is 2/3 for each right answer.
    assert call_without_figures(monkeypatch, routed, "--by", "topic", "finish_reason") == 0
    page = Page(routed / "report/report.html")
    assert "<b>art · second" in page.text and "Quality by finish_reason" in page.text
    (other := tmp_path / "other.json").write_text('[{"prompt": "a", "answer": "b", "topic": 1}]')
    for arguments, cause in [(["topic", "--input", other], "does not hold"), (["x"], "column 'x'")]:
        assert call_without_figures(monkeypatch, routed, "--by", *arguments) == 2
        assert cause in capsys.readouterr().err


def test_text_has_the_colour_of_the_worker_that_drove_it(run, monkeypatch):
    assert call_without_figures(monkeypatch, run.folder) == 0
    positions, wanted = run.table("positions"), Counter()
    columns = (positions[name] for name in ("position", "text_end", "agrees"))
    start = 0
    for position, end, (first, second) in zip(*columns, strict=True):
        wanted["second" if second else "first" if first else None] += end - (position and start)
        start = end
    found, html = Counter(), (run.folder / "report/report.html").read_bytes().decode()
    for name, text in re.findall(r'class="driven"[^>]* title="(\w+)">([^<]*)', html):
        found[name] += len(re.sub(r"&#?\w+;", "&", text))
    assert found == {name: wanted[name] for name in ("first", "second")} and all(found.values())
