"""Run folders that earlier releases wrote still open, resume and merge. See make_released.py."""

import json
import tarfile
from pathlib import Path

import pytest
from make_released import ARCHIVE, JOBS, LATER_JOBS, RELEASES
from mpi_jobs import Run
from tokenizers import Tokenizer

from specfed_mpi import report
from specfed_mpi.merge import merge
from specfed_mpi.records.schema import FORMAT_VERSION
from specfed_mpi.report.__main__ import main as report_command

every_release = pytest.mark.parametrize("version", RELEASES)


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    """The runs name their models and prompts by relative paths."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def released(version, name):
    return Run(Path(str(version), name))


@every_release
@pytest.mark.parametrize("name", ["raw", "paper"])
def test_an_unfinished_run_keeps_its_rows_and_goes_on_by_todays_rules(world, version, name):
    job, stopped = JOBS[name], released(version, f"{name}-stopped")
    whole, kept = released(version, f"{name}-whole"), stopped.rows
    assert len(report.load_run(stopped.folder).sequences) == len(kept) == 2
    refusal = world.refusal(**job, presence_penalty=1, out=stopped.folder)
    assert "--presence-penalty was 0" in refusal
    resumed, fresh = world.run(**job, out=stopped.folder), world.run(**job)
    assert resumed.rows == kept + fresh.rows[2:] and len(resumed.rows) == 6
    # Version 1 healed no prompt, and ran past the template's end token.
    assert (resumed.tokens == whole.tokens) == (version > 1)
    assert ("An older release" in resumed.output) == (version < FORMAT_VERSION)
    frames = report.load_run(resumed.folder)
    assert len(frames.positions) == sum(map(len, resumed.tokens))
    assert frames.manifest["format_version"] == FORMAT_VERSION and frames.settings["heal"] == "on"


def test_prompts_that_now_read_otherwise_are_refused_with_the_upgrade_step(world):
    for name in ("braces", "columns"):
        stopped = released(1, f"{name}-stopped")
        refusal = world.refusal(**JOBS[name], out=stopped.folder)
        assert "--row-settings off" in refusal and "finish it with commit e2a1b15" in refusal
        assert len(stopped.rows) == 2
    assert len(world.run(**JOBS["columns"], row_settings="off", out=stopped.folder).rows) == 4


def test_a_rows_own_settings_resume(world):
    resumed = world.run(**JOBS["columns"], out=released(2, "columns-stopped").folder)
    whole = released(2, "columns-whole")
    assert resumed.tokens == whole.tokens
    assert resumed.table("logprobs")["logprob"] == pytest.approx(
        whole.table("logprobs")["logprob"], abs=1e-4
    )


def test_a_scoring_run_goes_on_with_the_tokens_of_the_checkpoints_file(world):
    stopped, whole = released(2, "digits-stopped"), released(2, "digits-whole")
    resumed = world.run(**LATER_JOBS["digits"], out=stopped.folder)
    file = Tokenizer.from_file("digits/tokenizer.json")
    wanted = [file.encode(row["text"], add_special_tokens=False).ids for row in whole.rows]
    assert resumed.rows[:2] == whole.rows[:2]
    assert resumed.tokens[2:] == wanted[2:] != whole.tokens[2:]
    assert len(report.load_run(resumed.folder).logprobs) == sum(map(len, resumed.tokens))


def test_a_run_that_took_marks_for_choices_is_not_continued(world):
    stopped = released(2, "keys-stopped")
    assert "prompts" in world.refusal(**LATER_JOBS["keys"], out=stopped.folder)
    assert [row["choices"] for row in stopped.rows] == [["1", "0"]] * 2


def test_a_batch_file_is_answered_from_old_and_new_rows(world):
    resumed = world.run(**LATER_JOBS["requests"], out=released(2, "requests-stopped").folder)
    assert resumed.tokens == released(2, "requests-whole").tokens
    lines = (resumed.folder / "batch_output.jsonl").read_text().splitlines()
    for line, row in zip(lines, resumed.rows, strict=True):
        (choice,) = json.loads(line)["response"]["body"]["choices"]
        assert choice["text"] == row["text"]
        assert choice["logprobs"]["token_logprobs"][0] == row["logprobs"][0]["logprob"]


def test_one_report_covers_folders_of_every_release(monkeypatch):
    folders = ["1/paper-whole", "2/paper-whole", "2/raw-stopped", "2/digits-whole", "2/keys-whole"]
    monkeypatch.setattr("sys.argv", ["report", *folders])
    report_command()
    (page,) = Path("report").glob("*.html")
    assert all(Path(folder).name in page.read_text() for folder in folders)


@every_release
def test_a_run_never_changes_its_unit_halfway(world, version):
    out = released(version, "raw-stopped").folder
    assert "--unit was token" in world.refusal(**JOBS["raw"], unit="byte", out=out)


@every_release
def test_a_finished_run_opens_whole(version):
    for name in ("raw", "columns", "paper"):
        whole = released(version, f"{name}-whole")
        run = report.load_run(whole.folder)
        for table in ("rounds", "positions", "sequences"):
            for column, values in whole.table(table).items():
                columns = getattr(run, table).filter(regex=rf"^{column}(_\d)?$").to_numpy()
                assert (columns.reshape(values.shape) == values).all()
        assert list(run.generations["token_ids"]) == whole.tokens
        assert run.logprobs.empty == ((version, name) != (2, "columns"))
        for key in whole.summary.keys() - {"bias_bound"}:
            assert run.summary[key] == pytest.approx(whole.summary[key])
        assert run.settings["heal"] == ("off" if version == 1 else "on")
    # Version 1 left the 16-bit rounding out of this bound.
    assert (run.summary["bias_bound"] > whole.summary["bias_bound"]) == (version == 1)


@every_release
def test_released_shards_merge(version):
    merged, whole = released(version, "whole-shards"), released(version, "paper-whole")
    merge(merged.folder)
    assert merged.rows == whole.rows
    assert merged.summary["mean_epsilon"] == pytest.approx(whole.summary["mean_epsilon"], abs=1e-5)


@every_release
def test_a_shard_that_was_resumed_today_joins_a_released_one(world, version):
    out = released(version, "shards").folder
    world.run(**JOBS["raw"], out=out, shard="1/2")
    merge(out)
    expected = released(version, "raw-whole").rows[:5] + world.run(**JOBS["raw"]).rows[5:]
    assert Run(out).rows == expected
    assert len(report.load_run(out).positions) == sum(map(len, Run(out).tokens))
