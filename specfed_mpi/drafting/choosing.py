"""Spends a round's rows on the likeliest nodes, and a second on guessing only to save more."""

from itertools import islice

from specfed_mpi.drafting.costs import Forecast
from specfed_mpi.drafting.guesser import Guesser, Place
from specfed_mpi.engine.request import DRAFT
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.tree import Node, Spot
from specfed_mpi.engine.workers import Plan
from specfed_mpi.settings import AUTO_GAMMA

_CATCH_UP_ROUNDS = 16  # over which the draft's reading of a backlog is expected to pay off
_MOST_NODES = 2 * AUTO_GAMMA  # of a sequence in a round, in tokens


class Choice:
    """One round's nodes, for some of the workers."""

    def __init__(
        self, guesser: Guesser, forecast: Forecast, workers: list[int], spent: float = 0.0
    ) -> None:
        """spent: seconds that have gone into this round's guesses."""
        self._guesser, self._forecast, self._workers = guesser, forecast, workers
        self._mask, self._spent = sum(1 << worker for worker in workers), spent
        self._chosen: dict[Sequence, list[Spot]] = {}
        self._unanswered: dict[Node, Place] = {}  # chosen here, or in a round that is still out
        self._candidates: dict[Node, Place] = {}
        self._rows = self._symbols = self._prompt_rows = 0.0

    @property
    def seconds(self) -> float:
        return self._spent + self._forecast.round_seconds(self._workers, self._rows)

    @property
    def price(self) -> float:
        """Of a symbol, in seconds."""
        return self.seconds / (self._symbols or 1)

    @property
    def _load(self) -> float:
        return self._rows + self._prompt_rows

    @property
    def node_seconds(self) -> float:
        """What one more node adds."""
        load, more = self._load, max(len(self._chosen), 1)
        before, after = (self._forecast.round_seconds(self._workers, load + n) for n in (0, more))
        return (after - before) / more * self._guesser.unit.rows_per_symbol

    @property
    def _is_full(self) -> bool:
        return False

    def _has_time(self, seconds: float) -> bool:
        """For a step of the draft."""
        return True

    def _begin(self, sequence: Sequence, best: Spot) -> None:
        """Each sequence gets a row, whatever it costs."""
        self._take(sequence, best)

    def _rivals_floor(self) -> float:
        return 0.0

    def _offer(self, sequence: Sequence, spots: list[Spot]) -> None:
        """Nodes that these workers have been asked for cost nothing, and lead on to others."""
        mask = self._mask & sequence.mask
        while spots:
            if (spot := spots.pop()).node.asked & mask == mask:
                if not spot.node.answers:
                    self._unanswered[spot.node] = sequence, spot
                spots += self._guesser.below(sequence, spot)
            else:
                self._candidates[spot.node] = sequence, spot

    def _take(self, sequence: Sequence, spot: Spot) -> None:
        guesser, own = self._guesser, self._chosen.setdefault(sequence, [])
        del self._candidates[spot.node]
        if len(own) < _MOST_NODES * guesser.unit.symbols_per_token:
            self._rows += guesser.unit.rows_per_symbol if own else 1
            self._symbols += spot.survival
            own.append(spot)
            self._unanswered[spot.node] = sequence, spot
            guesser.match(sequence, spot)
            self._offer(sequence, guesser.below(sequence, spot))

    def _take_likely(self, floor: float) -> None:
        """Those above `floor` that pay for their rows, the likeliest first."""
        while not self._is_full:
            least = max(self.node_seconds / self.price, floor)
            likely = [place for place in self._candidates.values() if place[1].survival > least]
            # The bar rises as rows are added, so those that barely pass wait for it.
            bar = max((spot.survival for _, spot in likely), default=0.0) / 2
            for sequence, spot in likely:
                if spot.survival >= bar and not self._is_full:
                    self._take(sequence, spot)
            if not likely:
                return

    def _worth_drafting(self, least: float) -> list[Place]:
        """The places for one step of the draft model; none if it would not pay."""
        guesser, places, gain = self._guesser, [], 0.0
        assert guesser.draft
        rate, length = guesser.chances.of(("draft", -1)), guesser.unit.symbols_per_token
        for sequence, spot in self._unanswered.values():
            if len(spot.path) < sequence.reach and guesser.can_draft(sequence, spot):
                known = max(map(guesser.chance, spot.node.children.values()), default=0.0)
                if (own := spot.survival * rate**length - max(least, spot.survival * known)) > 0:
                    places.append((sequence, spot))
                    gain += own * length
        seconds, backlog = guesser.draft.cost(len(places)), 0.0
        for sequence in dict(places):
            view = sequence.views[DRAFT]
            backlog += sequence.undrafted / length + (0 if view.is_admitted else len(view.prompt))
        catch_up = (guesser.draft.cost(len(places) + backlog) - seconds) / _CATCH_UP_ROUNDS
        if not self._has_time(seconds) or gain * self.price <= seconds + catch_up:
            return []
        self._spent += seconds
        return places

    def plan(self, sequences: list[Sequence], may_draft: bool = True) -> Plan:
        for sequence in sequences:
            if not self._mask & sequence.mask:
                continue
            known = len(self._candidates)
            self._offer(sequence, [Spot((), sequence.root)])
            own = list(islice(reversed(self._candidates.values()), len(self._candidates) - known))
            if own:
                self._begin(*max(own, key=lambda place: place[1].survival))
            if (view := sequence.workers.get(self._workers[0])) and not view.is_admitted:
                self._prompt_rows += len(view.prompt) + sequence.held
        while self._unanswered or self._candidates:
            drafts = may_draft and self._guesser.draft
            self._take_likely(self._rivals_floor() if drafts else 0.0)
            if not (drafts and (places := self._worth_drafting(self.node_seconds / self.price))):
                self._take_likely(0.0)
                break
            self._guesser.step_draft(places, with_rivals=True)
            for sequence, spot in places:
                below = self._guesser.below(sequence, spot)
                self._offer(sequence, [spot for spot in below if spot.node not in self._unanswered])
        spots = {s: sorted(own, key=lambda spot: spot.path) for s, own in self._chosen.items()}
        return Plan(spots, self._workers)
