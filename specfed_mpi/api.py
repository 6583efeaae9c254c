"""The library: an ensemble that stays loaded between calls."""

import warnings
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.library import arguments
from specfed_mpi.library.calls import CLOSED, result_of
from specfed_mpi.system.launch import launched_ranks


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A row of generations.jsonl."""

    index: int
    sample: int
    prompt: str | list[dict[str, Any]]
    text: str
    token_ids: list[int] = field(repr=False)
    finish_reason: str
    reference: Any = None
    id: Any = None
    error: str | None = None
    parsed: Any = None
    choice_probabilities: dict[str, float] | None = None
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    took_part: list[int] | None = None
    weights: list[float] | None = None
    sources: list[dict[str, Any]] | None = None
    unsupported: bool = False
    worker_prompts: list[Any] | None = field(default=None, repr=False)
    logprobs: list[dict[str, Any]] | None = field(default=None, repr=False)
    request: dict[str, Any] | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Score(Sample):
    """A scored text, or the likeliest of some choices."""

    logprob: float | None = None
    worker_logprobs: list[float | None] | None = None
    is_greedy: bool | None = None
    windows: int | None = field(default=None, repr=False)
    choices: list[str] | None = field(default=None, repr=False)
    choice_logprobs: list[float | None] | None = None
    choice_worker_logprobs: list[list[float | None]] | None = field(default=None, repr=False)


class _Ranks(Protocol):
    def call(self, method: str, *arguments: Any) -> Generator[str, None, Any]:
        """Runs a method of rank 0's `Session`. Yields its text, and returns its result."""

    def close(self) -> None: ...


def _streamed(call: Generator[str, None, Any]) -> Generator[str, None, Sample]:
    (row,) = yield from call
    if "error" in row:
        raise JobEnd(row["error"])
    return Sample(**row)


class Ensemble:
    """Loads the models once. Keywords are the job's flags, with underscores.

    From plain Python or a notebook it starts its own ranks. Under mpirun or srun it uses those
    ranks: the workers stay inside this constructor, and only rank 0 runs the rest of the script.
    Calls from several threads share one batch.
    """

    def __init__(self, **settings: Any) -> None:
        self._given = arguments.for_ensemble(settings)
        self._ranks: _Ranks | None
        if launched_ranks() > 1:
            from specfed_mpi.library.launched import LaunchedRanks

            self._ranks = LaunchedRanks(self._given)
        else:
            from specfed_mpi.library.spawned import SpawnedRanks

            self._ranks = SpawnedRanks(self._given)

    def _call(self, method: str, *values: Any) -> Generator[str, None, Any]:
        if not (ranks := self._ranks):
            raise JobEnd(CLOSED)
        return ranks.call(method, *values)

    def generate(self, prompts: Any = None, **settings: Any) -> list[Sample]:
        """Returns the samples, in the order of the prompts.

        `prompts` is one text, a list of what a row of a .jsonl file may be, or the Path of a file.
        `settings` are those for sampling and for reading prompts. `out` records a run's folder.
        """
        call = arguments.for_generate(self._given, prompts, settings)
        return [Sample(**row) for row in self._rows(call, counts_on="seed" not in settings)]

    def stream(self, prompt: Any, **settings: Any) -> Generator[str, None, Sample]:
        """Yields one sample's text in pieces, which join to the text that `generate` gives.

        No piece is ever taken back. Closing the generator aborts the sample. If the sample fails,
        the generator raises; otherwise it returns the `Sample`.
        """
        if "out" in settings:
            raise InputError("stream records no folder. Leave out 'out', or call generate.")
        call = arguments.for_generate(self._given, prompt, settings)
        return _streamed(self._call("run", *call, "seed" not in settings, True))

    def score(self, items: Any = None, **settings: Any) -> list[Score]:
        """Returns the log-likelihood of each text, under the ensemble and under each worker.

        `items` are (prompt, text) pairs or plain texts. With `reference_field` or `choices_field`
        they are rows, or the Path of a file.
        """
        call = arguments.for_score(self._given, items, settings)
        return [Score(**row) for row in self._rows(call, counts_on=False)]

    def tokenizers(self) -> list[tuple[Any, int]]:
        """Each worker's tokenizer, and its context in tokens."""
        return list(result_of(self._call("tokenizers")))

    @property
    def unit(self) -> str:
        """What the workers agree on: "token" or "byte"."""
        return str(result_of(self._call("unit")))

    def _rows(self, call: arguments.Call, counts_on: bool) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = result_of(self._call("run", *call, counts_on, False))
        if errors := [row["error"] for row in rows if "error" in row]:
            message = f"{len(errors)} of {len(rows)} samples were not run. {errors[0]}"
            warnings.warn(message, stacklevel=3)
        return rows

    def close(self) -> None:
        """Frees the models' memory."""
        ranks, self._ranks = self._ranks, None
        if ranks:
            ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
