"""Runs an engine over a selection of prompts, for the job and the library alike."""

from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from specfed_mpi.job.console import Console, Progress, show_first_prompt
from specfed_mpi.job.notes import notes
from specfed_mpi.job.rows import Finished, RowMaker
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.settings import Settings

if TYPE_CHECKING:
    from specfed_mpi.engine.deployment import Deployment
    from specfed_mpi.engine.stepping import RoundReport, Stepper

Result = TypeVar("Result")
OnStep = Callable[[list[Finished], "RoundReport | None"], None]


class Driver:
    def __init__(
        self,
        settings: Settings,
        deployment: "Deployment",
        selection: Selection,
        console: Console,
        date: datetime,
        imposed: dict[str, Any] | None = None,
    ) -> None:
        """Tries each shape of prompt on the chat templates, which needs no weights."""
        self._settings, self._deployment = settings, deployment
        self._selection, self._console = selection, console
        self._intake = deployment.intake(settings, date, imposed)
        self.total = selection.samples
        if examples := selection.one_of_each_shape(settings):
            first, *_ = [self._intake.render(prompt) for prompt in examples]
            show_first_prompt(console, first, examples[0].settings.get("stop", settings.stop))
        for note in (*selection.notes, *notes(settings, deployment, self._intake, examples)):
            console.note(note)

    def _watched_prompts(self) -> Iterator[Prompt]:
        """A long stretch of finished prompts passes without a round."""
        federation = self._deployment.federation
        for prompt in self._selection:
            federation.link.heartbeat.progress()
            federation.stop.check()
            yield prompt

    def run(self, on_step: OnStep, done: set[tuple[int, int]]) -> None:
        """done: (index, sample) of those to leave out. Whatever happens, the engine ends idle."""
        from specfed_mpi.engine.score_intake import ScoreIntake

        deployment, prompts = self._deployment, self._watched_prompts()
        for note in deployment.loading_notes:
            self._console.note(note)
        rows = RowMaker(deployment.unit.describe, len(self._settings.workers))
        progress = Progress(self._console, self.total, len(done), self._settings.max_new_tokens)
        with closing(progress), deployment.federation.link.heartbeat.demanding():
            if self._settings.is_scoring:
                deployment.scoring_engine.add(
                    ScoreIntake(self._intake).score_requests(prompts, done)
                )
                self._drain(deployment.scoring_engine, rows.scored, on_step, progress)
            else:
                deployment.engine.add(self._intake.requests(prompts, done))
                self._drain(deployment.engine, rows.generated, on_step, progress)

    def _drain(
        self,
        engine: "Stepper[Any, Result]",
        finish: Callable[[Result], Finished],
        on_step: OnStep,
        progress: Progress,
    ) -> None:
        try:
            while not engine.is_idle:
                self._deployment.federation.stop.check()
                step = engine.step()
                on_step(list(map(finish, step.finished)), step.round)
                progress.advance(
                    len(step.finished), step.round.committed_tokens if step.round else 0
                )
        except BaseException:
            engine.cancel()
            raise
