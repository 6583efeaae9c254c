"""The workloads, and how a benchmark runs our job and its peers."""

import json
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from specfed_mpi.command_line import build_parser, parse_settings
from specfed_mpi.settings import Settings

SMALL, MEDIUM, LARGE = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)
HERE = Path(__file__).parent
RUN = [sys.executable, "-m", "specfed_mpi.run"]
MPIRUN = str(Path(sys.executable).with_name("mpirun"))
SCRATCH = Path(tempfile.gettempdir(), "specfed-benchmarks")
RELEASE = "74a8636"


def documents(data: Path, length: int) -> Path:
    """Writes runs of news lines, each of `length` words."""
    words, path = (data / "newstest2014.en").read_text().split(), SCRATCH / f"news-{length}.txt"
    SCRATCH.mkdir(exist_ok=True)
    starts = range(0, len(words) - length, length)
    path.write_text("\n".join(" ".join(words[at : at + length]) for at in starts))
    return path


def workload(data: Path, name: str, prompts: int) -> list[str]:
    """Flags for our job and the peers alike. `data` holds newstest2014.* and gsm8k_test.jsonl."""
    source = {
        "wmt14": [data / "newstest2014.en", "--template", "Translate to German: {prompt}"],
        "gsm8k": [data / "gsm8k_test.jsonl", "--field", "question"],
        # Nothing was tuned on these: long prompts, short ones with open answers, very long ones.
        "checking": [
            *(data / "gsm8k_test.jsonl", "--field", "question", "--template"),
            "Problem: {prompt}\nProposed solution: {answer}\nExplain whether it is right.",
        ],
        "stories": [data / "newstest2014.en", "--template", "Begin a story inspired by: {prompt}"],
        # These have about 700 and 2,000 tokens.
        "articles": [documents(data, 520), "--template", "{prompt}\nSummarise this news."],
        "summaries": [documents(data, 1550), "--template", "{prompt}\nSummarise this news."],
    }[name]
    return [
        "--prompts",
        *map(str, source),
        *shlex.split(f"--shuffle 0 --limit {prompts} --max-new-tokens 48 --device cpu"),
    ]


def settings_of(flags: list[str]) -> Settings:
    return parse_settings(build_parser("", ""), flags)


def new_out() -> Path:
    SCRATCH.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(dir=SCRATCH))


def job_command(flags: list[str], out: Path, program: list[str] = RUN, ranks: int = 0) -> list[str]:
    ranks = ranks or len(settings_of(flags).workers) + 1
    return [MPIRUN, "-n", str(ranks), *program, *flags, "--out", str(out)]


def check_output(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise SystemExit(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
    return result.stdout


def patched(code: str) -> list[str]:
    """A rank's program that runs `code` first."""
    before = "import sys; from specfed_mpi import run; run.prepare_environment()"
    return [sys.executable, "-c", f"{before}\n{code}\nsys.exit(run.main(sys.argv[1:]))"]


def run_ours(flags: list[str], program: list[str] = RUN, ranks: int = 0) -> Path:
    out = new_out()
    check_output(job_command(flags, out, program, ranks))
    return out


def released() -> Path:
    """Unpacks the last release from git's history, and returns its folder."""
    folder = SCRATCH / RELEASE
    if not folder.exists():
        SCRATCH.mkdir(exist_ok=True)
        archive = SCRATCH / f"{RELEASE}.tar"
        check_output(["git", "-C", str(HERE.parent), "archive", "-o", str(archive), RELEASE])
        shutil.unpack_archive(archive, folder)
    return folder


def summary_of(out: Path) -> dict:
    return json.loads((out / "summary.json").read_text())


def speed_of(out: Path) -> float:
    summary = summary_of(out)
    return summary["generated_tokens"] / summary["generation_seconds"]


def script(name, *arguments):
    return json.loads(check_output([sys.executable, str(HERE / name), *map(str, arguments)]))


def peer(flags, name, dtype, batch_size):
    return script("peers.py", name, dtype, batch_size, *flags)["speed"]


def contest(options, title, ours, others, once=(), unit="tokens/s"):
    """Runs all in turn, and prints each of `ours` over each other's speed in the same turn.

    Those in `once` are too slow to repeat, and far behind.
    """
    print(f"\n{title}", flush=True)
    entrants = {name: run for name, run in (ours | others).items() if name not in options.skip}
    speeds, seconds = {name: [] for name in entrants}, {}
    for repeat in range(options.repeats):
        for name, run in entrants.items():
            if not repeat or name not in once:
                began = time.perf_counter()
                speeds[name].append(run())
                seconds[name] = time.perf_counter() - began
    for name, values in speeds.items():
        line = f"  {name:32} {statistics.median(values):8.2f} {unit}, n={len(values)}"
        line += f" of {seconds[name]:.0f} s"
        for own in (own for own in ours if own in speeds and name in others):
            ratios = [first / other for first, other in zip(speeds[own], values, strict=False)]
            line += (
                f"; {own}: {statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
            )
        print(line, flush=True)
