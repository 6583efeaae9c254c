"""What rank 0 sends back to the library, and to the OpenAI server while it answers a request."""

from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """The result of a library call."""

    rows: list[dict[str, Any]]  # These are the lines of generations.jsonl.
    first_index: int  # The input's first prompt has this index.
    schemas: dict[int, dict[str, Any] | None]  # Each prompt's index gives its JSON schema.


class Piece(NamedTuple):
    """New text of a streamed choice."""

    choice: int
    kind: str  # This is "content" or "reasoning".
    text: str


class Done(NamedTuple):
    choice: int
    row: dict[str, Any]  # This is the choice's line of generations.jsonl.


Output = Piece | Done
