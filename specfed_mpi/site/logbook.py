"""A site's log of who asked what, and its daily limits. The log is also the record of its use."""

import json
import os
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from specfed_mpi.errors import InputError, JobEnd

_TALLY_SECONDS = 2.0  # A kill loses the count of at most so many seconds' tokens.
# JSON leaves these as they are, and they could steer a terminal or seem to end a line.
_UNSAFE = re.compile(r"[\x80-\x9f\u2028-\u202e\u2066-\u2069]")


class Limits(NamedTuple):
    prompts: int | None
    tokens: int | None


class LimitReached(JobEnd):
    """Its message is for the coordinator."""


def _now() -> datetime:
    return datetime.now(UTC)


class Logbook:
    def __init__(self, path: Path, limits: Limits) -> None:
        self._limits, self.asker = limits, dict[str, str]()  # Each line names who was asking.
        self._start_day()
        self._untallied, self._tallied_at = 0, 0.0
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            self._file = open(descriptor, "a+b")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"The log {path} cannot be opened: {error.strerror}.") from None
        try:
            self._read_today()
        except ValueError, KeyError, TypeError:
            self._file.close()
            raise InputError(f"{path} is not a site's log. Choose another with --log.") from None

    def _start_day(self) -> None:
        self._day, self._prompts, self._tokens = _now().date(), set[str](), 0
        self._refusal: str | None = None

    def _read_today(self) -> None:
        self._file.seek(0)
        whole = 0
        for line in self._file:
            if line.startswith(b'{"time"'[: len(line)]) and not line.endswith(b"\n"):
                self._file.truncate(whole)  # A kill has cut the last line short.
                break
            entry, whole = json.loads(line), whole + len(line)
            if entry["time"][:10] == self._day.isoformat():
                self._tokens += entry.get("tokens", 0)
                self._prompts |= {entry["digest"]} if entry["event"] == "prompt" else set()

    def write(self, event: str, **details: Any) -> None:
        entry = {"time": _now().isoformat(timespec="seconds"), "event": event, **self.asker}
        line = json.dumps(entry | details, ensure_ascii=False)
        self._file.write(_UNSAFE.sub(lambda m: json.dumps(m[0])[1:-1], line).encode() + b"\n")
        self._file.flush()

    def refusal(self) -> str | None:
        """Once a limit has turned work away, this says why until the day ends."""
        if _now().date() != self._day:
            self.tally()
            self._start_day()
        return self._refusal

    def _check(self, wanted: int, limit: int | None, what: str) -> None:
        if limit is not None and wanted > limit:
            self._refusal = f"it has reached its limit of {limit:,} {what} for today (UTC)"
            raise LimitReached(self._refusal)

    def count_prompt(self, digest: str) -> bool:
        """Returns whether the prompt is new today. A repeat is free, as broken links bring some."""
        self.refusal()
        if is_new := digest not in self._prompts:
            self._check(len(self._prompts) + 1, self._limits.prompts, "prompts")
            self._prompts.add(digest)
        return is_new

    def count_tokens(self, count: int) -> None:
        self.refusal()
        self._check(self._tokens + count, self._limits.tokens, "tokens")
        self._tokens, self._untallied = self._tokens + count, self._untallied + count
        if time.monotonic() - self._tallied_at > _TALLY_SECONDS:
            self.tally()

    def tally(self) -> None:
        if self._untallied:
            self.write("tokens", tokens=self._untallied)
            self._untallied, self._tallied_at = 0, time.monotonic()

    def close(self) -> None:
        self.tally()
        self._file.close()
