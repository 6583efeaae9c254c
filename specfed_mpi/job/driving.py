"""Feeds a selection of prompts to the engine, for the job and the library alike.

Several library calls can share one engine, so none of them may loop over its steps. Each is a
`Task`: a generator that yields the engine when it needs a step, and is sent that step's updates.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.job.console import Console, Progress, show_first_prompt
from specfed_mpi.job.notes import notes
from specfed_mpi.job.rows import RowMaker, SampleRows
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.records import teacher
from specfed_mpi.settings import Settings
from specfed_mpi.system.resources import logit_limits

if TYPE_CHECKING:  # These import torch, which waits until the input has been checked.
    from specfed_mpi.engine.deployment import Deployment
    from specfed_mpi.engine.engine import Engine
    from specfed_mpi.engine.rounds import RoundReport
    from specfed_mpi.engine.updates import Finished, Update
    from specfed_mpi.sequences.request import Request
    from specfed_mpi.sequences.scoring import ScoreRequest

type Task[Result] = Generator[Engine, list[Update], Result]
OnStep = Callable[[list[SampleRows], "RoundReport | None"], None]
# A model is taken to be broken once it has given NaN on this many prompts, and no token at all.
_PROMPTS_OF_A_BROKEN_MODEL = 16


def run_alone[Result](task: Task[Result]) -> Result:
    """Runs a task that has the engine to itself."""
    with closing(task):
        try:
            engine = next(task)
            while True:
                engine = task.send(engine.step())
        except StopIteration as end:
            return cast(Result, end.value)


def row_maker(settings: Settings, deployment: Deployment) -> RowMaker:
    return RowMaker(deployment.unit.describe, len(settings.workers))


def _held_positions(deployment: Deployment) -> int | None:
    """Every rank can hold the logits of this many positions. On bytes it holds them all."""
    if deployment.unit.name != "token":
        return None
    row_bytes = 4 * len(deployment.unit.ids) * max(map(len, deployment.federation.placement))
    return max(logit_limits(is_gpu=False).held // row_bytes, 1)


class Driver:
    def __init__(
        self,
        settings: Settings,
        deployment: Deployment,
        selection: Selection,
        console: Console,
        date: datetime,
        imposed: dict[str, Any] | None = None,
    ) -> None:
        """Tries each shape of prompt on the chat templates, which needs no weights."""
        from specfed_mpi.intake.base import RunSettings

        if settings.teacher_top_k and deployment.unit.name != "token":
            raise InputError(
                "--teacher-top-k needs workers that share a tokenizer, and --unit token, since a "
                "student learns tokens."
            )
        self._settings, self._deployment = settings, deployment
        self._selection, self._console = selection, console
        self._intake = deployment.unit.intake(
            RunSettings(settings, date, imposed, self._keep_alive)
        )
        self._rows = row_maker(settings, deployment)
        self._open: set[int] = set()  # These are the ids of this driver's requests in the engine.
        self._counted: set[int] = set()  # These may still be in a round's report.
        self._nan_errors: dict[int, str] = {}  # These are keyed by the prompt's index.
        self.has_succeeded, self.total = False, selection.samples
        if examples := selection.one_of_each_shape(settings):
            first, *_ = [self._intake.render(prompt) for prompt in examples]
            show_first_prompt(console, first, examples[0].settings.get("stop", settings.stop))
        for note in (*selection.notes, *notes(settings, deployment, self._intake, examples)):
            console.note(note)

    def router_digests(self) -> dict[str, str]:
        """Identifies the routers that the settings or any row name."""
        paths = {self._settings.router, *self._selection.routers}
        return {path: self._intake.router_at(path).digest for path in sorted(filter(None, paths))}

    def _keep_alive(self) -> None:
        federation = self._deployment.federation
        federation.link.heartbeat.progress()
        federation.stop.check()

    def _watched_prompts(self) -> Iterator[Prompt]:
        """A long stretch of finished prompts passes without a round."""
        for prompt in self._selection:
            self._keep_alive()
            yield prompt

    def _student_prompt(self, request: ScoreRequest) -> list[int]:
        """Gives the first worker's tokens of the prompt, unless a site keeps them private."""
        first = request.windows[0].request
        for worker, tokens in sorted(first.tokens.items()):
            encoder = self._intake.encoders[worker]
            if not (encoder.card.is_site and encoder.template and first.is_built_by(worker)):
                return list(tokens)
        return []

    def _score_requests(
        self, prompts: Iterator[Prompt], done: set[tuple[int, int]]
    ) -> Iterator[ScoreRequest]:
        held, top_k = _held_positions(self._deployment), self._settings.teacher_top_k or 0
        for request in self._intake.score_requests(prompts, done):
            if top_k and not request.error and not self._student_prompt(request):
                error = (
                    "Only the sites know their chat templates, so this prompt has no tokens for a "
                    "student. Add --chat off, and write the template into the prompt."
                )
                request = replace(request, texts=[], error=error)
            for window in request.windows:
                window.teacher_top_k = top_k
                # These two ask again about nearly every position.
                if window.top or window.request.params.sampling.is_product:
                    window.symbols_per_round = held
            yield request

    def run(
        self,
        on_step: OnStep,
        done: set[tuple[int, int]],
        on_text: Callable[[str], None] | None = None,
    ) -> Task[None]:
        """Leaves out the samples whose (index, sample) is in `done`.

        `on_text` is given text as it becomes final. Closing the task aborts its requests.
        """
        engine, settings = self._deployment.load(), self._settings
        heartbeat = self._deployment.federation.link.heartbeat
        for note in self._deployment.loading_notes:
            self._console.note(note)
        make = self._score_requests if settings.is_scoring else self._intake.requests
        requests: Iterator[Request | ScoreRequest] = make(self._watched_prompts(), done)
        progress = Progress(self._console, self.total, len(done), settings.max_new_tokens)
        updates: list[Update] = []
        try:
            while True:
                with heartbeat.demanding():
                    self._take(updates, on_step, on_text, progress)
                    while (engine.wants_requests or not self._open) and (
                        new := next(requests, None)
                    ):
                        for part in new.parts:
                            part.streams = bool(on_text)
                        self._open.add(engine.add(new))
                if not self._open:
                    return
                # A request can finish before its round does.
                self._counted = self._open | (self._counted & engine.pipeline.request_ids)
                self._keep_alive()
                updates = yield engine
        finally:
            progress.close()
            for request_id in self._open:
                engine.abort(request_id)

    def _take(
        self,
        updates: list[Update],
        on_step: OnStep,
        on_text: Callable[[str], None] | None,
        progress: Progress,
    ) -> None:
        """Passes on the updates that concern this driver's requests."""
        from specfed_mpi.engine.updates import Finished, NewText

        samples, report = [], None
        for update in updates:
            if isinstance(update, NewText):
                if on_text and update.request_id in self._open:
                    on_text(update.text)
            elif isinstance(update, Finished):
                if update.request_id in self._open:
                    samples.append(self._sample(update))
            else:
                report = update.only(self._counted)
        tokens = report.tokens.total() if report else 0
        self.has_succeeded |= bool(tokens)
        on_step(samples, report)
        progress.advance(len(samples), tokens)
        self.refuse_broken_model(_PROMPTS_OF_A_BROKEN_MODEL)

    def _sample(self, update: Finished) -> SampleRows:
        from specfed_mpi.sequences.scoring import ScoreRequest

        result, rows = update.result, self._rows
        if isinstance(result, ScoreRequest):
            sample = rows.scored(result)
            if (top_k := self._settings.teacher_top_k) and not result.error:
                (text,) = result.texts
                tops = [one.top for one in text.found]
                sample.row["teacher"] = teacher.packed(self._student_prompt(result), tops, top_k)
        else:
            sample = rows.generated(result)
        if update.is_last:
            self._open.remove(update.request_id)
        if result.has_bad_logits and not self.has_succeeded:
            self._nan_errors[sample.row["index"]] = sample.row["error"]
        return sample

    def refuse_broken_model(self, least_prompts: int) -> None:
        if not self.has_succeeded and len(self._nan_errors) >= least_prompts:
            raise JobEnd(f"No prompt has succeeded. {next(iter(self._nan_errors.values()))}")
