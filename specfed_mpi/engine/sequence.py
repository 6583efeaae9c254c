"""One sample in flight: its committed symbols, and the tree of guesses after them."""

import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from specfed_mpi.engine.request import DRAFT, Request
from specfed_mpi.engine.tree import Node
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.text.decoding import TextStream
from specfed_mpi.protocols.likelihoods import Likelihoods
from specfed_mpi.protocols.types import Candidates, Guess, Place, PositionAnswers, Verdict


@dataclass(slots=True)
class View:
    """A sequence as one model holds it."""

    prompt: Tokens
    is_admitted: bool = False
    synced: int = 0  # committed symbols that it has been sent


@dataclass(slots=True)
class Position:
    """How a committed symbol came about."""

    symbol: int
    metrics: dict[str, Any]
    guess_source: str
    is_accepted: bool
    draft_position: int
    text_end: int = 0
    likelihoods: Likelihoods | None = None


class Output(NamedTuple):
    text: str
    token_ids: list[int]
    positions: list[Position]


class Sequence:
    """What the scheduler and the workers need of a generation, or of a text to score."""

    def __init__(self, request: Request, sample: int, ends: set[int]) -> None:
        self.request, self.sample, self.ends = request, sample, ends
        self.views = {model: View(tokens) for model, tokens in request.tokens.items()}
        self.workers = {model: view for model, view in self.views.items() if model != DRAFT}
        self.mask = sum(1 << worker for worker in self.workers)
        self.slot = -1
        # These three count tokens of the continuation in a model's cache.
        self.held = 0  # at most, for the committed symbols
        self.room = 0  # that every cache has blocks for
        self.limit = min(request.max_new_tokens, request.context_left)
        self.tokens: list[int] = []  # the committed symbols
        self.characters = ""  # one for each
        self.counted = 0  # tokens of the output so far
        self.root = Node()
        self.undrafted = 0  # committed symbols that the draft has not read
        self.asks, self.is_asking = 1, False  # at the root
        self.accepted_run = 0  # symbols committed in this round
        self.positions: list[Position] = []
        self.error = request.error
        self.finish_reason = "error" if self.error else None
        self.admitted_at, self.first_token_at = 0.0, float("nan")

    def fail(self, reason: str) -> None:
        self.error, self.finish_reason = reason, "error"

    @property
    def reach(self) -> int:
        """How many guesses a model may read."""
        return self.room - self.held

    def news(self, view: View) -> list[int]:
        """The committed symbols that a model has not been sent, and now is."""
        start, view.synced = view.synced, len(self.tokens)
        return self.tokens[start:]

    def forget_models(self) -> None:
        """Once their caches have let it go."""
        self.root, self.undrafted = Node(), len(self.tokens)
        for view in self.views.values():
            view.is_admitted, view.synced = False, 0

    def ballot(self) -> PositionAnswers | None:
        """The first uncommitted position, if every worker has answered for it."""
        root, params = self.root, self.request.params
        if self.finish_reason or self.is_asking or len(root.answers) < len(self.workers):
            return None
        guess = None
        if (child := next(iter(root.children.values()), None)) and child.guess:
            guess = child.guess if child.is_planned else replace(child.guess, source="none")
        place = Place(params.seed, params.prompt, self.sample, len(self.tokens))
        return PositionAnswers(
            params, place, {w: root.answers[w] for w in self.workers}, guess, self.asks
        )

    def widen(self, later: dict[int, Candidates]) -> None:
        """Adds the answers to another ask about the first uncommitted position."""
        self.asks, self.is_asking = self.asks + 1, False
        for worker, answer in later.items():
            self.root.answers[worker] = self.root.answers[worker].joined(answer)

    def commit(self, verdict: Verdict) -> list[Guess]:
        """Adds the verified symbol, and returns what had been guessed there."""
        node, symbol = self.root, verdict.token
        self.root = node.children.get(symbol) or Node()
        planned = (n.guess for n in (self.root, *node.children.values()) if n.is_planned)
        self.tokens.append(symbol)
        self.characters += chr(symbol)
        self.undrafted += not node.is_drafted
        self.asks, self.accepted_run = 1, self.accepted_run + 1
        source, place = (
            (guess.source, self.accepted_run) if (guess := next(planned, None)) else ("none", 0)
        )
        if not self.positions:
            self.first_token_at = time.perf_counter()
        self._write(Position(symbol, verdict.metrics, source, self.root.is_planned, place))
        return [child.guess for child in node.children.values() if child.guess]

    def _write(self, position: Position) -> None:
        """Adds a symbol to the output, and sees whether that ends it."""
        raise NotImplementedError

    def output(self) -> Output:
        raise NotImplementedError


class TokenSequence(Sequence):
    def __init__(self, request: Request, sample: int, ends: set[int], text: TextStream) -> None:
        super().__init__(request, sample, ends)
        self._text = text

    def _write(self, position: Position) -> None:
        token, text, self.held = position.symbol, self._text, len(self.tokens)
        if self.held == 1 and text.adds_nothing(token):  # it spells the healed prompt's end again
            self.limit = min(self.request.max_new_tokens + 1, self.request.context_left)
            text.push(token)
        else:
            if token not in self.ends:
                text.push(token)
            if token in self.ends or text.stopped:
                self.finish_reason = "stop"
            position.text_end = text.length
            self.positions.append(position)
            self.counted += 1
        if self.held == self.limit:
            self.finish_reason = self.finish_reason or "length"

    def output(self) -> Output:
        return Output(self._text.text(), [p.symbol for p in self.positions], self.positions)
