"""What rank 0 sends to the OpenAI server while it answers a request."""

from typing import Any, NamedTuple


class Piece(NamedTuple):
    """New text of a streamed choice."""

    choice: int
    kind: str  # This is "content" or "reasoning".
    text: str


class Done(NamedTuple):
    choice: int
    row: dict[str, Any]  # This is the choice's line of generations.jsonl.


Output = Piece | Done
