"""Defines the errors that end a command early, each with its exit code."""

import sys
import textwrap
from collections.abc import Callable

_LONGEST_CAUSE_CHARACTERS = 800


class JobEnd(RuntimeError):
    """The user sees this error as a plain message, with no traceback."""

    exit_code = 1


class InputError(JobEnd, ValueError):
    exit_code = 2


class Stopped(JobEnd):
    exit_code = 75


class RequestFailed(JobEnd):
    """One request cannot go on. The engine gives it an error row, and the others continue."""


class BadLogits(RequestFailed):
    """A model gave NaN or infinite logits at some position."""


class SiteLost(JobEnd):
    """A site has stayed away, failed or been revoked. The engine can take further requests."""


class Malformed(SiteLost):
    """The other side of a site's link has sent something that no honest party would."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"it sent {fault}")
        self.fault = fault


class Abandoned(Exception):
    """Set-up work was dropped, because another rank has failed."""


def ending(exit_code: int, message: str) -> JobEnd:
    kinds = {kind.exit_code: kind for kind in (InputError, Stopped)}
    return kinds.get(exit_code, JobEnd)(message)


def cause_of(error: BaseException) -> str:
    """Describes a library's error on one line, with the errors that led to it."""
    text = textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_CAUSE_CHARACTERS)
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return f"{text} ({cause_of(earlier)})" if earlier and str(earlier) not in str(error) else text


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def exit_code_of(command: Callable[[], None]) -> int:
    """Runs a command that needs no MPI, prints any expected error, and returns the exit code."""
    try:
        command()
    except (JobEnd, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return getattr(error, "exit_code", JobEnd.exit_code)
    return 0
