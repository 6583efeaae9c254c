"""Given texts whose likelihood is wanted. Each takes one pass, with no drafts."""

import math
from collections.abc import Container
from dataclasses import dataclass, field

from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.protocols.likelihoods import Likelihoods
from specfed_mpi.sequences.request import Request
from specfed_mpi.sequences.sequence import Sequence


@dataclass(eq=False)
class Window:
    """As much of a text as fits the context. Its request's prompt is what precedes it."""

    request: Request
    symbols: list[int]
    cached_tokens: int  # The symbols take at most this many tokens in any model's cache.
    output_tokens: int  # They are this many of the first worker's tokens.
    found: list[Likelihoods] = field(default_factory=list)
    teacher_top_k: int = 0
    # With this limit, a round reads at most so many symbols of all the windows that have it.
    symbols_per_round: int | None = None

    @property
    def top(self) -> int:
        """This many of the ensemble's likeliest symbols are wanted at each position."""
        return max(self.request.logprobs or 0, self.teacher_top_k)

    @property
    def is_greedy(self) -> bool:
        pairs = zip(self.symbols, self.found, strict=True)
        return all(found.top and found.top[0][0] == symbol for symbol, found in pairs)


@dataclass(eq=False)
class Text:
    content: str
    token_ids: list[int]
    windows: list[Window]

    @property
    def symbols(self) -> list[int]:
        return [symbol for window in self.windows for symbol in window.symbols]

    @property
    def found(self) -> list[Likelihoods]:
        return [one for window in self.windows for one in window.found]

    @property
    def logprob(self) -> float:
        return math.fsum(one.logprob for one in self.found)

    @property
    def worker_logprobs(self) -> list[float | None]:
        columns = zip(*(one.workers for one in self.found), strict=True)
        return [None if None in column else math.fsum(column) for column in columns]


@dataclass(eq=False)
class ScoreRequest:
    """The texts behind one row of the output: a reference, or all of a prompt's choices."""

    prompt: Prompt
    sample: int
    texts: list[Text] = field(default_factory=list)
    error: str | None = None
    has_bad_logits: bool = False
    began: float = 0.0

    @property
    def windows(self) -> list[Window]:
        return [window for text in self.texts for window in text.windows]

    @property
    def parts(self) -> list[Request]:
        """The distinct requests that its windows are made from."""
        return list(dict.fromkeys(window.request for window in self.windows))

    @property
    def needed_rooms(self) -> list[tuple[Request, int]]:
        return [(window.request, window.cached_tokens) for window in self.windows]

    def windows_to_run(self, request_id: int) -> list[Window]:
        """A request that cannot run has one empty window, which carries its error."""
        if self.error:
            return [Window(Request(self.prompt, [], error=self.error, id=request_id), [], 0, 0)]
        return self.windows

    def take_outcome(self, sequence: Sequence) -> None:
        """Notes how the sequence of one of its windows ended."""
        self.error, self.began = self.error or sequence.error, self.began or sequence.admitted_at
        self.has_bad_logits |= sequence.has_bad_logits


class WindowSequence(Sequence):
    """A window in the batch. Its text is known, so it needs all of its cache blocks at once."""

    def __init__(self, window: Window, sample: int) -> None:
        super().__init__(window.request, sample)
        self.window = window
        self.cached_tokens, self.token_limit = window.cached_tokens, window.cached_tokens + 1
        self.piece = window.symbols  # The current round reads these of the window's symbols.
        self._piece_start = 0
        self._found: dict[int, Likelihoods] = {}

    def choose_piece(self, most: int) -> int:
        """Takes the symbols that follow those whose likelihoods are known. Returns their number."""
        self._piece_start = start = len(self._found)
        self.piece = self.window.symbols[start : start + most]
        return len(self.piece)

    def evict(self) -> None:
        """The workers have lost the earlier pieces, so the window starts again."""
        super().evict()
        self._found.clear()

    def keep_likelihoods(self, position: int, found: Likelihoods) -> None:
        """`position` counts from the start of the current piece."""
        self._found[self._piece_start + position] = found
        if len(self._found) == len(self.window.symbols):
            self.window.found = [self._found[number] for number in range(len(self._found))]
            self.finish_reason = self.finish_reason or "stop"


def with_pieces(ready: list[Sequence], busy: Container[Sequence]) -> list[Sequence]:
    """Shares out the next round among the windows, and leaves out those that get no part of it.

    Further questions about a piece are cheap only while the workers still hold its logits.
    """
    kept, taken = [], 0
    for sequence in ready:
        if (
            isinstance(sequence, WindowSequence)
            and (limit := sequence.window.symbols_per_round)
            and sequence not in busy
        ):
            if taken >= limit:
                continue
            taken += sequence.choose_piece(limit - taken)
        kept.append(sequence)
    return kept
