"""What the library's calls return."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel

from specfed_mpi.library.sources import Source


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

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        return cls(**row)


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
    teacher: dict[str, Any] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        from specfed_mpi.records.teacher import arrays  # This imports numpy.

        return super().from_row(row | {"teacher": arrays(row) if "teacher" in row else None})


class Results[Kind: Sample](list[Kind]):
    """A call's results. As a table, each has the columns of the input row that it came from."""

    def __init__(
        self, results: Iterable[Kind] = (), source: Source | None = None, first_index: int = 0
    ) -> None:
        super().__init__(results)
        self._source, self._first_index = source or Source(), first_index

    def _columns(self) -> dict[str, list[Any]]:
        """A key that no result has gets no column, and a teacher's arrays get one each."""
        rows = [dict(vars(result)) for result in self]
        for row in rows:
            row |= row.pop("teacher", None) or {}
            row["unsupported"] = row["unsupported"] or None
            if isinstance(row["parsed"], BaseModel):
                row["parsed"] = row["parsed"].model_dump(mode="json")
        names = dict.fromkeys(name for row in rows for name in row if row[name] is not None)
        columns = {name: [row.get(name) for row in rows] for name in names}
        if "unsupported" in columns:
            columns["unsupported"] = [result.unsupported for result in self]
        return columns

    def _positions(self) -> list[int]:
        return [result.index - self._first_index for result in self]

    def to_pandas(self) -> Any:
        """Returns a `pandas.DataFrame` with a row for each result."""
        from specfed_mpi.library.tables import data_frame

        return data_frame(self._source.read(), self._positions(), self._columns())

    def to_dataset(self) -> Any:
        """Returns a `datasets.Dataset` with a row for each result."""
        from specfed_mpi.library.tables import data_set

        return data_set(self._source.read(), self._positions(), self._columns())
