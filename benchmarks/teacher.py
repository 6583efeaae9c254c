"""A teacher's top 20 against plain scoring: python benchmarks/teacher.py DATA [CASE …]"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from common import MEDIUM, SMALL, job_command, new_out
from toys import toy_models

from specfed_mpi import Ensemble


def _texts(data, words, count, first):
    """Each text is new to the caches."""
    text = Path(data, "newstest2014.en").read_text().split()
    return [" ".join(text[first + n * words :][:words]) for n in range(count)]


def speed(data):
    """The two ways take turns at going first on the same texts."""
    with Ensemble(workers=[SMALL, MEDIUM]) as ensemble:
        ensemble.score(["Hello there."] * 4, teacher_top_k=20)
        for words, count, temperature in [(60, 12, 1), (1300, 1, 2)]:
            ratios = []
            for repeat in range(3):
                texts, seconds = _texts(data, words, count, 2000 * repeat), {}
                for top_k in [None, 20][:: 1 if repeat % 2 else -1]:
                    began = time.perf_counter()
                    scores = ensemble.score(
                        texts, teacher_top_k=top_k, score_temperature=temperature if top_k else 1
                    )
                    seconds[top_k] = time.perf_counter() - began
                ratios.append(seconds[None] / seconds[20])
            tokens = sum(len(score.token_ids) for score in scores)
            print(
                f"{count} texts of {tokens // count} tokens at temperature {temperature}: "
                f"{tokens / seconds[20]:.0f} tokens/s, {statistics.median(ratios):.2f} of plain "
                f"scoring ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


def memory(data, counts=(50, 500)):
    """Toy models leave the most to rank 0, which holds and writes the arrays."""
    lines = Path(data, "newstest2014.en").read_text().splitlines()
    for count in counts:
        out, peak = new_out(), 0
        (out / "texts.txt").write_text("\n".join(lines[:count]))
        flags = ["--workers", *toy_models(), "--prompts", str(out / "texts.txt")]
        flags += ["--score", "--teacher-top-k", "20"]
        job = psutil.Popen(job_command(flags, out / "run"), stdout=subprocess.DEVNULL)
        while job.poll() is None:
            try:
                ranks = [p for p in job.children(True) if p.environ().get("PMI_RANK") == "0"]
                peak = max([peak, *(rank.memory_info().rss for rank in ranks)])
            except psutil.Error:  # A rank has just ended.
                pass
            time.sleep(0.1)
        size = (out / "run/teacher.parquet").stat().st_size
        print(f"{count} texts: rank 0 took {peak / 1e6:.0f} MB; the file has {size / 1e6:.1f} MB")


CASES = {"speed": speed, "memory": memory}

if __name__ == "__main__":
    for case in sys.argv[2:] or CASES:
        CASES[case](sys.argv[1])
