"""Memory, bytes and growth: python benchmarks/footprint.py DATA [CASE …]"""

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from common import MEDIUM, SMALL, job_command, new_out, run_ours, summary_of, workload

from specfed_mpi.records import folder as folders
from specfed_mpi.records.generations import GenerationLog, read_generations
from specfed_mpi.records.manifest import read_manifest
from specfed_mpi.records.metrics import read_table

SMALL_PAIR = ["--workers", SMALL, SMALL, "--gamma", "0"]


def measured(command):
    """Seconds, and the sum of each process's own peak resident GB."""
    began, process, peaks = (
        time.perf_counter(),
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        {},
    )
    root = psutil.Process(process.pid)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for member in (root, *root.children(recursive=True)):
                status = Path(f"/proc/{member.pid}/status").read_text()
                peaks[member.pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9
        time.sleep(0.25)
    assert process.returncode == 0, command
    return time.perf_counter() - began, sum(peaks.values())


def describe(title, flags):
    out = new_out()
    peak, summary, rounds = (
        measured(job_command(flags, out))[1],
        summary_of(out),
        read_table(out, "rounds"),
    )
    print(
        f"{title}: {summary['generated_tokens']} tokens in {summary['generation_seconds']:.1f} s, "
        f"peak {peak:.2f} GB, "
        f"{summary['uplink_bytes'] / summary['scored_positions']:.1f} bytes per position, "
        f"{summary['second_asks'] / summary['generated_tokens']:.1%} second asks, "
        f"recording {rounds['record_seconds'].sum() / rounds['seconds'].sum():.2%}",
        flush=True,
    )


def default(data):
    describe(
        "WMT14, 32 prompts, 64 tokens", [*workload(data, "wmt14", 32), "--max-new-tokens", "64"]
    )
    describe("no flags", [])
    describe("jobs/small.toml", ["--config", "jobs/small.toml"])


def growth(data):
    for prompts in (64, 640):
        describe(
            f"{prompts} prompts",
            [*workload(data, "wmt14", prompts), *SMALL_PAIR, "--max-new-tokens", "16"],
        )
    lines = (data / "newstest2014.en").read_text().split("\n")
    for count in (15, 150):
        texts = [" ".join(lines[start : start + count]) for start in (0, 1000)]
        describe(
            f"2 prompts of {count} lines",
            ["--prompt", *texts, *SMALL_PAIR, "--max-new-tokens", "16"],
        )


def scoring(data):
    lines = (data / "newstest2014.en").read_text().split("\n")
    for combine in ("mean", "product"):
        for count in (60, 240):
            flags = ["--prompt", " ".join(lines[:count]), *SMALL_PAIR, "--combine", combine]
            describe(f"Scoring {count} lines as one text, {combine}", [*flags, "--score"])


def workers(data):
    """Only three small models share this tokenizer, so larger federations repeat them."""
    models = [MEDIUM, SMALL, "HuggingFaceTB/SmolLM2-360M"] * 3
    for count in (2, 4, 8):
        flags = [*workload(data, "wmt14", 16), "--max-new-tokens", "32", "--gamma", "0"]
        describe(f"{count} workers", [*flags, "--workers", *models[:count]])


def report(data):
    """An audited run with references, repeated until it has a million positions."""
    flags = [
        *workload(data, "wmt14", 32),
        *SMALL_PAIR,
        "--references",
        str(data / "newstest2014.de"),
    ]
    source = run_ours(
        [*flags, "--draft", SMALL, "--protocol", "dense", "--audit-k", "0.1%", "1%", "10%", "100%"]
    )
    copies, rows, out = (
        int(np.ceil(1e6 / summary_of(source)["generated_tokens"])),
        list(read_generations(source)),
        new_out(),
    )
    folders.begin(out, read_manifest(source))
    folders.finish(out, read_manifest(source), [(source, 0)] * copies)
    (out / "generations.jsonl").unlink()
    GenerationLog(out).append(
        [row | {"index": row["index"] + 10_000 * n} for n in range(copies) for row in rows]
    )
    (out / "summary.json").unlink()  # as for a running job, whose totals must be computed
    seconds, peak = measured([sys.executable, "-m", "specfed_mpi.report", str(out)])
    positions = len(read_table(out, "positions", ["token"])["token"])
    print(f"report on {positions:,} positions: {seconds:.1f} s, peak {peak:.2f} GB")
    shutil.rmtree(out)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (default, growth, scoring, workers, report)}
    for name in sys.argv[2:] or cases:
        cases[name](Path(sys.argv[1]))
