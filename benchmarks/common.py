"""The workloads, and how a benchmark starts one of our jobs."""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from specfed_mpi.command_line import build_parser, parse_settings
from specfed_mpi.settings import Settings

SMALL, MEDIUM, LARGE = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)
RUN = [sys.executable, "-m", "specfed_mpi.run"]
MPIRUN = str(Path(sys.executable).with_name("mpirun"))
SCRATCH = Path(tempfile.gettempdir(), "specfed-benchmarks")


def workload(data: Path, name: str, prompts: int) -> list[str]:
    """Flags for our job and the peers alike. `data` holds newstest2014.* and gsm8k_test.jsonl."""
    source = {
        "wmt14": [data / "newstest2014.en", "--template", "Translate to German: {prompt}"],
        "gsm8k": [data / "gsm8k_test.jsonl", "--field", "question"],
        # Two kinds that nothing was tuned on: long prompts, and short ones with open answers.
        "checking": [
            *(data / "gsm8k_test.jsonl", "--field", "question", "--template"),
            "Problem: {prompt}\nProposed solution: {answer}\nExplain whether it is right.",
        ],
        "stories": [data / "newstest2014.en", "--template", "Begin a story inspired by: {prompt}"],
    }[name]
    return [
        "--prompts",
        *map(str, source),
        *shlex.split(f"--shuffle 0 --limit {prompts} --max-new-tokens 48"),
    ]


def settings_of(flags: list[str]) -> Settings:
    return parse_settings(build_parser("", ""), flags)


def new_out() -> Path:
    SCRATCH.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(dir=SCRATCH))


def job_command(flags: list[str], out: Path) -> list[str]:
    ranks = len(settings_of(flags).workers) + 1
    return [MPIRUN, "-n", str(ranks), *RUN, *flags, "--out", str(out)]


def check_output(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise SystemExit(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
    return result.stdout


def run_ours(flags: list[str]) -> Path:
    out = new_out()
    check_output(job_command(flags, out))
    return out


def summary_of(out: Path) -> dict:
    return json.loads((out / "summary.json").read_text())


def speed_of(out: Path) -> float:
    summary = summary_of(out)
    return summary["generated_tokens"] / summary["generation_seconds"]
