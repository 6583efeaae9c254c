"""One site as the coordinator sees it. A broken link shows only as a late reply.

A site starts afresh on each connection. It is restored from the mirror, and is then sent again the
rounds that it has not answered. So it does not matter whether its process has restarted.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Raw, msgpack

from specfed_mpi.coordinator.reply_checks import ReplyChecks
from specfed_mpi.coordinator.selecting import Selector
from specfed_mpi.errors import Malformed, SiteLost
from specfed_mpi.settings import SITE_PREFIX
from specfed_mpi.transport.link import Reply
from specfed_mpi.transport.messages import Message, trimmed
from specfed_mpi.transport.sites.channel import Ending
from specfed_mpi.transport.sites.frames import (
    SITE_FRAMES,
    SPARE_BLOCKS,
    Answer,
    Failure,
    Offer,
    Round,
    Start,
    decode,
    quoted,
    with_tokenizer,
)
from specfed_mpi.transport.sites.listener import Connection, Listener
from specfed_mpi.transport.sites.mirror import Mirror


class _Sent(NamedTuple):
    message: Message
    frame: bytes
    at: float


def _framed(message: Message) -> bytes:
    return msgpack.encode(Round(Raw(msgpack.encode(trimmed(message)))))


def _difference(before: Offer, now: Offer) -> str | None:
    if now.model.documents != before.model.documents:
        return "its documents have changed since the job began"
    if now.model != before.model:
        return "its model has changed since the job began"
    has_shrunk = now.batch_size < before.batch_size or now.blocks * SPARE_BLOCKS < before.blocks
    return "it has less room than when the job began" if has_shrunk else None


class RemoteSite:
    def __init__(
        self, name: str, worker: int, listener: Listener, report: Callable[[str], None]
    ) -> None:
        self.name, self.label, self.worker = name, SITE_PREFIX + name, worker
        self.offer: Offer | None = None  # This is the first that the site made.
        self.joined_at = 0.0
        self._listener, self._report = listener, report
        self._connection: Connection | None = None
        self._start_frame: bytes | None = None
        self._unwanted = 0  # Nobody wants this many of the next replies.
        self._clear()

    def _clear(self) -> None:
        self._selector, self._mirror = Selector(self.worker), Mirror()
        self._unanswered = deque[_Sent]()

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and self._connection.is_open

    def _send(self, frame: bytes) -> None:
        if self._connection:
            self._connection.send(frame)

    def take_arrival(self) -> None:
        """Moves to the site's newest connection, if it has one and still offers the same."""
        if not (arrival := self._listener.take(self.name)):
            return
        try:
            offer = decode(SITE_FRAMES, arrival.received.popleft())
            if isinstance(offer, Answer):
                raise Malformed("an answer in place of an offer")
        except SiteLost as error:
            arrival.close(Ending.REFUSED, str(error))
            raise
        if isinstance(offer, Offer):
            if tokenizer := offer.model.card.tokenizer:
                self._listener.folder.keep_tokenizer(self.name, tokenizer)
            offer = with_tokenizer(offer, tokenizer or arrival.known_tokenizer)
            self.offer = self.offer or offer
            reason = _difference(self.offer, offer)
        else:
            reason = quoted(offer.reason)
        if reason:
            self._listener.refusals[self.name] = reason
            return arrival.close(Ending.REFUSED, reason)
        self._listener.refusals.pop(self.name, None)
        self._report(f"{self.label} has joined{' again' if self.joined_at else ''}.")
        if self._connection:
            self._connection.close(Ending.BARRED, "another process has joined with its invitation")
        self._connection, self.joined_at = arrival, time.monotonic()
        self._restore()

    def _restore(self) -> None:
        if self._start_frame:
            frames = [self._start_frame, *map(_framed, self._mirror.restoring())]
            self._unwanted = len(frames)
            for frame in (*frames, *(sent.frame for sent in self._unanswered)):
                self._send(frame)

    def start(self, start: Start, checks: ReplyChecks) -> None:
        self._start_frame, self._checks = msgpack.encode(start), checks
        self._restore()

    def send(self, common: Message, private: Message) -> int:
        """Returns the bytes sent. They are 0 if the round does not concern the site."""
        if (message := self._selector.select(common, private)) == Message():
            return 0
        self._unanswered.append(_Sent(message, frame := _framed(message), time.monotonic()))
        self._send(frame)
        return len(frame)

    def _next_answer(self) -> Answer | None:
        if not (connection := self._connection):
            return None
        if connection.fault:
            raise SiteLost(connection.fault)
        if not connection.received:
            return None
        frame: Offer | Answer | Failure = decode(SITE_FRAMES, connection.received.popleft())
        if isinstance(frame, Failure):
            raise SiteLost(quoted(frame.reason))
        if isinstance(frame, Offer):
            raise Malformed("a second offer")
        return frame

    def catch_up(self) -> bool:
        """Reads past the unwanted replies. Returns whether the site is there, with none to come."""
        self.take_arrival()
        while self._unwanted and self._next_answer():
            self._unwanted -= 1
        return self._connection is not None and not self._unwanted

    def take_reply(self) -> Reply | None:
        """Returns the checked reply to the oldest round, if that has come. It raises `SiteLost`."""
        if not (self.catch_up() and (answer := self._next_answer())):
            return None
        sent, data = self._unanswered.popleft(), bytes(answer.replies)
        self._mirror.drop_ended(sent.message)
        self._mirror.add_work(sent.message)
        self._checks.check(data, sent.message, self._mirror)
        seconds = min(answer.microseconds / 1e6, time.monotonic() - sent.at)
        return Reply(data, 0, seconds, answer.rows)

    def forget(self) -> None:
        """Gives up on the rounds in flight. The next message must clear the site's caches."""
        self._unwanted += len(self._unanswered)
        self._clear()

    def hang_up(self, ending: Ending, reason: str) -> None:
        if self._connection:
            self._connection.close(ending, reason)
        self._connection = None
        self.forget()
