"""Keeps each worker's own guesses between that worker and the server.

A site must not be shown what another worker would write, which may quote a private passage or
private training data. Workers that write on also need this, as each has a tree of its own paths.
"""

from specfed_mpi.drafting.guesser import Guesser
from specfed_mpi.protocols.types import Guess
from specfed_mpi.sequences.sequence import Generation
from specfed_mpi.sequences.tree import Node, TreePosition


def _is_a_workers(node: Node) -> bool:
    return node.guess is not None and node.guess.source == "worker"


class SeparateGuesser(Guesser):
    """Follows only the guesses of the draft, of repeats and of a grammar.

    A worker's nodes stay in the tree with their answers, so a commit can still pass through them.
    """

    def chance(self, node: Node) -> float:
        """A worker's guess counts for nothing, so another source that makes it takes it over."""
        return 0.0 if _is_a_workers(node) else super().chance(node)

    def children(self, sequence: Generation, position: TreePosition) -> list[TreePosition]:
        return [one for one in super().children(sequence, position) if not _is_a_workers(one.node)]

    def _replace_guesses(self, node: Node, guess: Guess) -> None:
        """A worker's answer changes no guess."""
