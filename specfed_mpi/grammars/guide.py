"""Follows one sequence through its grammar, along committed symbols and guesses alike."""

import re
from collections.abc import Callable, Sequence

from specfed_mpi.grammars.lexicon import Lexicon
from specfed_mpi.models.passes.cache import Tokens, common_length

_TOKEN_IDS = re.compile(r"<\[[\d^*][\d,-]*\]>")  # Lark names tokens by id in this way.


class Guide:
    """Each method takes the whole output before a position, and depends on nothing else."""

    def __init__(self, lexicon: Lexicon, grammar: str) -> None:
        self._lexicon, self._grammar = lexicon, grammar
        self._matcher = lexicon.matcher(grammar)
        self._path: Tokens = ()  # The matcher has consumed these symbols.
        self._names_tokens = bool(_TOKEN_IDS.search(grammar))
        self.error = ""  # This is llguidance's reason for the latest failure.

    def _move(self, output: Tokens) -> bool:
        """Returns False if the grammar forbids the output."""
        if output != self._path:
            same = common_length(self._path, output)
            self._matcher.rollback(len(self._path) - same)
            self._path = output[: same + self._matcher.try_consume_tokens(list(output[same:]))]
        return len(self._path) == len(output)

    def _at[Result](
        self, output: Sequence[int], ask: Callable[[], Result], if_forbidden: Result
    ) -> Result | None:
        """Returns None if llguidance fails. A failure on a guess must not outlast the guess."""
        result = ask() if self._move(tuple(output)) else if_forbidden
        if not self._matcher.is_error():
            return result
        self.error = self._matcher.get_error()
        self._matcher, self._path = self._lexicon.matcher(self._grammar), ()
        return None

    def forbids(self, output: Sequence[int]) -> bool:
        if output and output[-1] in self._lexicon.ends:  # llguidance may not consume this one.
            return bool(self._at(output[:-1], lambda: not self._matcher.is_accepting(), True))
        return bool(self._at(output, lambda: False, True))

    def mask(self, output: Sequence[int]) -> bytes | None:
        """Returns a bit for each id that may come next, or None if llguidance fails.

        Anything may follow a forbidden guess, since no answer there is ever used.
        """
        size = self._lexicon.mask_size  # llguidance adds spare bits.
        return self._at(output, lambda: self._matcher.compute_bitmask()[:size], b"\xff" * size)

    def forced(self, output: Sequence[int]) -> int | None:
        """Returns the next symbol, if the grammar leaves the models no choice of text."""
        return self._at(output, self._next_forced, None)

    def _next_forced(self) -> int | None:
        matcher = self._matcher
        if matcher.is_stopped():
            return self._lexicon.end
        if self._names_tokens:  # After llguidance has forced such a token, its next mask fails.
            bits = int.from_bytes(matcher.compute_bitmask(), "little")
            return bits.bit_length() - 1 if bits.bit_count() == 1 else None
        # These tokens stop short of any that could also cover some of the free text after them.
        symbols = matcher.compute_ff_tokens()[:1] if matcher.compute_ff_bytes() else []
        return symbols[0] if symbols and matcher.validate_tokens(symbols) else None
