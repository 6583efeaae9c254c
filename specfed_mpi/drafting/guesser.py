"""Grows the sequences' trees of guesses, and rates their nodes."""

from dataclasses import dataclass

from specfed_mpi.drafting.costs import Chances
from specfed_mpi.drafting.sources import DraftModel, ngram_guess
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.tree import Node, Spot
from specfed_mpi.engine.units import Unit
from specfed_mpi.protocols.exact import leaders
from specfed_mpi.protocols.types import Guess

Place = tuple[Sequence, Spot]


@dataclass
class Guesser:
    draft: DraftModel | None
    chances: Chances
    unit: Unit

    def chance(self, node: Node) -> float:
        return self.chances.of(node.guess.evidence) if node.guess else 1.0

    def _suggest(self, node: Node, guess: Guess) -> Node:
        child = node.child(guess)
        if child.guess is not guess and self.chances.of(guess.evidence) > self.chance(child):
            child.guess = guess
        return child

    def _revise(self, sequence: Sequence, node: Node) -> None:
        """The workers that have answered know better than any other source."""
        guesses, earlier = leaders(sequence.request.params, node.answers), node.children
        for child in earlier.values():
            if child.guess and child.guess.source != "worker" and not node.heard:
                self.chances.observe(child.guess.evidence, child.guess.token == guesses[0].token)
        node.heard, node.is_drafted, node.is_matched = len(node.answers), True, True
        node.children = {guess.token: earlier.get(guess.token) or Node(guess) for guess in guesses}
        for guess in guesses:
            if own := node.children[guess.token].guess:
                own.evidence = guess.evidence

    def below(self, sequence: Sequence, spot: Spot) -> list[Spot]:
        """The children that a model may read, the likeliest first."""
        path, node, survival = spot
        if len(node.answers) > node.heard:
            self._revise(sequence, node)
        if not node.children or len(path) >= sequence.reach:
            return []
        left, spots = 1.0, []
        for chance, symbol in sorted((-self.chance(c), s) for s, c in node.children.items()):
            left -= (share := min(-chance, left))
            if symbol not in sequence.ends:
                spots.append(Spot((*path, symbol), node.children[symbol], survival * share))
        return spots

    def likeliest_way(self, sequence: Sequence, least: float = 0.0) -> list[Spot]:
        way = [Spot((), sequence.root)]
        while (below := self.below(sequence, way[-1])) and below[0].survival > least:
            way.append(below[0])
        return way

    def match(self, sequence: Sequence, spot: Spot) -> None:
        if not spot.node.is_matched and len(spot.path) < sequence.reach:
            spot.node.is_matched = True
            guess = ngram_guess(sequence, spot.path, self.unit.ngram_lengths)
            if guess and guess.token in self.unit.members:
                self._suggest(spot.node, guess)

    def can_draft(self, sequence: Sequence, spot: Spot) -> bool:
        is_open = self.draft and not spot.node.is_drafted
        return bool(is_open and self.draft and self.draft.can_read(sequence, spot.path))

    def step_draft(self, places: list[Place], with_rivals: bool) -> None:
        assert self.draft
        runs = self.draft.step([(sequence, spot.path) for sequence, spot in places])
        for (_, (_, node, _)), run in zip(places, runs, strict=True):
            node.is_drafted = True
            for best, *rivals in run:
                node.is_drafted, child = True, self._suggest(node, best)
                for rival in rivals if with_rivals else ():
                    self._suggest(node, rival)
                node = child
