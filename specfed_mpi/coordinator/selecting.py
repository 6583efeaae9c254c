"""Cuts a round's message down to what one site must know. It learns nothing of other workers."""

from collections.abc import Iterable

from specfed_mpi.transport.messages import (
    Admission,
    Entry,
    Message,
    Question,
    Search,
    Task,
    Writing,
)


class Selector:
    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._slots: dict[int, bool] = {}  # The site has these, and each is a product or not.
        self._requests = set[int]()  # The site has built prompts for these.

    def _addressed[Record: (Admission, Entry, Question, Search, Task, Writing)](
        self, records: Iterable[Record]
    ) -> list[Record]:
        return [
            record if record.workers is None else record._replace(workers=None)
            for record in records
            if record.workers is None or self._worker in record.workers
        ]

    def _masked(self, weights: tuple[float, ...], is_product: bool) -> tuple[float, ...]:
        """Gives three weights, with the site's in the middle, that lead to the same answers.

        In a product, an answer depends on the sign of the worker's weight, on whether an earlier
        worker has any weight, and on whether any weight is negative.
        """
        if not is_product:
            return 0.0, 1.0, 0.0
        sign = -1.0 if weights[self._worker] < 0 else 1.0
        return float(any(weights[: self._worker])), sign, -float(min(weights) < 0)

    def _select_endings(self, common: Message, message: Message) -> None:
        message.clears_caches = common.clears_caches
        if common.clears_caches:
            self._slots, self._requests = {}, set()
        message.forgotten = [id_ for id_ in common.forgotten if id_ in self._requests]
        self._requests.difference_update(message.forgotten)
        unweighted = [slot for slot, weights in common.reweighted if not weights[self._worker]]
        for slot in (*unweighted, *common.released):
            if self._slots.pop(slot, None) is not None:
                message.released.append(slot)
        message.reweighted = [
            (slot, self._masked(weights, True))
            for slot, weights in common.reweighted
            if self._slots.get(slot)
        ]

    def select(self, common: Message, private: Message) -> Message:
        """The result equals `Message()` if the round does not concern the site."""
        self._select_endings(common, message := Message())
        message.searches = self._addressed((*common.searches, *private.searches))
        self._requests.update(search.request_id for search in message.searches)
        for admission in self._addressed((*common.admitted, *private.admitted)):
            is_product = (params := admission.params).sampling.is_product
            masked = params._replace(weights=self._masked(params.weights, is_product))
            message.admitted.append(admission._replace(params=masked))
            self._slots |= {slot: is_product for slot, _ in admission.samples}
        message.entries = self._addressed(common.entries)
        message.writings = self._addressed(common.writings)
        message.questions = self._addressed(common.questions)
        message.prompt_pieces = self._addressed(common.prompt_pieces)
        message.weighings = self._addressed(common.weighings)
        return message
