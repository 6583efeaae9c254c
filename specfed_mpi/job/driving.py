"""Runs an engine over a selection of prompts, for the job and the library alike."""

from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import datetime
from typing import TYPE_CHECKING

from specfed_mpi.job.console import Console, Progress, show_first_prompt
from specfed_mpi.job.notes import notes
from specfed_mpi.prompts.layout import Prompt
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.settings import Settings

if TYPE_CHECKING:
    from specfed_mpi.engine.deployment import Deployment
    from specfed_mpi.engine.engine import Step


class Driver:
    def __init__(
        self,
        settings: Settings,
        deployment: "Deployment",
        selection: Selection,
        console: Console,
        date: datetime,
    ) -> None:
        """Tries each shape of prompt on the chat templates, which needs no weights."""
        self._settings, self._deployment = settings, deployment
        self._selection, self._console = selection, console
        self._intake = deployment.intake(settings, date)
        self.total = selection.count_samples(settings.samples)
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

    def run(self, on_step: Callable[["Step"], None], done: set[tuple[int, int]]) -> None:
        """done: (index, sample) of those to leave out. Whatever happens, the engine ends idle."""
        engine, federation = self._deployment.engine, self._deployment.federation
        progress = Progress(self._console, self.total, len(done), self._settings.max_new_tokens)
        engine.add(self._intake.requests(self._watched_prompts(), done))
        try:
            with closing(progress), federation.link.heartbeat.demanding():
                while not engine.is_idle:
                    federation.stop.check()
                    on_step(step := engine.step())
                    tokens = step.round.committed_tokens if step.round else 0
                    progress.advance(len(step.finished), tokens)
        except BaseException:
            engine.cancel()
            raise
