"""Rank 0's part of the OpenAI server: it puts each request in the engine's running batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from itertools import count
from typing import TYPE_CHECKING

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.job.console import Console
from specfed_mpi.job.driving import Task, row_maker
from specfed_mpi.job.notes import notes
from specfed_mpi.job.rows import Row
from specfed_mpi.library.outputs import Done, Output, Piece
from specfed_mpi.library.served_folder import ServedFolder
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.replies.formats import ReplyFormat
from specfed_mpi.replies.parsing import ReplyParser
from specfed_mpi.settings import Settings

if TYPE_CHECKING:  # These import torch.
    from specfed_mpi.engine.deployment import Deployment
    from specfed_mpi.engine.updates import Update
    from specfed_mpi.intake.base import Intake
    from specfed_mpi.sequences.request import Request

_WARM_UP = Prompt(0, "Hello", settings={"samples": 1})


@dataclass(eq=False)
class _Answer:
    """The state of one call to the API, which has an engine's request for each prompt."""

    open_ids: set[int] = field(default_factory=set)
    unsent: list[Output] = field(default_factory=list)
    failure: Exception | None = None


@dataclass(eq=False)
class _Choices:
    """The samples of one of the engine's requests, as choices of an answer."""

    answer: _Answer
    first: int  # The choices are numbered from this.
    reply: ReplyFormat
    parsers: dict[int, ReplyParser] = field(default_factory=dict)  # Each streams one sample.

    def add_text(self, sample: int, text: str) -> None:
        if sample not in self.parsers:
            self.parsers[sample] = ReplyParser(self.reply, sample)
        self._add_pieces(sample, self.parsers[sample].feed(text))

    def finish(self, sample: int, row: Row) -> None:
        if parser := self.parsers.pop(sample, None):
            self._add_pieces(sample, parser.close())
        self.answer.unsent.append(Done(self.first + sample, row))

    def _add_pieces(self, sample: int, pieces: Iterable[tuple[str, str]]) -> None:
        self.answer.unsent += (Piece(self.first + sample, *piece) for piece in pieces)


class Service:
    def __init__(self, settings: Settings, deployment: Deployment, console: Console) -> None:
        self._settings, self._deployment = settings, deployment
        self._engine, self._rows = deployment.load(), row_maker(settings, deployment)
        self._intakes: dict[date, Intake] = {}
        self._open: dict[int, _Choices] = {}  # These are keyed by the request's id.
        self._last_updates: list[Update] | None = None
        self._intake().render(_WARM_UP)  # Settings that no request could use are refused here.
        for note in (*deployment.loading_notes, *notes(settings, deployment, self._intake(), [])):
            console.note(note)
        self._folder = ServedFolder(settings, deployment) if settings.out else None
        # A prompt's index is part of its noise, so requests without a seed draw afresh.
        self._indices = count(self._folder.next_index if self._folder else 0)

    def _intake(self) -> Intake:
        """Chat templates see the date, so each day has a new intake."""
        from specfed_mpi.intake.base import RunSettings

        if (now := datetime.now()).date() not in self._intakes:
            intake = self._deployment.unit.intake(RunSettings(self._settings, now))
            self._intakes = {now.date(): intake}
        return self._intakes[now.date()]

    def _requests(self, prompts: list[Prompt]) -> list[Request]:
        numbered = [replace(prompt, index=next(self._indices)) for prompt in prompts]
        with self._deployment.federation.link.heartbeat.demanding():
            requests = list(self._intake().requests(numbered))
        for request in requests:
            if request.error:
                raise InputError(request.error)
        return requests

    def answer(
        self, prompts: list[Prompt], streams: bool, send: Callable[[list[Output]], None]
    ) -> Task[None]:
        """Sends each step's output. Closing the task, or any sample's failure, aborts the rest."""
        answer = _Answer()
        if self._folder and self._engine.is_idle:
            self._folder.end_pause()
        try:
            for number, request in enumerate(self._requests(prompts)):
                request.streams = streams
                answer.open_ids.add(request_id := self._engine.add(request))
                first = number * len(request.samples)
                self._open[request_id] = _Choices(answer, first, request.reply)
            while answer.open_ids:
                yield from self._step()
                if answer.failure:
                    raise answer.failure
                if answer.unsent:
                    send(answer.unsent)
                    answer.unsent = []
        finally:
            for request_id in answer.open_ids:
                del self._open[request_id]
                self._engine.abort(request_id)

    def _step(self) -> Task[None]:
        """Every task is given the same updates, and the first hands them out for all."""
        try:
            updates = yield self._engine
        except InputError as error:  # A whole step's failure is not the fault of any one client.
            raise JobEnd(str(error)) from None
        if updates is not self._last_updates:
            self._last_updates, answers = updates, [one.answer for one in self._open.values()]
            try:
                self._hand_out(updates)
            except Exception as error:  # The others would wait for ever for a lost update.
                for answer in answers:
                    answer.failure = error

    def _hand_out(self, updates: list[Update]) -> None:
        """Gives each answer its part of a step, and records the step with one write to the disk."""
        from specfed_mpi.engine.rounds import RoundReport
        from specfed_mpi.engine.updates import NewText
        from specfed_mpi.sequences.sequence import Generation

        samples, report = [], None
        for update in updates:
            if isinstance(update, RoundReport):
                report = update
            elif isinstance(update, NewText):
                self._open[update.request_id].add_text(update.sample, update.text)
            elif isinstance(result := update.result, Generation):
                samples.append(self._rows.generated(result))
                (choices := self._open[update.request_id]).finish(result.sample, samples[-1].row)
                if result.error:
                    kind = JobEnd if result.has_bad_logits or update.lacks_a_site else InputError
                    choices.answer.failure = kind(result.error)
                if update.is_last:
                    self._open.pop(update.request_id).answer.open_ids.remove(update.request_id)
        if self._folder:
            self._folder.record(samples, report)

    def close(self) -> None:
        if self._folder:
            self._folder.finish()
