"""Prints a job's messages, progress and summary. Only rank 0 prints."""

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from specfed_mpi.errors import printable
from specfed_mpi.records.generations import read_generations

_LOG_SECONDS = 15.0
_SHOWN_SAMPLES = 5


def excerpt(text: Any, limit: int = 160) -> str:
    """Shortens, quotes and escapes a text, so that no generation can steer the terminal."""
    text = text if isinstance(text, str) else text[-1]["content"]
    return repr(text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}")


def _reaches_a_terminal() -> bool:
    """Checks the stderr of the MPI launcher, since a rank's stderr is always a pipe."""
    with suppress(OSError, psutil.Error):
        for process in psutil.Process().parents():
            if process.name().startswith(("mpirun", "mpiexec", "prterun", "orterun")):
                return os.readlink(f"/proc/{process.pid}/fd/2").startswith(("/dev/pts", "/dev/tty"))
    return sys.stderr.isatty()


class Console:
    """Prints a job's messages on stdout, and its progress on stderr."""

    quiet_seconds = 0.0  # Progress is first shown after this long.

    def __init__(self) -> None:
        self._noted: set[str] = set()

    @property
    def is_live(self) -> bool:
        """Says whether the progress line can be redrawn in place."""
        return _reaches_a_terminal()

    def say(self, text: str) -> None:
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def draw(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)

    def tell(self, note: str) -> None:
        self.say(note)

    def note(self, text: str) -> None:
        """Prints a note, unless the same note has been printed before."""
        if text not in self._noted:
            self._noted.add(text)
            self.tell(f"Note: {text}")


class Progress:
    def __init__(self, console: Console, total: int, done: int, longest: int) -> None:
        self._console, self._is_live, self._longest = console, console.is_live, longest
        self._total, self._initial, self.done, self._tokens = total, done, done, 0
        self._began = self._shown = time.perf_counter()

    def advance(self, samples: int = 0, tokens: int = 0) -> None:
        self.done += samples
        self._tokens += tokens
        if time.perf_counter() - self._shown > (0.2 if self._is_live else _LOG_SECONDS):
            self._show()

    def _seconds_left(self, elapsed: float) -> float | None:
        """Estimates the time left from tokens, since a batch's samples finish together and late."""
        if not (finished := self.done - self._initial) or not self._tokens:
            return None
        length = min(self._tokens / finished, self._longest)
        return max((self._total - self._initial) * length / self._tokens - 1, 0) * elapsed

    def _show(self, end: str = "") -> None:
        self._shown = time.perf_counter()
        if (elapsed := self._shown - self._began) <= self._console.quiet_seconds:
            return
        left = self._seconds_left(elapsed)
        line = (
            f"{self.done}/{self._total} samples, {self._tokens / elapsed:.1f} tokens/s, "
            f"{timedelta(seconds=round(elapsed))} so far, "
            f"{'?' if left is None else timedelta(seconds=round(left))} left"
        )
        bar = "#" * (20 * self.done // max(self._total, 1))
        self._console.draw(f"\r[{bar:20}] {line}    {end}" if self._is_live else f"{line}\n")

    def close(self) -> None:
        if self._is_live:
            self._show("\n")


def show_first_prompt(console: Console, rendered: dict[str, str], stops: list[str]) -> None:
    """`rendered` maps each model's name to the text that it reads."""
    texts, say = dict.fromkeys(rendered.values()), console.say
    for text in texts:
        readers = ", ".join(name for name, read in rendered.items() if read == text)
        say(f"First prompt, as read by {readers if len(texts) > 1 else 'the workers'}:")
        say(f"  {excerpt(text, 600)}")
    if stops:
        say(f"Stop strings: {', '.join(map(repr, stops))}")


def _credit(row: dict[str, Any], source: dict[str, Any]) -> str:
    share = f", weight {row['weights'][source['worker']]:.2f}" if "weights" in row else ""
    return f"worker {source['worker'] + 1} ({excerpt(source['name'])}{share})"


def show_summary(console: Console, folder: Path, summary: dict[str, Any]) -> None:
    say = console.say
    for row in islice(read_generations(folder), _SHOWN_SAMPLES):
        say(f"\n{excerpt(row['prompt'])}\n  -> {excerpt(row.get('error') or row['text'])}")
        if row.get("unsupported"):
            say("  No worker's passage helps with this question.")
        elif "sources" in row:
            say(f"  From {'; '.join(_credit(row, source) for source in row['sources'])}")
        if row.get("logprob") is not None:
            say(f"  log-probability: {row['logprob']:.2f}")
    reasons, tokens = summary["finish_reasons"], summary["generated_tokens"]
    seconds, rate = summary["generation_seconds"], summary["acceptance_rate"]
    say(
        f"\n{sum(reasons.values())} samples, {tokens} tokens in {seconds:.1f} s: "
        f"{tokens / seconds if seconds else 0:.1f} tokens/s "
        f"(loading took {summary['load_seconds']:.1f} s)"
    )
    say(
        f"Acceptance: {rate:.0%} of checked draft tokens"
        if rate is not None
        else "Acceptance: nothing was drafted"
    )
    say(
        f"Uplink: {summary['uplink_bytes']:,} bytes, "
        f"{summary['uplink_bytes'] / max(summary['scored_positions'], 1):.1f} "
        "per scored position and worker"
    )
    if bound := summary.get("bias_bound"):
        say(f"Bias: at most {bound:.4f} in L1 per position on average")
    if "audit" in summary:
        violations = sum(case["violations"] for case in summary["audit"])
        say(f"Audit: {summary['audited_positions']} positions, {violations} bound violations")
    say(f"Cut by the length limit: {reasons.get('length', 0)}")
    say(f"Empty outputs: {summary['empty_outputs']}")
    if errors := reasons.get("error"):
        say(f"Not run: {errors}; see the 'error' field in generations.jsonl")
    say(f"Files: {folder}")
