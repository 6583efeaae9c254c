"""The guesses that follow a sequence's committed symbols form a tree, with answers at its nodes."""

from typing import Any, NamedTuple

from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.protocols.types import Guess


class Node:
    """One position in the text, reached by the guesses on the path from the root."""

    __slots__ = (
        "answers", "answers_rated", "asked", "children", "failed", "forced", "guess",
        "is_checked", "is_drafted", "is_matched", "is_planned",
    )  # fmt: skip

    def __init__(self, guess: Guess | None = None) -> None:
        self.guess = guess  # This symbol leads from the parent to this node.
        self.children: dict[int, Node] = {}
        self.answers: dict[int, Any] = {}  # Each worker's Top-K for the symbol that comes next.
        self.failed: tuple[int, ...] = ()  # These workers gave NaN here in place of an answer.
        self.asked = 0  # Bit i is set once worker i has been asked about this node.
        self.answers_rated = 0  # The children's chances reflect this many of the answers.
        self.is_checked = False  # The grammar has been asked whether it forces the next symbol.
        self.forced: int | None = None
        self.is_drafted = False  # The draft model has proposed its children.
        self.is_matched = False  # The n-gram search has proposed its child.
        self.is_planned = False  # It was sent to the workers, so its guess counts in the metrics.

    def child(self, guess: Guess) -> Node:
        if guess.token not in self.children:
            self.children[guess.token] = Node(guess)
        return self.children[guess.token]


class TreePosition(NamedTuple):
    path: Tokens  # These guessed symbols lead from the root to the node.
    node: Node
    survival: float = 1.0  # This is the chance that every guess on the path is right.
