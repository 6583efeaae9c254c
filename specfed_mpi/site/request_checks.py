"""Holds a coordinator's requests to what a job could ask, before any of them reaches the model.

The model's kernels do not check their indices, so every token and length is checked here.
"""

from collections.abc import Collection, Mapping

import numpy as np

from specfed_mpi.grammars.lark import MAX_GRAMMAR_BYTES
from specfed_mpi.grammars.trial import is_safe_to_compile
from specfed_mpi.models.passes.cache import BLOCK
from specfed_mpi.models.text.spelling import END, SYMBOLS
from specfed_mpi.protocols.exact import ASKS
from specfed_mpi.protocols.types import WHOLE, Penalties, SamplingParams
from specfed_mpi.settings import MOST_ROUNDS
from specfed_mpi.transport.messages import Message, Question, Search, Topic
from specfed_mpi.transport.sites import sizes
from specfed_mpi.transport.sites.frames import (
    MOST_IDS,
    SITE_WORKER,
    SPARE_BLOCKS,
    Offer,
    Start,
    require,
)
from specfed_mpi.transport.sites.mirror import HeldSequence, Mirror
from specfed_mpi.worker.retrieving import BuiltPrompt

_MOST_SEARCHES, _MOST_SEARCH_BYTES = 2**14, 2**28
_MOST_REPLY_BYTES = 2**30  # This bounds an estimate, which is far above most replies.
_LONGEST_HEALED_TEXT = 2**16
_LONGEST_TOKEN_BYTES = 256
_MOST_ROOM = 1024  # A worker writes fewer than this many tokens beyond the committed ones.
_MOST_PATHS = 64


def _within(values: Collection[int], limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)


def positions_in(message: Message) -> int:
    """Counts the positions at which the site is asked for scores."""
    wanted = sum(entry.wanted for entry in message.entries)
    written = sum(one.passes * one.width for one in message.writings)
    return wanted + written + sum(map(sizes.positions_of, message.questions))


