"""Grows the sequences' trees of guesses, and says how likely each guess is."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from specfed_mpi.drafting.costs import Chances
from specfed_mpi.drafting.sources import DraftModel, ngram_guess
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.protocols.constrained import as_scores
from specfed_mpi.protocols.exact import leader
from specfed_mpi.protocols.types import Guess
from specfed_mpi.sequences.sequence import Generation
from specfed_mpi.sequences.tree import Node, TreePosition

SequencePosition = tuple[Generation, TreePosition]


class Symbols(NamedTuple):
    """What drafting needs to know of the ensemble's symbols, which are tokens or bytes."""

    members: Container[int]
    per_token: int  # A token has about this many symbols.
    rows_each: float  # A guessed symbol adds about this many rows to a worker's pass.
    ngram_lengths: tuple[int, ...]  # The n-gram search tries these lengths in turn.


@dataclass
class Guesser:
    draft: DraftModel | None
    chances: Chances
    symbols: Symbols

    def chance(self, node: Node) -> float:
        """The chance that a node's guess is right, if its parent's is."""
        guess = node.guess
        return self.chances.of(guess.evidence) if guess and guess.source != "grammar" else 1.0

    def children(self, sequence: Generation, position: TreePosition) -> list[TreePosition]:
        """The positions after this one that a model may read, the likeliest first."""
        path, node, survival = position
        if not node.children or len(path) >= sequence.guess_room:
            return []
        left, children = 1.0, []
        for chance, symbol in sorted((-self.chance(c), s) for s, c in node.children.items()):
            left -= (share := min(-chance, left))
            if symbol not in sequence.end_symbols:
                child = node.children[symbol]
                children.append(TreePosition((*path, symbol), child, survival * share))
        return children

    def likeliest_path(self, sequence: Generation, least: float = 0.0) -> list[TreePosition]:
        """Follows the best guesses from the root while their joint chance is above `least`."""
        path = [TreePosition((), sequence.root)]
        while (children := self.children(sequence, path[-1])) and children[0].survival > least:
            path.append(children[0])
        return path

    def can_draft(self, sequence: Generation, position: TreePosition) -> bool:
        if not self.draft or position.node.is_drafted:
            return False
        return self.draft.can_read(sequence, position.path)

    def adopt_answers(self, sequence: Generation) -> None:
        """Where some workers have answered, their best symbol replaces the earlier guesses."""
        params = sequence.request.params
        places: list[tuple[Tokens, Node]] = [((), sequence.root)]
        while places:
            path, node = places.pop()
            self._add_forced(sequence, path, node)
            if len(node.answers) > node.answers_rated and node.forced is None:
                self._replace_guesses(node, leader(params, as_scores(params, node.answers)))
            places += [((*path, symbol), child) for symbol, child in node.children.items()]

    def _add_forced(self, sequence: Generation, path: Tokens, node: Node) -> None:
        """Adds the symbols that a grammar forces after a node. Such a guess cannot miss."""
        while sequence.guide and not node.is_checked and len(path) <= sequence.guess_room:
            has_ended = path and path[-1] in sequence.end_symbols
            node.is_checked, node.forced = True, None if has_ended else sequence.forced_after(path)
            if (symbol := node.forced) is not None:
                child = node.child(guess := Guess(symbol, "grammar", ("grammar", 0)))
                node.children, node.is_drafted, node.is_matched = {symbol: child}, True, True
                child.guess, path, node = guess, (*path, symbol), child

    def _replace_guesses(self, node: Node, guess: Guess) -> None:
        for child in node.children.values():
            if child.guess and child.guess.source != "worker" and not node.answers_rated:
                self.chances.observe(child.guess.evidence, child.guess.token == guess.token)
        node.answers_rated, node.is_drafted, node.is_matched = len(node.answers), True, True
        node.children = {guess.token: (kept := node.child(guess))}
        if kept.guess:
            kept.guess.evidence = guess.evidence

    def _suggest(self, node: Node, guess: Guess) -> Node:
        """Two sources may guess the same symbol, which then has the better evidence."""
        child = node.child(guess)
        if child.guess is not guess and self.chances.of(guess.evidence) > self.chance(child):
            child.guess = guess
        return child

    def add_ngram_guess(self, sequence: Generation, position: TreePosition) -> None:
        if not position.node.is_matched and len(position.path) < sequence.guess_room:
            position.node.is_matched = True
            guess = ngram_guess(sequence, position.path, self.symbols.ngram_lengths)
            if guess and guess.token in self.symbols.members:
                path, guide = (*position.path, guess.token), sequence.guide
                if not (guide and guide.forbids((*sequence.symbols, *path))):
                    self._add_forced(sequence, path, self._suggest(position.node, guess))

    def add_draft_guesses(self, positions: list[SequencePosition]) -> None:
        """Runs the draft model once."""
        assert self.draft
        runs = self.draft.step([(sequence, position.path) for sequence, position in positions])
        for (sequence, (path, node, _)), run in zip(positions, runs, strict=True):
            node.is_drafted = True
            for guess in run:
                node.is_drafted = True
                path, node = (*path, guess.token), self._suggest(node, guess)
                self._add_forced(sequence, path, node)
