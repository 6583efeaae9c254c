"""Keeps a site in touch with its coordinator: it dials, serves a job, and dials again."""

import sys
import time
import traceback
from datetime import datetime

from msgspec import Raw, msgpack

from specfed_mpi.errors import InputError, Malformed, printable
from specfed_mpi.site.answering import Answerer
from specfed_mpi.site.hosting import HostedModel
from specfed_mpi.site.logbook import LimitReached, Logbook
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.sites.certificates import fingerprint_of
from specfed_mpi.transport.sites.channel import Ending
from specfed_mpi.transport.sites.dialler import dial
from specfed_mpi.transport.sites.frames import (
    COORDINATOR_FRAMES,
    Answer,
    Failure,
    Greeting,
    Offer,
    Round,
    Start,
    decode,
    quoted,
    tokenizer_digest,
    with_tokenizer,
)
from specfed_mpi.transport.sites.invitations import Invitation
from specfed_mpi.worker.host import free_memory

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0


def say(text: str) -> None:
    print(printable(f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}"), file=sys.stderr, flush=True)


class Visit:
    """One connection, from the coordinator's greeting to its end. After a failure it is deaf."""

    def __init__(self, hosted: HostedModel, logbook: Logbook, stop: StopSignal) -> None:
        self._hosted, self._logbook, self._stop = hosted, logbook, stop
        self._greeting: Greeting | None = None
        self._answerer: Answerer | None = None
        self._failure: Failure | None = None

    @property
    def has_worked(self) -> bool:
        return self._answerer is not None

    def _answer(self, frame: Greeting | Start | Round) -> Offer | Answer:
        if isinstance(frame, Round) and self._answerer:
            return self._answerer.answer(frame)
        if isinstance(frame, Greeting) and not self._greeting:
            if refusal := self._logbook.refusal():
                raise LimitReached(refusal)
            self._greeting, self._logbook.asker = frame, {"job": frame.job, "user": frame.user}
            offer = self._hosted.offer
            is_known = frame.known_tokenizer == tokenizer_digest(offer.model.card.tokenizer)
            return with_tokenizer(offer, "") if is_known else offer
        if isinstance(frame, Start) and self._greeting and not self._answerer:
            say(f"Working on job {quoted(self._greeting.job)} of {quoted(self._greeting.user)}.")
            self._logbook.write("joined")
            self._answerer = Answerer(frame, self._hosted, self._logbook)
            return Answer(0, 0, Raw(msgpack.encode([])))
        raise Malformed("a frame out of turn")

    def answer(self, data: bytes) -> bytes:
        if not self._failure:
            try:
                return msgpack.encode(self._answer(decode(COORDINATOR_FRAMES, data)))
            except LimitReached as error:
                reason = str(error)
            except Malformed as error:
                reason = f"it refuses {error.fault}"
            except Exception as error:  # A library's message may quote a passage or a path.
                self._stop.check()  # A signal inside a kernel surfaces as a SystemError.
                say(traceback.format_exc())
                reason = f"it failed with a {type(error).__name__}, which its console shows"
            self._failure = Failure(reason)
        return msgpack.encode(self._failure)

    def close(self) -> None:
        if self._answerer:
            self._answerer.close()
            self._logbook.tally()
            reason = {"reason": self._failure.reason} if self._failure else {}
            self._logbook.write("left", **reason)
            self._answerer = None
            free_memory()


def serve(invitation: Invitation, hosted: HostedModel, logbook: Logbook, stop: StopSignal) -> None:
    """Runs until a signal stops it, or until the invitation is of no more use."""
    address, pause, last_news = invitation.address, _SHORTEST_PAUSE_SECONDS, ""
    say(f"{invitation.name} is ready, in the federation {fingerprint_of(invitation.authority)}")
    while True:
        stop.check()
        invitation.check_expiry()
        visit = Visit(hosted, logbook, stop)
        try:
            ending, reason = dial(invitation, visit.answer)
            if visit.has_worked:
                pause, last_news = _SHORTEST_PAUSE_SECONDS, ""
        finally:
            visit.close()
        if ending == Ending.BARRED:
            raise InputError(f"The coordinator refuses {invitation.name}: {reason}.")
        news = {
            None: f"Waiting for the coordinator at {address}: {reason}.",
            Ending.REFUSED: f"The coordinator has turned this site away for now: {reason}.",
            Ending.JOB_ENDED: "The job has ended.",
        }[ending]
        if news != last_news:
            say(last_news := news)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
