"""Has each release write run folders, and packs them with their inputs into released.tar.xz.

After a release, add its commit to RELEASES and run `python tests/make_released.py`.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import tiny
from mpi_jobs import MPIRUN, ROOT, flags
from tokenizers import pre_tokenizers

ARCHIVE = ROOT / "tests/released.tar.xz"
# By format version: the commit, and its names for what RANK needs. PyTorch's attention spares
# compiling that release's kernels.
RELEASES = {
    1: (
        "e2a1b15",
        "from specfed_mpi.server.job import run_job\n"
        "from specfed_mpi.signals import StopSignal\n"
        "from specfed_mpi.transport.link import Link\n"
        "from specfed_mpi.worker import serve\n"
        "routes.choose_route = lambda *_: 'plain'",
    ),
    2: (
        "74a8636",
        "from specfed_mpi.job.job import run_job\n"
        "from specfed_mpi.system.signals import StopSignal\n"
        "from specfed_mpi.transport.mpi import MpiLink as Link\n"
        "from specfed_mpi.worker.serve import serve\n"
        "paged = routes.Routes._paged\n"
        "routes.Routes._paged = lambda self, _, *sizes: paged(self, True, *sizes)",
    ),
}
# A job that is to be stopped gets its signal after two samples.
RANK = """
import json, sys
from specfed_mpi.run import prepare_environment
prepare_environment()
from specfed_mpi.command_line import build_parser, parse_settings
from specfed_mpi.errors import Stopped
from specfed_mpi.models import routes
from specfed_mpi.records.generations import GenerationLog
exec(sys.argv[1])
append, link = GenerationLog.append, Link(300)
def append_and_stop(log, rows):
    append(log, rows)
    written.extend(rows)
    stop.received = is_stopped and len(written) >= 2
GenerationLog.append = append_and_stop
if link.rank:
    serve(link, StopSignal())
for arguments, is_stopped in [] if link.rank else json.loads(sys.argv[2]):
    written, stop = [], StopSignal()
    try:
        run_job(parse_settings(build_parser("", ""), arguments), link, stop)
    except Stopped:
        pass
link.close()
"""
_COMMON = {"workers": ["model-0", "model-1"], "max_new_tokens": 16, "batch_size": 1}
_PAPER = {"protocol": "redistribute", "uplink_k": 9, "uplink_dtype": "float16", "draft": "model-0"}
JOBS = {
    "raw": _COMMON | {"prompts": "p.txt", "chat": "off"},
    "paper": _COMMON | _PAPER | {"prompts": "p.txt", "weights": [1, 3]},
    "columns": _COMMON | {"prompts": "p.jsonl"},
    "braces": _COMMON | {"prompts": "p.txt", "template": "{{x}} {prompt}"},
}
# Version 1 could not run these. Version 2 ran each by a rule that has since been corrected.
_SCORING = {"workers": ["digits", "digits"], "batch_size": 1}
LATER_JOBS = {
    "digits": _SCORING | {"prompts": "digits.txt", "score": True},
    "keys": _SCORING | {"prompts": "keys.jsonl", "choices_field": "targets"},
    "requests": _COMMON | {"prompts": "requests.jsonl"},
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_later_inputs(folder):
    # Only tokenizer.json has the Digits step, and the class that transformers picks drops it.
    tokenizer = tiny.byte_tokenizer(text=f"{tiny.TEXT} 17 17 17")
    backend = tokenizer.backend_tokenizer
    steps = [pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    model = tiny.build(hidden_size=16, intermediate_size=16, num_hidden_layers=1, vocab_size=304)
    tiny.save(folder / "digits", model, tokenizer)
    path = folder / "digits/tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    (folder / "digits.txt").write_text("".join(f"{letter} 17\n" for letter in "abcd"))
    rows = [{"prompt": text, "targets": {"yes": 1, "no": 0}} for text in "abcd"]
    write_rows(folder / "keys.jsonl", rows)
    rows = [{"custom_id": text, "body": {"prompt": text, "logprobs": 2}} for text in "abcd"]
    write_rows(folder / "requests.jsonl", rows)


def write_inputs(folder):
    # Turns end with a token that only the template names, and that version 1 ran past.
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    for number in range(2):
        model = tiny.build(nudge=number, hidden_size=16, intermediate_size=16, num_hidden_layers=1)
        model.lm_head.weight.data[2] *= 6
        tiny.save(folder / f"model-{number}", model, tiny.byte_tokenizer(template))
    (folder / "p.txt").write_text("a\nb\nthe fox \nthe \nshe sells\nsea \n")
    write_rows(folder / "p.jsonl", [{"prompt": text, "logprobs": 2} for text in "abcd"])
    write_later_inputs(folder)


def write_runs(folder, version):
    commit, imports = RELEASES[version]
    requests = [
        (flags(**job, out=f"{version}/{name}-{state}"), state == "stopped")
        for name, job in (JOBS | (LATER_JOBS if version > 1 else {})).items()
        for state in ("whole", "stopped")
    ]
    for shard in range(2):
        options = flags(**JOBS["raw"], out=f"{version}/shards", shard=f"{shard}/2")
        requests.append((options, shard == 1))
        options = flags(**JOBS["paper"], out=f"{version}/whole-shards", shard=f"{shard}/2")
        requests.append((options, False))
    with tempfile.TemporaryDirectory() as code:
        archive = subprocess.check_output(["git", "archive", commit, "specfed_mpi"], cwd=ROOT)
        subprocess.run(["tar", "-x"], cwd=code, input=archive, check=True)
        rank = ["env", f"PYTHONPATH={code}", sys.executable, "-c", RANK, imports]
        command = [*MPIRUN, "-n", "3", *rank, json.dumps(requests)]
        subprocess.run(command, cwd=folder, check=True, stdin=subprocess.DEVNULL)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name))
        for version in RELEASES:
            write_runs(Path(name), version)
        with tarfile.open(ARCHIVE, "w:xz") as packed:
            packed.add(name, ".")
