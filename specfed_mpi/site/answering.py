"""A site's part in one connection: it checks each frame, logs it, and has its model answer."""

import time

from msgspec import Raw, msgpack
from msgspec.structs import replace

from specfed_mpi.models.text.decoding import Decoder
from specfed_mpi.models.text.spelling import END
from specfed_mpi.protocols.exact import Race
from specfed_mpi.site.hosting import HostedModel
from specfed_mpi.site.logbook import Logbook
from specfed_mpi.site.prompts import SiteRetriever, digest_of
from specfed_mpi.site.request_checks import RequestChecks, positions_in
from specfed_mpi.transport.messages import Message, trimmed
from specfed_mpi.transport.set_up import Assignment, RaceConfig
from specfed_mpi.transport.sites.frames import SITE_WORKER, Answer, Round, Start, decode
from specfed_mpi.transport.sites.mirror import HeldSequence, Mirror
from specfed_mpi.transport.wire import Wire
from specfed_mpi.worker.reader import Path
from specfed_mpi.worker.readers import reader_for
from specfed_mpi.worker.responder import Responder

_MESSAGES = msgpack.Decoder(Message)
_BEFORE_THE_WORK = ("clears_caches", "forgotten", "reweighted", "released", "searches")


class Answerer:
    """Starts with empty caches, so nothing of one connection reaches the next."""

    def __init__(self, start: Start, hosted: HostedModel, logbook: Logbook) -> None:
        self._checks, self._mirror = RequestChecks(start, hosted.offer), Mirror()
        self._logbook, self._decoder = logbook, Decoder(hosted.card.tokenizer)
        config = replace(start.reader, states=hosted.resources.states)
        race = RaceConfig(start.reach, start.cap, hosted.uses_triton)
        self._retriever = SiteRetriever(hosted, logbook)
        self._are_bytes, self._id_limit = bool(config.alphabet), config.id_limit
        reader = reader_for(hosted.model, config)
        self._guessing = Race(Wire(config.id_limit), start.reach, start.cap, reader.ids).guesses
        self._responder = Responder(
            reader,
            Assignment([SITE_WORKER], {}, config, race),
            hosted.model.adapters,
            [self._retriever],
        )

    def answer(self, frame: Round) -> Answer:
        """Prompts are built before the rest is checked, since the checks need their lengths."""
        message, mirror, checks = decode(_MESSAGES, frame.message), self._mirror, self._checks
        began, runner, nothing = time.perf_counter(), self._responder.reader.runner, Message()
        rows = runner.rows_computed
        checks.check_audience(message)
        self._log_continuations(mirror.drop_ended(message))
        if message.searches:
            checks.check_searches(message, mirror)
        endings = {name: getattr(message, name) for name in _BEFORE_THE_WORK}
        (searched,) = self._responder.respond(Message(**endings), nothing)
        mirror.add_work(message)
        checks.check_work(message, mirror, self._retriever.prompts)
        self._log_token_prompts(message)
        self._logbook.count_tokens(positions_in(message))
        if self._are_bytes:
            self._read_before_committing(message)
        work = replace(message, **{name: getattr(nothing, name) for name in _BEFORE_THE_WORK})
        (reply,) = self._responder.respond(work, nothing)
        reply.found, seconds = searched.found, time.perf_counter() - began
        rows = min(runner.rows_computed - rows, 2**16 - 1)
        return Answer(round(1e6 * seconds), rows, Raw(msgpack.encode([trimmed(reply)])))

    def _read_before_committing(self, message: Message) -> None:
        """On bytes, a question can be answered only about a position that was read as a guess.

        An earlier connection may have done that reading. If this one has, this runs no model.
        """
        reader = self._responder.reader
        paths = [
            Path(slot, tuple(symbol for symbol in symbols if symbol != END), 1)
            for _, slot, _, wanted, symbols in message.entries
            if not wanted and slot in reader.sequences
        ]
        if paths:
            reader.draft(paths, self._guessing)

    def _log_token_prompts(self, message: Message) -> None:
        for admission in message.admitted:
            if isinstance(tokens := admission.prompt, tuple):
                is_new = self._logbook.count_prompt(digest := digest_of(tokens))
                text = {"text": self._decoder(list(tokens))} if is_new else {}
                self._logbook.write("prompt", digest=digest, **text)

    def _log_continuations(self, ended: list[HeldSequence]) -> None:
        """A coordinator can put any text after a prompt, so the log shows that too."""
        for held in ended:
            if held.symbols:
                text = self._text_of(held.symbols)
                self._logbook.write("continuation", digest=digest_of(held.prompt), text=text)

    def _text_of(self, symbols: list[int]) -> str:
        known = [symbol for symbol in symbols if 0 <= symbol < self._id_limit]
        return bytes(known).decode(errors="replace") if self._are_bytes else self._decoder(known)

    def close(self) -> None:
        self._log_continuations(self._mirror.drop_ended(Message(clears_caches=True)))
