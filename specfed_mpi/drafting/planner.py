"""Chooses the positions that one round verifies.

A position is worth its row if its guesses are likely enough to be right. The draft model runs only
when the time that its guesses should save is more than the time that it takes.
"""

from itertools import islice

from specfed_mpi.drafting.costs import Forecast
from specfed_mpi.drafting.guesser import Guesser, SequencePosition
from specfed_mpi.sequences.request import DRAFT
from specfed_mpi.sequences.sequence import Generation, Plan
from specfed_mpi.sequences.tree import Node, TreePosition
from specfed_mpi.settings import AUTO_GAMMA

_CATCH_UP_ROUNDS = 16  # The draft's reading of a backlog should pay off within this many rounds.
_MOST_TOKENS = 2 * AUTO_GAMMA  # A round verifies at most this many tokens of one sequence.


class RoundPlanner:
    """Plans one round for some of the workers. It is used once."""

    def __init__(
        self,
        guesser: Guesser,
        forecast: Forecast,
        workers: list[int],
        groups: int = 1,
        guessing_seconds: float = 0.0,
    ) -> None:
        """`groups` rounds are in flight at once. `guessing_seconds` have been spent already."""
        self._guesser, self._forecast, self._workers = guesser, forecast, workers
        self._worker_mask = sum(1 << worker for worker in workers)
        self._groups, self._guessing_seconds = groups, guessing_seconds
        self._chosen: dict[Generation, list[TreePosition]] = {}
        # These positions were chosen for this round or for one in flight, and have no answers yet.
        self._unanswered: dict[Node, SequencePosition] = {}
        self._candidates: dict[Node, SequencePosition] = {}  # These could be chosen next.
        self._rows = self._prompt_rows = self._expected_symbols = 0.0

    def _round_seconds(self, rows: float) -> float:
        return self._forecast.round_seconds(self._workers, rows, self._groups)

    @property
    def seconds(self) -> float:
        """The predicted time of the round so far, its guessing included."""
        return self._guessing_seconds + self._round_seconds(self._rows)

    @property
    def seconds_per_symbol(self) -> float:
        """What a committed symbol costs, and so what a right guess saves."""
        return self.seconds / (self._expected_symbols or 1)

    @property
    def _pass_rows(self) -> float:
        return self._rows + self._prompt_rows

    @property
    def seconds_per_position(self) -> float:
        """What one more position adds to the round."""
        rows, more = self._pass_rows, max(len(self._chosen), 1)
        added = self._round_seconds(rows + more) - self._round_seconds(rows)
        return added / more * self._guesser.symbols.rows_each

    @property
    def _break_even_chance(self) -> float:
        return self.seconds_per_position / self.seconds_per_symbol

    @property
    def _is_full(self) -> bool:
        return False

    def _has_time_to_draft(self, seconds: float) -> bool:
        return True

    def _take_first(self, sequence: Generation, best: TreePosition) -> None:
        """Each sequence gets a row, whatever it costs."""
        self._take(sequence, best)

    def _least_chance_before_drafting(self) -> float:
        return 0.0

    def _offer(self, sequence: Generation, positions: list[TreePosition]) -> None:
        """Adds candidates. One that these workers have been asked about stands for its children."""
        mask = self._worker_mask & sequence.worker_mask
        while positions:
            if (position := positions.pop()).node.asked & mask == mask:
                if not position.node.answers:
                    self._unanswered[position.node] = sequence, position
                positions += self._guesser.children(sequence, position)
            else:
                self._candidates[position.node] = sequence, position

    def _take(self, sequence: Generation, position: TreePosition) -> None:
        guesser, chosen = self._guesser, self._chosen.setdefault(sequence, [])
        del self._candidates[position.node]
        if len(chosen) < _MOST_TOKENS * guesser.symbols.per_token:
            self._rows += guesser.symbols.rows_each if chosen else 1
            self._expected_symbols += position.survival
            chosen.append(position)
            self._unanswered[position.node] = sequence, position
            guesser.add_ngram_guess(sequence, position)
            self._offer(sequence, guesser.children(sequence, position))

    def _take_likely(self, least_chance: float) -> None:
        """Takes candidates above `least_chance` that pay for their rows, the likeliest first."""
        while not self._is_full:
            least = max(self._break_even_chance, least_chance)
            likely = [pair for pair in self._candidates.values() if pair[1].survival > least]
            # The break-even chance rises with each row, so those that barely pass are tested again.
            bar = max((position.survival for _, position in likely), default=0.0) / 2
            for sequence, position in likely:
                if position.survival >= bar and not self._is_full:
                    self._take(sequence, position)
            if not likely:
                return

    def _draft_gains(self) -> tuple[list[SequencePosition], float]:
        """The positions that the draft could improve on, and the symbols that it should gain."""
        guesser, positions, gain, least = self._guesser, [], 0.0, self._break_even_chance
        rate, length = guesser.chances.of(("draft", -1)), guesser.symbols.per_token
        for sequence, position in self._unanswered.values():
            path, node, survival = position
            if len(path) < sequence.guess_room and guesser.can_draft(sequence, position):
                known = max(map(guesser.chance, node.children.values()), default=0.0)
                if (lead := survival * rate**length - max(least, survival * known)) > 0:
                    positions.append((sequence, position))
                    gain += lead * length
        return positions, gain

    def _draft_if_it_pays(self) -> bool:
        guesser, (positions, gain) = self._guesser, self._draft_gains()
        assert guesser.draft
        seconds, backlog = guesser.draft.cost(len(positions)), 0.0
        for sequence in dict(positions):
            state = sequence.models[DRAFT]
            backlog += sequence.undrafted / guesser.symbols.per_token
            backlog += 0 if state.is_admitted else state.prompt_length
        catch_up = (guesser.draft.cost(len(positions) + backlog) - seconds) / _CATCH_UP_ROUNDS
        pays = gain * self.seconds_per_symbol > seconds + catch_up
        if not (pays and self._has_time_to_draft(seconds)):
            return False
        self._guessing_seconds += seconds
        guesser.add_draft_guesses(positions)
        for sequence, position in positions:
            children = guesser.children(sequence, position)
            self._offer(sequence, [c for c in children if c.node not in self._unanswered])
        return True

    def _start(self, sequence: Generation) -> None:
        known = len(self._candidates)
        self._offer(sequence, [TreePosition((), sequence.root)])
        offered = list(islice(reversed(self._candidates.values()), len(self._candidates) - known))
        if offered:
            self._take_first(*max(offered, key=lambda pair: pair[1].survival))
        if (state := sequence.workers.get(self._workers[0])) and not state.is_admitted:
            self._prompt_rows += state.prompt_length + sequence.cached_tokens

    def plan(self, sequences: list[Generation], may_draft: bool = True) -> Plan:
        for sequence in sequences:
            if self._worker_mask & sequence.worker_mask:
                self._start(sequence)
        if self._unanswered or self._candidates:
            while may_draft and self._guesser.draft:
                self._take_likely(self._least_chance_before_drafting())
                may_draft = self._draft_if_it_pays()
            self._take_likely(0.0)
        trees = {s: sorted(tree, key=lambda one: one.path) for s, tree in self._chosen.items()}
        return Plan(trees, self._workers)
