"""Rank 0's part of the OpenAI server: it puts each request in the engine's running batch."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date, datetime
from itertools import count
from typing import TYPE_CHECKING

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.job.console import Console
from specfed_mpi.job.driving import Task, row_maker
from specfed_mpi.job.notes import notes
from specfed_mpi.library.outputs import Done, Output, Piece
from specfed_mpi.library.served_folder import ServedFolder
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.settings import Settings

if TYPE_CHECKING:  # These import torch.
    from specfed_mpi.engine.deployment import Deployment
    from specfed_mpi.engine.updates import Update
    from specfed_mpi.intake.base import Intake
    from specfed_mpi.sequences.request import Request

_WARM_UP = Prompt(0, "Hello", settings={"samples": 1})


class Service:
    def __init__(self, settings: Settings, deployment: "Deployment", console: Console) -> None:
        self._settings, self._deployment = settings, deployment
        self._engine, self._rows = deployment.load(), row_maker(settings, deployment)
        self._intakes: dict[date, Intake] = {}
        self._intake().render(_WARM_UP)  # Settings that no request could use are refused here.
        for note in (*deployment.loading_notes, *notes(settings, deployment, self._intake(), [])):
            console.note(note)
        self._folder = ServedFolder(settings, deployment) if settings.out else None
        # A prompt's index is part of its noise, so requests without a seed draw afresh.
        self._indices = count(self._folder.next_index if self._folder else 0)

    def _intake(self) -> "Intake":
        """Chat templates see the date, so each day has a new intake."""
        from specfed_mpi.intake.base import RunSettings

        if (now := datetime.now()).date() not in self._intakes:
            intake = self._deployment.unit.intake(RunSettings(self._settings, now))
            self._intakes = {now.date(): intake}
        return self._intakes[now.date()]

    def _requests(self, prompts: list[Prompt]) -> "list[Request]":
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
        first_choices: dict[int, int] = {}  # Each open request's samples are numbered from this.
        try:
            for number, request in enumerate(self._requests(prompts)):
                request.streams = streams
                first_choices[self._engine.add(request)] = number * len(request.samples)
            while first_choices:
                if outputs := self._outputs((yield self._engine), first_choices):
                    send(outputs)
        finally:
            for request_id in first_choices:
                self._engine.abort(request_id)

    def _outputs(self, updates: "list[Update]", first_choices: dict[int, int]) -> list[Output]:
        from specfed_mpi.engine.rounds import RoundReport
        from specfed_mpi.engine.updates import NewText
        from specfed_mpi.sequences.sequence import Generation

        outputs, samples, failure, report = list[Output](), [], None, None
        for update in updates:
            if isinstance(update, RoundReport):
                report = update
            elif (first := first_choices.get(update.request_id)) is None:
                continue
            elif isinstance(update, NewText):
                outputs.append(Piece(first + update.sample, "content", update.text))
            elif isinstance(result := update.result, Generation):
                samples.append(self._rows.generated(result))
                outputs.append(Done(first + result.sample, samples[-1].row))
                if result.error:
                    failure = (JobEnd if result.has_bad_logits else InputError)(result.error)
                if update.is_last:
                    del first_choices[update.request_id]
        if self._folder:
            self._folder.record(samples, report)
        if failure:
            raise failure
        return outputs

    def close(self) -> None:
        if self._folder:
            self._folder.finish()
