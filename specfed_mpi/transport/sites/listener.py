"""The coordinator's port. It lets in the sites of one job, each under its certificate's name."""

import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import grpc
import psutil
from msgspec import msgpack

import specfed_mpi
from specfed_mpi.errors import InputError
from specfed_mpi.transport.sites import certificates
from specfed_mpi.transport.sites.channel import METHOD, RELEASE_KEY, SERVICE, Ending, options
from specfed_mpi.transport.sites.frames import Greeting, quoted, tokenizer_digest
from specfed_mpi.transport.sites.invitations import FederationFolder

_CHECK_SECONDS = 1.0  # An open stream's invitation is checked again this often.
_CLOSING_SECONDS = 2.0


class Connection:
    """One stream to a site. gRPC's threads fill `received`, and set `bell` when they have."""

    def __init__(self, bell: threading.Event, known_tokenizer: str) -> None:
        self.known_tokenizer = known_tokenizer  # The site need not send this again.
        self.received, self.is_open = deque[bytes](), True
        self.fault: str | None = None  # This ends the site's part, where a broken link would not.
        self.ending = Ending.REFUSED, "the link broke"
        self._bell, self._outbox, self._sent = bell, SimpleQueue[bytes | None](), 0

    def send(self, frame: bytes) -> None:
        self._sent += 1
        self._outbox.put(frame)

    def close(self, ending: Ending = Ending.REFUSED, reason: str = "the link broke") -> None:
        if self.is_open:
            self.ending, self.is_open = (ending, reason), False
            self._outbox.put(None)
            self._bell.set()

    def _fail(self, ending: Ending, fault: str) -> None:
        self.fault = fault
        self.close(ending, fault)

    def read(self, frames: Iterator[bytes]) -> None:
        """A site may only answer, so it cannot fill the coordinator's memory."""
        with suppress(grpc.RpcError):
            for count, frame in enumerate(frames, 1):
                if count > self._sent:
                    return self._fail(Ending.REFUSED, "it sent a reply that nobody asked for")
                self.received.append(frame)
                self._bell.set()
        self.close()

    def frames_to_send(self, objection: Callable[[], str | None]) -> Iterator[bytes]:
        checked_at = time.monotonic()
        while self.is_open:
            with suppress(Empty):
                if frame := self._outbox.get(timeout=_CHECK_SECONDS):
                    yield frame
            if time.monotonic() - checked_at >= _CHECK_SECONDS:
                checked_at = time.monotonic()
                if reason := objection():
                    self._fail(Ending.BARRED, reason)


class _DaemonThreads(Executor):
    """Python would wait at its exit for a pool's threads, and so for every site to hang up."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **_: Any) -> Future[Any]:
        future = Future[Any]()
        threading.Thread(
            target=lambda: future.set_result(function(*arguments)), daemon=True
        ).start()
        return future


class Listener:
    def __init__(self, folder: FederationFolder, names: Collection[str]) -> None:
        self.bell = threading.Event()  # This is set whenever there is news of any site.
        self.arrivals: dict[str, Connection] = {}  # These have been greeted, and not yet taken.
        self.refusals: dict[str, str] = {}  # Each site was last turned away for this reason.
        self.banned: dict[str, str] = {}  # These sites are out of the job, each for a reason.
        self.folder, self._names, self._lock = folder, names, threading.Lock()
        self._asker = secrets.token_hex(8), f"{psutil.Process().username()}@{socket.gethostname()}"
        handlers = {METHOD: grpc.stream_stream_rpc_method_handler(self._serve)}
        self._server = grpc.server(
            _DaemonThreads(),
            [grpc.method_handlers_generic_handler(SERVICE, handlers)],
            # Two jobs that shared the port would each get some of the sites.
            options=options({"grpc.so_reuseport": 0, "grpc.max_concurrent_streams": 1}),
        )
        keys = folder.keys
        credentials = grpc.ssl_server_credentials(
            [(keys.identity.key.encode(), keys.identity.certificate.encode())],
            keys.authority.encode(),
            require_client_auth=True,
        )
        try:
            self._server.add_secure_port(keys.listen, credentials)
        except RuntimeError:
            raise InputError(
                f"The coordinator cannot listen on {keys.listen}. Either another job has that "
                "port, or the address is not this machine's. To change it, run: "
                f"python -m specfed_mpi.invite --listen HOST:PORT --out {folder.path}"
            ) from None
        self._server.start()

    def _refusal(self, name: str, release: object) -> str | None:
        if release != specfed_mpi.__version__:
            return (
                f"it runs release {quoted(release)} of specfed_mpi, and the coordinator runs "
                f"release {specfed_mpi.__version__}"
            )
        return self.banned.get(name) if name in self._names else "this job does not use it"

    def _serve(self, frames: Iterator[bytes], context: Any) -> Iterator[bytes]:
        """Runs in a thread for each stream. TLS has checked the certificate's signature."""
        certificate = context.auth_context()["x509_pem_cert"][0].decode()
        name = certificates.name_in(certificate)
        release = dict(context.invocation_metadata()).get(RELEASE_KEY)
        objection = self.folder.objection(name, certificate)
        if reason := objection or self._refusal(name, release):
            self.refusals[name] = reason
            context.abort((Ending.BARRED if objection else Ending.REFUSED).value, reason)
        connection = Connection(self.bell, known := self.folder.last_tokenizer(name))
        connection.send(msgpack.encode(Greeting(*self._asker, tokenizer_digest(known))))
        context.add_callback(connection.close)
        with self._lock:
            if earlier := self.arrivals.get(name):
                earlier.close(Ending.REFUSED, "it has dialled again")
            self.arrivals[name] = connection
        threading.Thread(target=connection.read, args=(frames,), daemon=True).start()
        yield from connection.frames_to_send(lambda: self.folder.objection(name, certificate))
        context.set_code(connection.ending[0].value)
        context.set_details(connection.ending[1])

    def take(self, name: str) -> Connection | None:
        """Hands over a site's newest stream, once the site has answered the greeting."""
        with self._lock:
            arrival = self.arrivals.get(name)
            return self.arrivals.pop(name) if arrival and arrival.received else None

    def close(self) -> None:
        for connection in list(self.arrivals.values()):
            connection.close(Ending.JOB_ENDED, "")
        self._server.stop(_CLOSING_SECONDS).wait()
