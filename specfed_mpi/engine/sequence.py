"""One sample in flight: its committed tokens, the guesses after them, and the workers' answers."""

import time
from dataclasses import dataclass, field
from typing import Any

from specfed_mpi.engine.request import DRAFT, Request
from specfed_mpi.models.cache import Tokens
from specfed_mpi.models.text import TextStream
from specfed_mpi.protocols.likelihoods import Likelihoods
from specfed_mpi.protocols.types import Ballot, Candidates, Guess, Place, Verdict


@dataclass(slots=True)
class View:
    """A sequence as one model holds it."""

    prompt: Tokens
    is_admitted: bool = False
    synced: int = 0  # tokens of the continuation that the model has, and that still stand
    answers: list[Any] = field(default_factory=list)  # from the first uncommitted position on


@dataclass(slots=True)
class Position:
    """How a committed token came about."""

    metrics: dict[str, Any]
    text_end: int
    guess_source: str
    is_accepted: bool
    draft_position: int
    likelihoods: Likelihoods | None = None


class Sequence:
    def __init__(self, request: Request, sample: int, ends: set[int], text: TextStream) -> None:
        self.request, self.sample, self.text, self._ends = request, sample, text, ends
        self.views = {model: View(tokens) for model, tokens in request.tokens.items()}
        self.workers = {model: view for model, view in self.views.items() if model != DRAFT}
        self.slot = -1
        self.room = 0  # tokens of the continuation that every model's cache has blocks for
        self.tokens: list[int] = []
        self.characters = ""  # one for each token
        self.respelled = 0  # 1 if the first token only spells the healed prompt's end again
        self.limit = min(request.max_new_tokens, request.context_left)
        self.guesses: list[Guess] = []
        self.outlook: Guess | None = None  # the draft's view after the guesses, for an audit
        self.asks = 1  # at the first uncommitted position
        self.accepted_run = 0  # tokens committed in this round
        self.positions: list[Position] = []
        self.error = request.error
        self.finish_reason = "error" if self.error else None
        self.admitted_at, self.first_token_at = 0.0, float("nan")

    def fail(self, reason: str) -> None:
        self.error, self.finish_reason = reason, "error"

    @property
    def _guesses_an_end(self) -> bool:
        return bool(self.guesses) and self.guesses[-1].token in self._ends

    @property
    def depth(self) -> int:
        """Guesses that a model may read, which an end token never is."""
        return len(self.guesses) - self._guesses_an_end

    @property
    def can_guess(self) -> bool:
        return len(self.tokens) + len(self.guesses) < self.room and not self._guesses_an_end

    def continuation(self, start: int, depth: int) -> list[int]:
        guessed = self.guesses[max(start - len(self.tokens), 0) : depth]
        return self.tokens[start:] + [guess.token for guess in guessed]

    def backlog(self, view: View) -> int:
        """Tokens that the model has yet to read."""
        unread_prompt = 0 if view.is_admitted else len(view.prompt)
        return unread_prompt + len(self.tokens) + self.depth - view.synced

    def introduce(self, view: View) -> bool:
        """Whether the model is new to this sequence, and so must be sent the committed tokens."""
        if view.is_admitted:
            return False
        view.is_admitted, view.synced = True, len(self.tokens)
        return True

    def sync(self, view: View, depth: int) -> int:
        """Notes that a model is sent `depth` guesses. Returns how many tokens it keeps."""
        end = len(self.tokens) + depth
        keep, view.synced = min(view.synced, end), end
        return keep

    def drop_guesses(self, keep: int) -> None:
        del self.guesses[keep:]
        self.outlook, standing = None, len(self.tokens) + keep
        for view in self.views.values():
            view.synced = min(view.synced, standing)
            del view.answers[keep + 1 :]

    def forget_models(self) -> None:
        """Once their caches have let it go."""
        self.drop_guesses(0)
        for view in self.views.values():
            view.is_admitted, view.synced, view.answers = False, 0, []

    def ballot(self) -> Ballot | None:
        """The first uncommitted position, if every worker has answered for it."""
        answers = {worker: v.answers[0] for worker, v in self.workers.items() if v.answers}
        if self.finish_reason or len(answers) < len(self.workers):
            return None
        terms, guess = self.request.terms, self.guesses[0] if self.guesses else self.outlook
        place = Place(terms.seed, terms.prompt, self.sample, len(self.tokens))
        return Ballot(terms, place, answers, guess, self.asks)

    def widen(self, later: dict[int, Candidates]) -> None:
        """Adds the answers to another ask about the first uncommitted position."""
        self.asks += 1
        for worker, answer in later.items():
            answers = self.workers[worker].answers
            answers[0] = answers[0].joined(answer)

    def commit(self, verdict: Verdict) -> Guess | None:
        """Adds the verified token, and returns what had been guessed there."""
        token, guess = verdict.token, self.guesses[0] if self.guesses else None
        is_accepted = guess is not None and guess.token == token
        if is_accepted:
            del self.guesses[0]
        elif guess or self.outlook:
            self.drop_guesses(0)
        for view in self.workers.values():
            del view.answers[0]
        self.tokens.append(token)
        self.characters += chr(token)
        self.asks, self.accepted_run = 1, self.accepted_run + 1
        if len(self.tokens) == 1 and self.text.adds_nothing(token):
            self.respelled = 1
            self.limit = min(self.request.max_new_tokens + 1, self.request.context_left)
            self.text.push(token)
        else:
            if not self.positions:
                self.first_token_at = time.perf_counter()
            if token not in self._ends:
                self.text.push(token)
            if token in self._ends or self.text.stopped:
                self.finish_reason = "stop"
            source, place = (guess.source, self.accepted_run) if guess else ("none", 0)
            self.positions.append(
                Position(verdict.metrics, self.text.length, source, is_accepted, place)
            )
        if len(self.tokens) == self.limit:
            self.finish_reason = self.finish_reason or "length"
        return guess
