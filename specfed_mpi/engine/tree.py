"""What is guessed after a sequence's committed symbols: a tree, with answers by node."""

from typing import Any, NamedTuple

from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.protocols.types import Guess


class Node:
    """A position."""

    __slots__ = (
        "answers", "asked", "children", "guess", "heard", "is_drafted", "is_matched", "is_planned",
    )  # fmt: skip

    def __init__(self, guess: Guess | None = None) -> None:
        self.guess = guess  # the symbol that leads here
        self.children: dict[int, Node] = {}
        self.answers: dict[int, Any] = {}  # by worker
        self.asked = 0  # a bit for each worker that has answered, or is about to
        self.heard = 0  # answers by which the children have been rated
        self.is_drafted = self.is_matched = False  # the draft, and the n-grams, have had their say
        self.is_planned = False  # its guess counts as drafted

    def child(self, guess: Guess) -> "Node":
        if guess.token not in self.children:
            self.children[guess.token] = Node(guess)
        return self.children[guess.token]


class Spot(NamedTuple):
    path: Tokens  # from the root
    node: Node
    survival: float = 1.0  # the chance that the text comes this way
