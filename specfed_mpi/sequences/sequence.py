"""One sample in flight: its committed symbols, and the tree of guesses after them.

A symbol is a token id, or a byte where the workers' tokenizers differ.
"""

import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from specfed_mpi.grammars.guide import Guide
from specfed_mpi.grammars.lark import short_reason
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.text.decoding import TextStream
from specfed_mpi.protocols.likelihoods import Likelihoods
from specfed_mpi.protocols.types import Candidates, Guess, NoiseKey, PositionAnswers, Verdict
from specfed_mpi.sequences.request import DRAFT, Request
from specfed_mpi.sequences.tree import Node, TreePosition


@dataclass(slots=True)
class ModelState:
    """How much of a sequence one model has been told."""

    prompt_length: int
    is_admitted: bool = False  # The model has been sent the prompt.
    is_reading_prompt: bool = False  # The prompt is long, and more of its pieces remain.
    symbols_sent: int = 0


@dataclass(slots=True)
class Position:
    """A committed symbol, with the record of how it came about."""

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
    """A place in the batch, which holds either a generation or a given text to score."""

    def __init__(self, request: Request, sample: int) -> None:
        self.request, self.sample = request, sample
        self.models = {model: ModelState(request.prompt_length(model)) for model in request.tokens}
        self.workers = {model: state for model, state in self.models.items() if model != DRAFT}
        self.worker_mask = sum(1 << worker for worker in self.workers)
        self.slot = -1  # Messages name the sequence by this number while it is in the batch.
        # These three count tokens after the prompt, in whichever model's cache has the most.
        self.cached_tokens = 0  # The committed symbols take at most this many.
        self.reserved_tokens = 0  # Every cache has blocks for this many.
        self.token_limit = min([request.max_new_tokens, *request.rooms.values()])
        self.symbols: list[int] = []  # These are committed.
        self.error = request.error
        self.finish_reason = "error" if self.error else None
        self.has_bad_logits = False  # The error is that a model gave NaN.
        self.admitted_at = 0.0

    def fail(self, reason: str) -> None:
        self.error, self.finish_reason = reason, "error"

    @property
    def is_reading_prompt(self) -> bool:
        return any(state.is_reading_prompt for state in self.workers.values())

    @property
    def awaits_weights(self) -> bool:
        return self.request.retrieval is not None and self.request.retrieval.must_weigh

    @property
    def can_overlap(self) -> bool:
        """Log-probabilities are looked up in logits that an overlapping round would drop."""
        return self.request.logprobs is None

    def keep_likelihoods(self, position: int, found: Likelihoods) -> None:
        """Stores the log-probabilities of the symbol that follows `position` others."""
        raise NotImplementedError

    def drop_worker(self, worker: int) -> None:
        del self.models[worker], self.workers[worker]
        self.worker_mask &= ~(1 << worker)

    def take_unsent(self, state: ModelState) -> list[int]:
        """Returns the committed symbols that a model lacks, and counts them as sent."""
        start, state.symbols_sent = state.symbols_sent, len(self.symbols)
        return self.symbols[start:]

    def evict(self) -> None:
        """The caches have dropped this sequence, so each model must be sent all of it again."""
        for state in self.models.values():
            state.is_admitted, state.symbols_sent = False, 0


