"""The server's life: it binds its port, loads the models, answers, and ends."""

import asyncio
import signal
import socket
from contextlib import closing
from typing import Any

import uvicorn

from specfed_mpi.command_line import settings_from
from specfed_mpi.errors import JobEnd, Stopped
from specfed_mpi.library.calls import result_of
from specfed_mpi.library.ranks import start_ranks
from specfed_mpi.serve.access import bound_socket
from specfed_mpi.serve.app import build_app
from specfed_mpi.serve.backend import Backend
from specfed_mpi.serve.options import Options
from specfed_mpi.serve.reading import RequestReader

_BACKLOG = 2048
# A client that sends on a connection just as the server closes it gets an error. So the server
# keeps an idle connection for longer than clients do.
_KEEP_ALIVE_SECONDS = 75
_LAST_WORDS_SECONDS = 5  # A client gets this long to read that its request has been given up.


class _Http(uvicorn.Server):
    """Requests that cannot finish get an error, where uvicorn would cut them off."""

    def __init__(self, config: uvicorn.Config, backend: Backend, patience_seconds: float) -> None:
        config.timeout_graceful_shutdown = round(patience_seconds) + _LAST_WORDS_SECONDS
        super().__init__(config)
        self._backend, self._patience_seconds, self._has_given_up = backend, patience_seconds, False
        self.has_ended = False

    def handle_exit(self, sig: int, frame: object) -> None:
        """Only Ctrl-C counts twice, since a scheduler's one SIGTERM may arrive by two ways."""
        if self.has_ended and sig == signal.SIGINT:  # Rank 0 may be waiting for a site.
            raise Stopped("Stopped at once. A later server with the same --out finishes a folder.")
        if self.should_exit and sig == signal.SIGINT:
            self.force_exit, self._has_given_up = self._has_given_up, True
            self._backend.give_up()
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._patience_seconds, self._backend.give_up)
        await super().shutdown(sockets)


class Server:
    """`run` answers requests until `http.should_exit` is set, or the ranks have failed."""

    def __init__(self, options: Options, given: dict[str, Any], api_key: str | None) -> None:
        """Whatever can be refused without the models is refused before they load."""
        settings = settings_from(given)
        reader = RequestReader(settings, options)
        self._socket = bound_socket(options.host, options.port, api_key)
        self._ranks = start_ranks({name: v for name, v in given.items() if name != "out"})
        try:
            result_of(self._ranks.call("start_service", given))
        except BaseException:
            self._ranks.close()
            raise
        self._backend = Backend(self._ranks.caller, options.max_queue)
        config = uvicorn.Config(
            build_app(self._backend, reader, options, api_key),
            ws="none",
            lifespan="off",
            log_level="warning",
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        self.http = _Http(config, self._backend, settings.timeout)
        self._backend.on_failure = lambda: setattr(self.http, "should_exit", True)
        self._socket.listen(_BACKLOG)

    @property
    def url(self) -> str:
        host, port, *_ = self._socket.getsockname()
        return f"http://{f'[{host}]' if self._socket.family == socket.AF_INET6 else host}:{port}/v1"

    def run(self) -> None:
        with closing(self._ranks):
            self.http.run([self._socket])
            self.http.has_ended = True
            result_of(self._ranks.call("end_service"))  # After a rank's death, this says why.
            if self._backend.has_failed:
                raise JobEnd("The server has ended after a fault.")
