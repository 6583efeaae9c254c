"""The ways a command ends early, each with its exit code."""

import sys
from collections.abc import Callable


class JobEnd(Exception):
    """Shown to the user as a plain message, with no traceback."""

    exit_code = 1


class InputError(JobEnd):
    exit_code = 2


class Stopped(JobEnd):
    exit_code = 75


def ending(exit_code: int, message: str) -> JobEnd:
    kinds = {kind.exit_code: kind for kind in (InputError, Stopped)}
    return kinds.get(exit_code, JobEnd)(message)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def exit_code_of(command: Callable[[], None]) -> int:
    """The error boundary of the commands that run without MPI."""
    try:
        command()
    except (JobEnd, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return getattr(error, "exit_code", JobEnd.exit_code)
    return 0
