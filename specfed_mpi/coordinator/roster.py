"""The sites of one job: it waits for them, sends them rounds, and decides what an absence means."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from specfed_mpi.coordinator.remote_site import RemoteSite
from specfed_mpi.errors import InputError, Malformed, SiteLost
from specfed_mpi.settings import Settings
from specfed_mpi.transport.link import Reply
from specfed_mpi.transport.messages import Message
from specfed_mpi.transport.sites.channel import Ending
from specfed_mpi.transport.sites.frames import Offer
from specfed_mpi.transport.sites.invitations import FederationFolder
from specfed_mpi.transport.sites.listener import Listener

_POLL_SECONDS = 0.1
_FIRST_NOTE_SECONDS, _NOTE_SECONDS = 2.0, 15.0


class Roster:
    def __init__(
        self, settings: Settings, report: Callable[[str], None], on_wait: Callable[[], None]
    ) -> None:
        """Opens the port. `on_wait` is called often during a wait, and may raise to end it."""
        self._settings, self._report, self._on_wait = settings, report, on_wait
        folder = FederationFolder(Path(settings.federation or "").expanduser())
        objections = {n: why for n in settings.sites.values() if (why := folder.objection(n))}
        for name, objection in objections.items():
            if not settings.min_workers:  # With it, a run whose site was revoked can be resumed.
                raise InputError(f"site:{name} cannot join {folder.path}: {objection}.")
        self._address = folder.keys.address
        self._listener = listener = Listener(folder, set(settings.sites.values()))
        listener.refusals |= objections
        self.sites = {w: RemoteSite(n, w, listener, report) for w, n in settings.sites.items()}
        self.offers: dict[int, Offer] = {}  # The job began with these, which are keyed by worker.
        self._absent = set[RemoteSite]()  # The job goes on without these.
        # Each round in flight has the sites that owe a reply, and those that were lost owing one.
        self._rounds = deque[tuple[list[RemoteSite], list[RemoteSite]]]()

    def _state_of(self, site: RemoteSite) -> str:
        reason = self._listener.refusals.get(site.name)
        state = "no reply yet" if site.is_connected else "not connected"
        return f"refused, as {reason}" if reason and not site.is_connected else state

    def _wait(self, sites: Iterable[RemoteSite], is_done: Callable[[RemoteSite], object]) -> None:
        """Each site has --timeout. One that comes back within that time has as long again."""
        timeout, bell, waiting = self._settings.timeout, self._listener.bell, list(sites)
        began = noted_at = time.monotonic()
        while True:
            bell.clear()
            waiting = [site for site in waiting if not self._attempt(site, is_done)]
            if not waiting:
                return
            now = time.monotonic()
            for site in list(waiting):
                if now > min(max(began, site.joined_at), began + timeout) + timeout:
                    reason = f"it has not answered for {timeout:g} s (--timeout)"
                    waiting.remove(site)
                    self.lose(site, SiteLost(f"{reason}; {self._state_of(site)}"))
            is_first = noted_at == began and not all(site.is_connected for site in waiting)
            if waiting and now - noted_at > (_FIRST_NOTE_SECONDS if is_first else _NOTE_SECONDS):
                names = ", ".join(f"{site.label} ({self._state_of(site)})" for site in waiting)
                self._report(f"Waiting at {self._address} for {names}.")
                noted_at = now
            self._on_wait()
            bell.wait(_POLL_SECONDS)

    def _attempt(self, site: RemoteSite, is_done: Callable[[RemoteSite], object]) -> bool:
        """Returns whether the wait for the site is over."""
        try:
            if reason := self._listener.banned.get(site.name):
                raise SiteLost(reason)
            return bool(is_done(site))
        except SiteLost as error:
            self.lose(site, error)
            return True

    def lose(self, site: RemoteSite, error: SiteLost) -> None:
        """Ends a site's part. It raises `SiteLost` unless the job may go on without the site."""
        if isinstance(error, Malformed):
            self._listener.banned[site.name] = str(error)
        site.hang_up(Ending.REFUSED, str(error))
        for owing, lost in self._rounds:
            if site in owing:
                owing.remove(site)
                lost.append(site)
        news, least = f"{site.label} is out: {error}.", self._settings.min_workers
        if site in self._absent:
            return
        if not least:
            raise SiteLost(f"{news} With --min-workers, a job goes on without such a site.")
        if len(self._settings.workers) - len(self._absent) - 1 < least:
            raise SiteLost(f"{news} That leaves fewer than --min-workers {least}.")
        self._absent.add(site)
        self._report(f"{news} The job goes on without it.")

    @property
    def present(self) -> list[RemoteSite]:
        return [site for site in self.sites.values() if site not in self._absent]

    def await_offers(self) -> None:
        """A site that is not there by the end of this takes no part in the job."""
        self._wait(self.sites.values(), RemoteSite.catch_up)
        for site in self._absent:
            self._listener.banned.setdefault(site.name, "the job began without it")
        self.offers = {site.worker: site.offer for site in self.present if site.offer}

    def await_readiness(self) -> None:
        self._wait(self.present, RemoteSite.catch_up)

    def absent_workers(self) -> set[int]:
        """Takes back the sites that have returned, and gives the numbers of the others."""
        for site in list(self._absent):
            self._attempt(site, RemoteSite.catch_up)
            if site.is_connected:
                self._absent.remove(site)
        return {site.worker for site in self._absent}

    def send(self, common: Message, private: dict[int, Message]) -> dict[int, int]:
        """`private` and the result are keyed by worker. The result has the bytes sent to each."""
        nothing = Message()
        sizes = {s.worker: s.send(common, private.get(s.worker, nothing)) for s in self.present}
        self._rounds.append(([self.sites[worker] for worker in sizes if sizes[worker]], []))
        return sizes

    def gather(self) -> dict[int, Reply | None]:
        """Waits for the oldest round's replies, by worker. A site that was lost has None."""
        (owing, lost), replies = self._rounds[0], dict[int, Reply | None]()

        def take_reply(site: RemoteSite) -> Reply | None:
            replies[site.worker] = reply = site.take_reply()
            return reply

        self._wait(owing, take_reply)
        self._rounds.popleft()
        return replies | dict.fromkeys(site.worker for site in lost)

    def forget(self) -> None:
        self._rounds.clear()
        for site in self.sites.values():
            site.forget()

    def close(self) -> None:
        for site in self.sites.values():
            site.hang_up(Ending.JOB_ENDED, "")
        self._listener.close()
