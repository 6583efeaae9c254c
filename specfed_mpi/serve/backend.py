"""Runs the server's requests on rank 0, and brings their output to the event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from specfed_mpi.errors import InputError, Stopped, printable
from specfed_mpi.library.calls import Caller, Event, show_note
from specfed_mpi.library.outputs import Done, Output
from specfed_mpi.records.openai_format import usage
from specfed_mpi.serve.errors import ApiError, client_left
from specfed_mpi.serve.monitoring import Metrics
from specfed_mpi.serve.reading import ApiRequest

Steps = AsyncIterator[list[Output]]  # Each item is what one step of the engine gave a request.
_Inbox = asyncio.Queue[Event | ApiError | None]
_log = logging.getLogger("uvicorn.error")


class Backend:
    def __init__(self, caller: Caller, max_queue: int) -> None:
        self._caller, self._max_queue, self._open_samples = caller, max_queue, 0
        self.metrics, self.has_failed = Metrics(), False
        self.metrics.open_samples.set_function(lambda: self._open_samples)
        self.on_failure: Callable[[], object] = lambda: None  # Any thread may call this.
        self._listeners: set[Callable[[ApiError], None]] = set()  # Each open request has one.
        caller.on_end = self._fail

    def give_up(self) -> None:
        """Fails the open requests. A signal's handler may call this."""
        for listen in list(self._listeners):
            listen(ApiError(503, "The server was stopped before this request had finished."))

    def _fail(self) -> None:
        self.has_failed = True
        self.on_failure()

    @asynccontextmanager
    async def running(
        self, request: ApiRequest, disconnection: Callable[[], Awaitable[object]]
    ) -> AsyncIterator[Steps]:
        """Leaving the block aborts what is unfinished. `disconnection` waits for a client to go."""
        if self._open_samples + request.samples > self._max_queue:
            raise ApiError(429, "The server's queue is full. Try again later.", "queue_full")
        loop, inbox = asyncio.get_running_loop(), _Inbox()

        def listen(event: Event | ApiError | None) -> None:
            if isinstance(event, Event) and event.kind == "note":  # One may be about a site.
                show_note(event.value)
                return
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(inbox.put_nowait, event)

        async def watch() -> None:
            await disconnection()
            inbox.put_nowait(client_left())

        watcher = loop.create_task(watch())
        self._open_samples += request.samples
        self._listeners.add(listen)
        try:
            with self._caller.calling(listen, "answer", request.prompts, request.streams):
                yield self._steps(inbox, request.streams)
        finally:
            self._open_samples -= request.samples
            self._listeners.remove(listen)
            watcher.cancel()

    async def _steps(self, inbox: _Inbox, streams: bool) -> Steps:
        began, awaits_text, rows = time.perf_counter(), streams, []
        while isinstance(event := await inbox.get(), Event) and event.kind == "output":
            if awaits_text:
                self.metrics.first_token_seconds.observe(time.perf_counter() - began)
                awaits_text = False
            rows += [output.row for output in event.value if isinstance(output, Done)]
            yield event.value
        if not isinstance(event, Event):
            raise event or ApiError(503, "A rank has died, and the server is ending.")
        if event.kind == "error":
            raise self._error(*event.value)
        self.metrics.request_seconds.observe(time.perf_counter() - began)
        for kind in ("prompt", "completion"):
            self.metrics.tokens.labels(kind).inc(usage(rows)[f"{kind}_tokens"])

    def _error(self, exit_code: int, message: str) -> ApiError:
        """A fault's own message may hold a traceback, so only the log gets it."""
        if exit_code == InputError.exit_code:
            return ApiError(400, message)
        _log.error(printable(message))
        if exit_code == Stopped.exit_code:
            self._fail()
            return ApiError(503, "The server cannot go on, and is ending. Its log has the cause.")
        return ApiError(500, "The ensemble failed on this request. The server's log has the cause.")
