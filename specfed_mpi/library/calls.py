"""Carries a program's calls to rank 0, where they run side by side in one batch.

`Caller` is the program's end, and any thread may use it. `CallServer` is rank 0's end. It runs on
one thread, so the engine needs no locks.
"""

import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

from specfed_mpi.errors import JobEnd, ending

if TYPE_CHECKING:
    from specfed_mpi.engine.engine import Engine
    from specfed_mpi.engine.updates import Update
    from specfed_mpi.job.driving import Task
    from specfed_mpi.library.session import Session

EventKind = Literal["note", "output", "result", "error"]
CANCEL = "cancel"
CLOSED = "This ensemble is closed."


class Call(NamedTuple):
    number: int
    method: str  # This is a method of `Session`, or `CANCEL` to end the call with this number.
    arguments: tuple[Any, ...] = ()


class Event(NamedTuple):
    """A call's last event is its result or its error. Notes are for stderr."""

    number: int
    kind: EventKind
    value: Any


Listener = Callable[[Event | None], object]  # None means that rank 0 will answer no more.


def show_note(note: str) -> None:
    print(note, end="", file=sys.stderr, flush=True)


class Caller:
    def __init__(self, send: Callable[[Call], object]) -> None:
        self._send, self._numbers = send, count()
        self._listeners: dict[int, Listener] = {}  # Each belongs to a call that has not ended.
        self._why_ended: Callable[[], JobEnd] | None = None
        self.on_end: Callable[[], object] = lambda: None

    def deliver(self, event: Event) -> None:
        if listener := self._listeners.get(event.number):  # A cancelled call has none.
            if event.kind in ("result", "error"):
                self._listeners.pop(event.number, None)
            listener(event)

    def end(self, why: Callable[[], JobEnd]) -> None:
        """Makes every call raise the error that `why` gives, those that are waiting included."""
        self._why_ended = self._why_ended or why
        for listener in list(self._listeners.values()):
            listener(None)
        self.on_end()

    @contextmanager
    def calling(self, listener: Listener, method: str, *arguments: Any) -> Iterator[None]:
        """Starts a call, and does not wait. Leaving the block before its end cancels it.

        Another thread gives the call's events to `listener`.
        """
        number = next(self._numbers)
        try:
            self._listeners[number] = listener
            if self._why_ended:
                listener(None)
            else:
                self._send(Call(number, method, arguments))
            yield
        finally:
            if self._listeners.pop(number, None) and not self._why_ended:
                self._send(Call(number, CANCEL))

    def call(self, method: str, *arguments: Any) -> Generator[str, None, Any]:
        """Yields a call's text, and returns its result. Leaving early cancels the call."""
        inbox = SimpleQueue[Event | None]()
        with self.calling(inbox.put, method, *arguments):
            while not self._why_ended and (event := inbox.get()):
                if event.kind == "note":
                    show_note(event.value)
                elif event.kind == "output":
                    yield event.value
                elif event.kind == "error":
                    raise ending(*event.value)
                else:
                    return event.value
        assert self._why_ended
        raise self._why_ended()


def result_of(call: Generator[str, None, Any]) -> Any:
    """Waits for the end of a call whose text is of no interest."""
    with closing(call):
        try:
            while True:
                next(call)
        except StopIteration as end:
            return end.value


class CallServer:
    def __init__(self, send: Callable[[Event], object]) -> None:
        self.inbox = SimpleQueue[Call | None]()  # None tells the server to end.
        self._send, self._current = send, -1
        self._tasks: dict[int, Task[Any]] = {}
        self._engine: Engine | None = None

    def emit(self, kind: EventKind, value: Any) -> None:
        """Sends an event of the call that is running."""
        self._send(Event(self._current, kind, value))

    def run(self, session: Session) -> None:
        try:
            while True:
                if self._engine and not self._engine.is_idle and self.inbox.empty():
                    self._step(self._engine)
                elif call := self.inbox.get():
                    self._begin(call, session)
                else:
                    return
        finally:
            self._engine = None
            while self._tasks:
                self._tasks.popitem()[1].close()

    def _begin(self, call: Call, session: Session) -> None:
        def task() -> Task[Any]:
            result = getattr(session, call.method)(*call.arguments)
            return (yield from result) if isinstance(result, Generator) else result

        self._current = call.number
        if call.method != CANCEL:
            self._tasks[call.number] = task()
            self._resume(call.number, None)
        elif cancelled := self._tasks.pop(call.number, None):
            with suppress(JobEnd):  # Nobody waits for its outcome.
                cancelled.close()

    def _step(self, engine: Engine) -> None:
        outcome: list[Update] | Exception
        self._current = next(iter(self._tasks), -1)  # A step's notes need a call that is running.
        try:
            outcome = engine.step()
        except Exception as error:
            outcome = error
        for number in list(self._tasks):
            self._resume(number, outcome)
        if self._tasks:  # The calls take turns at being the first to add requests.
            first = next(iter(self._tasks))
            self._tasks[first] = self._tasks.pop(first)

    def _resume(self, number: int, outcome: list[Update] | Exception | None) -> None:
        task, self._current = self._tasks[number], number
        try:
            if isinstance(outcome, Exception):
                task.throw(outcome)
            self._engine = task.send(cast("list[Update]", outcome))
            return
        except StopIteration as end:
            self.emit("result", end.value)
        except JobEnd as error:
            self.emit("error", (error.exit_code, str(error)))
        except Exception:
            self.emit("error", (JobEnd.exit_code, f"rank 0 failed:\n{traceback.format_exc()}"))
        del self._tasks[number]