class RequestChecks:
    def __init__(self, start: Start, offer: Offer) -> None:
        config, card = start.reader, offer.model.card
        require(0 < config.blocks <= offer.blocks * SPARE_BLOCKS, "a cache that does not fit")
        require(BLOCK <= config.prompt_piece <= 2**20, "a prompt's piece of no usable size")
        require(0 < config.id_limit <= MOST_IDS, "a vocabulary of no usable size")
        self._are_bytes = config.alphabet is not None
        if config.alphabet is not None:
            is_whole = config.id_limit == SYMBOLS and config.alphabet
            require(is_whole and _within(config.alphabet, SYMBOLS), "an alphabet that is not bytes")
            self._ids, self._members = set(range(SYMBOLS)), {*config.alphabet, END}
        else:
            require(_within(config.skipped_ids, config.id_limit), "ids out of range")
            ids = np.delete(np.arange(config.id_limit), config.skipped_ids)
            require(len(ids) and _within(config.absent_columns, len(ids)), "ids out of range")
            present = np.delete(ids, config.absent_columns)
            require(len(present) and present[-1] < card.head_size, "ids that the model lacks")
            self._ids = set(ids.tolist())
            self._members = set(ids[ids < card.head_size].tolist())
            require(self._ids.issuperset(config.end_tokens), "ids out of range")
        self._head_size, self._cap, self._grammar_ids = (
            card.head_size,
            start.cap,
            max(self._ids) + 1,
        )
        self._context = min(card.context, config.blocks * BLOCK)
        self._slots = offer.batch_size * MOST_ROUNDS

    def check_searches(self, message: Message, mirror: Mirror) -> None:
        searches = [*mirror.searches.values(), *message.searches]
        size = sum(len(search.prompt) + 8 * len(search.tokens) for search in searches)
        require(len(searches) <= _MOST_SEARCHES and size <= _MOST_SEARCH_BYTES, "too many prompts")

    def check_audience(self, message: Message) -> None:
        work = message.entries, message.writings, message.questions, message.weighings
        lists = (*work, message.prompt_pieces, message.admitted, message.searches)
        is_for_site = all(record.workers is None for records in lists for record in records)
        require(is_for_site, "work for another worker")

    def _check_params(self, params: SamplingParams) -> None:
        sampling, penalties = params.sampling, params.penalties or Penalties()
        shares = (share for share in (sampling.top_p, sampling.min_p) if share is not None)
        require(
            0 <= sampling.temperature <= 10
            and 0 <= (sampling.top_k or 0) < 2**63
            and all(0 <= share <= 1 for share in shares)
            and 0 < params.score_temperature < 1e6
            and _within((params.seed, params.prompt), 2**63)
            and len(params.healed) <= _LONGEST_HEALED_TEXT,
            "sampling settings out of range",
        )
        require(len(params.grammar.encode()) <= MAX_GRAMMAR_BYTES, "a grammar that is too large")
        is_safe = not params.grammar or is_safe_to_compile(params.grammar, self._grammar_ids)
        require(is_safe, "a grammar that it cannot compile within its limits")
        require(len(params.weights) == 3 and params.weights[SITE_WORKER], "no weight for the site")
        require(
            0.01 <= penalties.repetition <= 100
            and all(abs(amount) <= 2 for amount in (penalties.presence, penalties.frequency))
            and len(penalties.bias) <= len(self._ids)
            and all(token in self._ids and abs(bias) <= 100 for token, bias in penalties.bias),
            "penalties out of range",
        )

    def check_work(
        self, message: Message, mirror: Mirror, built: Mapping[int, BuiltPrompt]
    ) -> None:
        """The mirror has followed the message. `built` has the site's prompts, by request id."""
        for _, params, prompt, samples in message.admitted:
            self._check_params(params)
            require(isinstance(prompt, tuple) or prompt in built, "a prompt that has failed")
            tokens = built[prompt].tokens if isinstance(prompt, int) else prompt
            require(0 < len(tokens) <= self._context, "a prompt beyond the context")
            require(_within(tokens, self._head_size), "a token that the model lacks")
            for slot, sample in samples:
                require(0 <= slot < self._slots and 0 <= sample < 2**63, "too many sequences")
                mirror[slot].prompt_length = len(tokens)
        for _, slot, committed, wanted, symbols in message.entries:
            guessed = len(symbols) - committed
            require(committed >= 0 <= guessed >= wanted - 1 >= -1, "positions out of range")
            self._check_text(mirror[slot], symbols, guessed if wanted else -1)
        for _, slot, passes, width, room in message.writings:
            is_sound = 0 < passes <= room + 1 <= _MOST_ROOM and 0 < width <= _MOST_PATHS
            require(is_sound and not self._are_bytes, "a continuation that cannot be written")
            self._check_text(mirror[slot], (), room)
        for question in message.questions:
            self._check_question(question, mirror[question.slot])
        for task in message.weighings:
            require(isinstance(mirror[task.slot].prompt, Search), "a weighing with no question")
        size = positions_in(message) * sizes.first_answer_bytes(self._cap, len(self._ids))
        size += sum(sizes.answer_bytes(one, len(self._ids)) for one in message.questions)
        require(size <= _MOST_REPLY_BYTES, "a request for too much at once")

    def _check_text(self, held: HeldSequence, symbols: tuple[int, ...], uncommitted: int) -> None:
        """The model will read the prompt, the committed symbols, and so many more."""
        require(self._members.issuperset(symbols), "a token outside the vocabulary")
        length = len(held.symbols) + uncommitted
        if self._are_bytes:
            length //= _LONGEST_TOKEN_BYTES  # The reader itself cuts a text that does not fit.
        require(held.prompt_length + length <= self._context, "a text beyond the context")

    def _check_question(self, question: Question, held: HeldSequence) -> None:
        _, _, topic, position, width, symbols = question
        require(0 <= width <= WHOLE and self._ids.issuperset(symbols), "a question out of range")
        if topic == Topic.GIVEN_TEXT:
            is_only = held.given_text is question
            require(symbols and is_only, "a text to score that is empty or out of place")
            return self._check_text(held, symbols, -1)
        length = len(held.given_text.symbols) - 1 if held.given_text else len(held.symbols)
        self._check_text(held, (), -1)
        require(0 <= position <= length, "a question about a position that was never read")
        if topic == Topic.MORE_SCORES:
            is_wide = width in (0, WHOLE) and held.params.sampling.is_product
            require(is_wide or 0 < width <= ASKS, "a question out of range")
