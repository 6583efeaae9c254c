"""One sample in flight: its committed tokens, the guesses after them, and the workers' answers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from specfed_mpi.models.runner import Feed
from specfed_mpi.models.text import TextStream
from specfed_mpi.prompts.columns import Prompt
from specfed_mpi.protocols.types import Place
from specfed_mpi.records.schema import SOURCES

Evidence = tuple[str, int]  # who vouches for a guess, and how strongly


@dataclass
class Guess:
    token: int
    source: str
    evidence: Evidence
    distribution: torch.Tensor | None = None  # q, under the paper's protocols


@dataclass
class View:
    """A sequence as one model holds it."""

    prompt: list[int]
    is_admitted: bool = False
    synced: int = 0  # tokens of the continuation that the model has, and that still stand
    answers: list[Any] = field(default_factory=list)  # from the first uncommitted position on


@dataclass(eq=False)
class Sequence:
    prompt: Prompt
    sample: int
    workers: list[View]
    draft: View | None
    limit: int
    end_tokens: set[int]
    text: TextStream
    slot: int = -1
    tokens: list[int] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    finish_reason: str | None = None
    accepted_run: int = 0  # drafted tokens accepted in a row in this round
    positions: list[dict[str, Any]] = field(default_factory=list)
    admitted_at: float = 0.0
    first_token_at: float = float("nan")

    @property
    def views(self) -> list[View]:
        return [*self.workers, self.draft] if self.draft else self.workers

    @cached_property
    def prompt_characters(self) -> str:
        return "".join(map(chr, self.workers[0].prompt))

    def place(self, depth: int = 0) -> Place:
        return Place(self.prompt.index, self.sample, len(self.tokens) + depth)

    @property
    def _guesses_an_end(self) -> bool:
        return bool(self.guesses) and self.guesses[-1].token in self.end_tokens

    @property
    def depth(self) -> int:
        """Guesses that a model may read, which an end token never is."""
        return len(self.guesses) - self._guesses_an_end

    @property
    def can_guess(self) -> bool:
        """The last position needs no guess, since nothing is scored after it."""
        return not self._guesses_an_end and len(self.tokens) + len(self.guesses) + 1 < self.limit

    def continuation(self, start: int = 0) -> list[int]:
        guessed = self.guesses[max(start - len(self.tokens), 0) : self.depth]
        return self.tokens[start:] + [guess.token for guess in guessed]

    def backlog(self, view: View) -> int:
        """Tokens that the model has yet to read."""
        unread_prompt = 0 if view.is_admitted else len(view.prompt)
        return unread_prompt + len(self.tokens) + self.depth - view.synced

    def feed(self, view: View, depth: int, wanted: int) -> Feed:
        """What brings a model up to the first `depth` guesses."""
        end = len(self.tokens) + depth
        keep, view.synced = min(view.synced, end), end
        return Feed(self.slot, keep, self.continuation(keep)[: end - keep], wanted)

    def drop_guesses(self, keep: int) -> None:
        del self.guesses[keep:]
        for view in self.views:
            view.synced = min(view.synced, len(self.tokens) + keep)
            del view.answers[keep + 1 :]

    @property
    def is_answered(self) -> bool:
        return not self.finish_reason and all(view.answers for view in self.workers)

    def commit(self, token: int, metrics: dict[str, Any]) -> Guess | None:
        """Adds the verified token, and returns what had been guessed there."""
        guess = self.guesses[0] if self.guesses else None
        accepted = guess is not None and guess.token == token
        if not accepted:
            self.drop_guesses(0)
        del self.guesses[:1]
        for view in self.workers:
            del view.answers[0]
        self.tokens.append(token)
        if token not in self.end_tokens:
            self.text.push(token)
        if token in self.end_tokens or self.text.stopped:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.limit:
            self.finish_reason = "length"
        self.accepted_run += 1
        self.positions.append(
            metrics
            | {
                "index": self.prompt.index,
                "sample": self.sample,
                "position": len(self.tokens) - 1,
                "token": token,
                "text_end": self.text.length,
                "from_draft": accepted,
                "source": SOURCES.index(guess.source if guess else "none"),
                "draft_position": self.accepted_run if guess else 0,
            }
        )
        return guess
