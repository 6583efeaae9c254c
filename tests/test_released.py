"""Run folders that the released code itself wrote: they open, resume and merge."""

import json
import shutil
import subprocess
import sys

import datasets
import pytest
import tiny
from mpi_jobs import MPIRUN, ROOT, Run, flags

from specfed_mpi import report
from specfed_mpi.merge import merge

VERSION_1 = "e2a1b15"
# Runs each job whole, and again with a signal after two samples. PyTorch's attention spares
# compiling that release's kernels.
OLD_RANK = """
import json, sys
from specfed_mpi.run import prepare_environment
prepare_environment()
from specfed_mpi.command_line import build_parser, parse_settings
from specfed_mpi.errors import Stopped
from specfed_mpi.models import routes
from specfed_mpi.server import job, loop
from specfed_mpi.signals import StopSignal
from specfed_mpi.transport.link import Link
from specfed_mpi.worker import serve
routes.choose_route, retire, link = lambda *_: "plain", loop.RoundLoop._retire, Link(300)
def retire_and_stop(self):
    retire(self)
    self.stop.received = is_stopped and self.recorder._progress._done >= 2
loop.RoundLoop._retire = retire_and_stop
if link.rank:
    serve(link, StopSignal())
for arguments, is_stopped in [] if link.rank else json.loads(sys.argv[1]):
    try:
        job.run_job(parse_settings(build_parser("", ""), arguments), link, StopSignal())
    except Stopped:
        pass
link.close()
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """By name: a job's options, its whole run, and a stopped one."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(
        ["git", "archive", VERSION_1, "specfed_mpi"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("the checkout has no history")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    # Its turns end with a token that only the template names, and it leaves out unknown roles.
    template = "{% for m in messages if m.role != 'developer' %}{{ m | tojson }}<end>{% endfor %}"
    workers = []
    for number in range(2):
        model = tiny.build(nudge=number)
        model.lm_head.weight.data[2] *= 4
        workers.append(tiny.save(folder / f"model-{number}", model, tiny.byte_tokenizer(template)))
    parts = [{"type": "text", "text": "1"}, {"type": "text", "text": "2"}]
    turns = [{"role": "developer", "content": "d"}, {"role": "user", "content": parts, "x": 2.5}]
    rows = [{"prompt": "a"}, {"prompt": "b"}, {"prompt": turns, "id": 1}, {"prompt": "c", "n": 3}]
    (folder / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "p.txt").write_text("id\tprompt\n1\ta\n2\tthe fox \n3\tthe \n")
    (folder / "run.toml").write_text(r"stop = ['\times']")
    features = datasets.Features(prompt=datasets.Json())
    datasets.Dataset.from_list([{"prompt": [n]} for n in range(4)], features).save_to_disk(
        folder / "saved"
    )
    common = {"workers": workers, "max_new_tokens": 40, "batch_size": 1}
    paper = {
        "protocol": "redistribute",
        "uplink_k": 9,
        "uplink_dtype": "float16",
        "draft": workers[0],
    }
    jobs = {
        "rows": common | {"prompts": folder / "p.jsonl", "template": "{context} {{x}} {prompt}"},
        "raw": common | {"prompts": folder / "p.txt", "chat": "off", "config": folder / "run.toml"},
        "paper": common | paper | {"dataset": folder / "saved", "weights": [1, 3]},
    }
    requests = [
        (flags(**job, out=folder / f"{name}-{is_stopped}"), is_stopped)
        for name, job in jobs.items()
        for is_stopped in (False, True)
    ]
    requests.append((flags(**jobs["raw"], out=folder / "shards", shard="0/2"), False))
    command = [*MPIRUN, "-n", "3", sys.executable, "-c", OLD_RANK, json.dumps(requests)]
    subprocess.run(command, cwd=folder, check=True, stdin=subprocess.DEVNULL, timeout=200)
    return {
        n: (job, Run(folder / f"{n}-False"), Run(folder / f"{n}-True")) for n, job in jobs.items()
    }


@pytest.mark.parametrize("name", ["rows", "raw", "paper"])
def test_an_unfinished_run_resumes_to_the_tokens_it_would_have_given(world, old, name):
    job, whole, stopped = old[name]
    assert len(report.load_run(stopped.folder).sequences) == len(stopped.rows) == 2
    assert "--presence-penalty was 0" in world.refusal(
        **job, presence_penalty=1, out=stopped.folder
    )
    resumed = world.run(**job, out=stopped.folder)
    assert resumed.rows == whole.rows and len(whole.rows) == 4
    assert any(2 in tokens[:-1] for tokens in whole.tokens[2:]), "today's rules would end earlier"
    frames = report.load_run(resumed.folder)
    assert len(frames.positions) == whole.summary["generated_tokens"]
    assert frames.summary.get("mean_epsilon") == pytest.approx(
        whole.summary.get("mean_epsilon"), abs=1e-5
    )


def test_a_finished_run_opens_whole(old):
    for _, whole, _ in old.values():
        run = report.load_run(whole.folder)
        for table in ("rounds", "positions", "sequences"):
            for name, values in whole.table(table).items():
                columns = getattr(run, table).filter(regex=rf"^{name}(_\d)?$").to_numpy()
                assert (columns.reshape(values.shape) == values).all()
        assert list(run.generations["token_ids"]) == whole.tokens and run.logprobs.empty
        kept = {name: value for name, value in whole.summary.items() if name != "bias_bound"}
        for name, value in kept.items():
            assert run.summary[name] == pytest.approx(value)
        assert run.settings["heal"] == "off"
    assert run.summary["bias_bound"] > whole.summary["bias_bound"]  # by the 16-bit rounding


def test_a_new_shard_joins_an_old_one(world, old, tmp_path):
    job, whole, _ = old["raw"]
    out = shutil.copytree(whole.folder.with_name("shards"), tmp_path / "out", symlinks=True)
    world.run(**job, out=out, shard="1/2")
    merge(out)
    assert Run(out).rows == whole.rows
