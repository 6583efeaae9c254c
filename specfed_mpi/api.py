"""The library: an ensemble that stays loaded between calls."""

import warnings
from collections.abc import Generator
from typing import Any, Self

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.library import arguments
from specfed_mpi.library.calls import CLOSED, result_of
from specfed_mpi.library.outputs import Outcome
from specfed_mpi.library.ranks import Ranks, start_ranks
from specfed_mpi.library.results import Results, Sample, Score
from specfed_mpi.library.schemas import Models, with_instance

__all__ = ["Ensemble", "Results", "Sample", "Score"]


class Ensemble:
    """Loads the models once. Keywords are the job's flags, with underscores.

    From plain Python or a notebook it starts its own ranks. Under mpirun or srun it uses those
    ranks: the workers stay inside this constructor, and only rank 0 runs the rest of the script.
    Calls from several threads share one batch.
    """

    def __init__(self, **settings: Any) -> None:
        self._models: Models = {}
        self._given = arguments.for_ensemble(settings, self._models)
        self._ranks: Ranks | None = start_ranks(self._given)

    def _call(self, method: str, *values: Any) -> Generator[str, None, Any]:
        if not (ranks := self._ranks):
            raise JobEnd(CLOSED)
        return ranks.call(method, *values)

    def generate(self, prompts: Any = None, **settings: Any) -> Results[Sample]:
        """Returns the samples, in the order of the prompts.

        `prompts` is one text, a list of what a row of a .jsonl file may be, or the Path of a file.
        `settings` are those for sampling and for reading prompts. `out` records a run's folder.
        """
        call = arguments.for_generate(self._given, prompts, settings)
        return self._results(Sample, call, counts_on="seed" not in settings)

    def stream(self, prompt: Any, **settings: Any) -> Generator[str, None, Sample]:
        """Yields one sample's text in pieces, which join to the text that `generate` gives.

        No piece is ever taken back. Closing the generator aborts the sample. If the sample fails,
        the generator raises; otherwise it returns the `Sample`.
        """
        if "out" in settings:
            raise InputError("stream records no folder. Leave out 'out', or call generate.")
        call = arguments.for_generate(self._given, prompt, settings)
        pieces = self._call("run", call.rows, call.given, "seed" not in settings, True)
        return self._streamed(call, pieces)

    def _streamed(
        self, call: arguments.Call, pieces: Generator[str, None, Outcome]
    ) -> Generator[str, None, Sample]:
        (row,) = self._rows(call, (yield from pieces))
        if "error" in row:
            raise JobEnd(row["error"])
        return Sample.from_row(row)

    def score(self, items: Any = None, **settings: Any) -> Results[Score]:
        """Returns the log-likelihood of each text, under the ensemble and under each worker.

        `items` are (prompt, text) pairs or plain texts. With `reference_field` or `choices_field`
        they are rows, or the Path of a file.
        """
        call = arguments.for_score(self._given, items, settings)
        return self._results(Score, call, counts_on=False)

    def tokenizers(self) -> list[tuple[Any, int]]:
        """Each worker's tokenizer, and its context in tokens."""
        return list(result_of(self._call("tokenizers")))

    @property
    def unit(self) -> str:
        """What the workers agree on: "token" or "byte"."""
        return str(result_of(self._call("unit")))

    def _rows(self, call: arguments.Call, outcome: Outcome) -> list[dict[str, Any]]:
        models, schemas = self._models | call.models, outcome.schemas
        return [with_instance(row, schemas.get(row["index"]), models) for row in outcome.rows]

    def _results[Kind: Sample](
        self, kind: type[Kind], call: arguments.Call, counts_on: bool
    ) -> Results[Kind]:
        outcome = result_of(self._call("run", call.rows, call.given, counts_on, False))
        rows = self._rows(call, outcome)
        if errors := [row["error"] for row in rows if "error" in row]:
            message = f"{len(errors)} of {len(rows)} samples were not run. {errors[0]}"
            warnings.warn(message, stacklevel=3)
        return Results(map(kind.from_row, rows), call.source, outcome.first_index)

    def close(self) -> None:
        """Frees the models' memory."""
        ranks, self._ranks = self._ranks, None
        if ranks:
            ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
