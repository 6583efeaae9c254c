"""Sites that run in threads of the test's process, and dial it over real TLS on loopback."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from unittest import mock

from msgspec import msgpack

from specfed_mpi import invite
from specfed_mpi.command_line import settings_from
from specfed_mpi.drafting.sources import DraftModel
from specfed_mpi.errors import InputError, Stopped
from specfed_mpi.site import serving
from specfed_mpi.site.hosting import HostedModel
from specfed_mpi.site.logbook import Limits, Logbook
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.messages import Message
from specfed_mpi.transport.sites.dialler import dial
from specfed_mpi.transport.sites.frames import COORDINATOR_FRAMES, Round
from specfed_mpi.transport.sites.invitations import Invitation, read_secret
from specfed_mpi.worker.host import WorkerHost

_models = threading.RLock()  # The kernels are made for one caller at a time.


class Cut(BaseException):
    """Breaks a site's link. The site then dials again, and remembers nothing."""


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def make_federation(folder, *names, address=None):
    assert invite.main([*names, "--address", address or free_address(), "--out", str(folder)]) == 0
    return folder


def host(model, name, hides_sources=False, **settings):
    settings = settings_from({"workers": [model], "threads": 1} | settings)
    return HostedModel(settings, name, hides_sources, lambda line: None)


def invitation_of(folder, name):
    return read_secret(folder / f"{name}.invite", Invitation)


class Site(threading.Thread):
    """`tamper` is given the site with its reply to the latest frame, and returns what is sent."""

    def __init__(self, invitation, hosted, log, tamper=None, limits=(None, None)):
        super().__init__(daemon=True)
        self._arguments = invitation, hosted, Logbook(log, Limits(*limits)), StopSignal()
        self._log, self.tamper = log, tamper
        self.received, self.sent, self.said, self.error = [], [], [], None

    @property
    def log(self):
        return list(map(json.loads, self._log.read_text().splitlines()))

    @property
    def messages(self):
        frames = map(COORDINATOR_FRAMES.decode, self.received)
        return [msgpack.decode(f.message, type=Message) for f in frames if isinstance(f, Round)]

    def run(self):
        with suppress(Stopped):
            while not self.error:
                try:
                    serving.serve(*self._arguments)
                except Cut:
                    pass
                except InputError as error:
                    self.error = str(error)

    def answer(self, answer, frame):
        self.received.append(frame)
        with _models:
            reply = answer(frame)
        self.sent.append(self.tamper(self, reply) if self.tamper else reply)
        return self.sent[-1]

    def leave(self):
        """Takes effect when the site is next without a link."""
        self._arguments[-1].received = True

    def close(self):
        self.leave()
        self.join(30)
        assert not self.is_alive()
        self._arguments[2].close()


def _in_turn(function):
    def locked(*arguments):
        with _models:
            return function(*arguments)

    return locked


@contextmanager
def running(*sites):
    def dial_as_site(invitation, answer):
        return dial(invitation, lambda frame: threading.current_thread().answer(answer, frame))

    changes = {
        "dial": dial_as_site,
        "say": lambda text: threading.current_thread().said.append(text),
        "free_memory": lambda: None,
        "_SHORTEST_PAUSE_SECONDS": 0.005,
        "_LONGEST_PAUSE_SECONDS": 0.04,
    }
    with (
        mock.patch.multiple(serving, **changes),
        mock.patch.object(WorkerHost, "_round", _in_turn(WorkerHost._round)),
        mock.patch.object(DraftModel, "step", _in_turn(DraftModel.step)),
    ):
        try:
            for site in sites:
                site.start()
            yield sites
        finally:
            for site in sites:
                site.leave()
            for site in sites:
                site.close()