class Generation(Sequence):
    """A sample that the ensemble is writing."""

    def __init__(self, request: Request, sample: int, end_symbols: set[int]) -> None:
        super().__init__(request, sample)
        self.end_symbols = end_symbols
        self.characters = ""  # One character stands for each symbol, for the n-gram search.
        self.output_tokens = 0
        self.root = Node()  # This is the first position that is not yet committed.
        self.undrafted = 0  # The draft has not read this many of the committed symbols.
        self.asks = 1  # The workers have been asked this often about the root.
        self.is_asking = False  # A further question about the root awaits its answers.
        self.accepted_run = 0  # This many symbols were committed in the current round.
        self.positions: list[Position] = []
        self.streamed_length = 0  # This many characters of the text have been reported.
        self.first_token_at = float("nan")
        self.guide: Guide | None = None  # A constrained sample has one.
        self.choice: str | None = None  # Under `one_of`, these two are set after the sample ends.
        self.choice_probabilities: dict[str, float] | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the output came to its own end, and was cut by no limit or stop string."""
        return self.finish_reason == "stop" and self.symbols[-1] in self.end_symbols

    def forced_after(self, path: Tokens) -> int | None:
        """The only symbol that the grammar lets follow the committed ones and a guessed path."""
        return self.guide.forced((*self.symbols, *path)) if self.guide else None

    def tokens_before(self, position: int) -> int:
        """The committed symbols before a position take at most this many tokens in any cache."""
        return self.cached_tokens

    @property
    def guess_room(self) -> int:
        """The length of the longest guessed path that the caches have room for."""
        return self.reserved_tokens - self.cached_tokens

    @property
    def can_be_drafted(self) -> bool:
        return not (self.finish_reason or self.awaits_weights or self.is_reading_prompt)

    def keep_likelihoods(self, position: int, found: Likelihoods) -> None:
        """Counts from the end, since a healed first token has no entry in `positions`."""
        self.positions[position - len(self.symbols)].likelihoods = found

    def evict(self) -> None:
        super().evict()
        self.root, self.undrafted = Node(), len(self.symbols)

    def answers_at_root(self) -> PositionAnswers | None:
        """The first uncommitted position, if every worker has answered for it.

        A forced symbol needs no answers, unless its log-probability is wanted.
        """
        root, params = self.root, self.request.params
        if self.finish_reason or self.is_asking:
            return None
        forced = root.forced if root.is_checked or not self.guide else self.forced_after(())
        is_free = forced is not None and self.request.logprobs is None
        if len(root.answers) < len(self.workers) and not is_free:
            return None
        guess = None
        if (child := next(iter(root.children.values()), None)) and child.guess:
            guess = child.guess if child.is_planned else replace(child.guess, source="none")
        place = NoiseKey(params.seed, params.prompt, self.sample, len(self.symbols))
        answers = {w: root.answers[w] for w in self.workers if w in root.answers}
        return PositionAnswers(params, place, answers, guess, self.asks, forced)

    def fail(self, reason: str) -> None:
        """A worker reports a grammar's failure as it does NaN, so the grammar is tried here."""
        if self.has_bad_logits and self.guide and not self.guide.mask(self.symbols):
            self.has_bad_logits = False
            reason = f"The constraint cannot be followed further: {short_reason(self.guide.error)}"
        super().fail(reason)

    def failed_at_root(self) -> list[int]:
        """The workers that gave NaN at the first uncommitted position.

        It is empty until all have replied, so that the error does not depend on their order.
        """
        root = self.root
        has_all_replies = root.failed and self.workers.keys() <= {*root.answers, *root.failed}
        return sorted(set(root.failed)) if has_all_replies and not self.finish_reason else []

    def widen(self, later: dict[int, Candidates]) -> None:
        """Adds the answers to a further question about the first uncommitted position."""
        self.asks, self.is_asking = self.asks + 1, False
        for worker, answer in later.items():
            self.root.answers[worker] = self.root.answers[worker].joined(answer)

    def commit(self, verdict: Verdict) -> list[Guess]:
        """Adds the verified symbol, and returns what had been guessed at its position."""
        node, symbol = self.root, verdict.token
        self.root = node.children.get(symbol) or Node()
        planned = (n.guess for n in (self.root, *node.children.values()) if n.is_planned)
        self.symbols.append(symbol)
        self.characters += chr(symbol)
        self.undrafted += not node.is_drafted
        self.asks, self.accepted_run = 1, self.accepted_run + 1
        source, place = (
            (guess.source, self.accepted_run) if (guess := next(planned, None)) else ("none", 0)
        )
        if self.guide and not verdict.metrics["asks"]:  # No answer was needed to decide it.
            source = "grammar"
        if not self.positions:
            self.first_token_at = time.perf_counter()
        self._write(Position(symbol, verdict.metrics, source, self.root.is_planned, place))
        if self.guide and self.guide.forbids(self.symbols):
            self.fail("A worker gave a score to a token that the constraint forbids.")
        return [child.guess for child in node.children.values() if child.guess]

    def take_new_text(self) -> str:
        """Returns the text that has become final since the last call."""
        if self.finish_reason:
            text = self.output().text[self.streamed_length :]
        else:
            text = self.take_stable_text()
        self.streamed_length += len(text)
        return text

    def take_stable_text(self) -> str:
        """Returns new text that no stop string, half character or limit can take back."""
        raise NotImplementedError

    def _write(self, position: Position) -> None:
        """Adds a symbol to the output, and sets `finish_reason` if that ends it."""
        raise NotImplementedError

    def output(self) -> Output:
        raise NotImplementedError


class TokenSequence(Generation):
    def __init__(
        self, request: Request, sample: int, end_tokens: set[int], text: TextStream
    ) -> None:
        super().__init__(request, sample, end_tokens)
        self._text = text

    def forced_after(self, path: Tokens) -> int | None:
        token = super().forced_after(path)
        is_first = token is not None and not (self.symbols or path)
        return None if is_first and not self._text.may_start_with(token or 0) else token

    def tokens_before(self, position: int) -> int:
        return position

    def _write(self, position: Position) -> None:
        token, text, self.cached_tokens = position.symbol, self._text, len(self.symbols)
        if self.cached_tokens == 1 and text.adds_nothing(token):
            # The token only spells the healed end of the prompt again, so it is not counted.
            self.token_limit = min(self.request.max_new_tokens + 1, *self.request.rooms.values())
            text.push(token)
        else:
            if token not in self.end_symbols:
                text.push(token)
            if token in self.end_symbols or text.stopped:
                self.finish_reason = "stop"
            position.text_end = text.length
            self.positions.append(position)
            self.output_tokens += 1
        if self.cached_tokens == self.token_limit:
            self.finish_reason = self.finish_reason or "length"

    def take_stable_text(self) -> str:
        return self._text.take_stable_text()

    def output(self) -> Output:
        return Output(self._text.text(), [p.symbol for p in self.positions], self.positions)


def workers_of(sequences: list[Generation]) -> list[int]:
    """The workers that have a weight in any of the sequences."""
    return sorted({worker for sequence in sequences for worker in sequence.workers})


class Plan(NamedTuple):
    """The positions that one round verifies, and the workers that it asks about them."""

    positions: dict[Generation, list[TreePosition]]  # Each list is sorted by path.
    workers: list[int]

    @property
    def depth(self) -> int:
        paths = (one.path for tree in self.positions.values() for one in tree)
        return max(map(len, paths), default=0)
