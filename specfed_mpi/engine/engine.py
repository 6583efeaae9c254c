"""The engine: requests go in at any time, and their text comes out step by step.

It knows no files and prints nothing.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from specfed_mpi.drafting.costs import Load, Pacing
from specfed_mpi.drafting.policy import Policy
from specfed_mpi.drafting.writing_on import Stint
from specfed_mpi.engine import retrieval
from specfed_mpi.engine.absence import Restart
from specfed_mpi.engine.rounds import PendingRound, Pipeline, RoundReport
from specfed_mpi.engine.scheduler import Capacity, Scheduler
from specfed_mpi.engine.updates import Finished, NewText, Update
from specfed_mpi.engine.verifying import Verifier, ask_for_text
from specfed_mpi.engine.workers import Replies, Workers
from specfed_mpi.sequences.request import Request
from specfed_mpi.sequences.scoring import ScoreRequest, WindowSequence, with_pieces
from specfed_mpi.sequences.sequence import Generation, Plan, Sequence
from specfed_mpi.transport.messages import Likelihood


@dataclass
class _OpenRequest:
    request: Request | ScoreRequest
    restart: Restart
    unfinished: int = 0  # This many of its sequences are still to end.


class Engine:
    def __init__(
        self,
        capacity: Capacity,
        workers: Workers,
        policy: Policy,
        verifier: Verifier,
        new_generation: Callable[[Request, int], Generation],
        absent_workers: Callable[[], set[int]] | None = None,
    ) -> None:
        """With `absent_workers`, requests go on without the sites that it names."""
        self._absent_workers, self._has_sites = absent_workers, workers.has_sites
        self.policy, self._workers, self._verifier = policy, workers, verifier
        self._new_generation, self._ids = new_generation, count()
        self._start_empty(capacity)

    def _start_empty(self, capacity: Capacity) -> None:
        self.scheduler, self.pipeline = Scheduler(capacity), Pipeline()
        self._open: dict[int, _OpenRequest] = {}
        self._searching: dict[int, bool] = {}  # By request id, whether its search has been sent.
        self._restarting: dict[int, Restart] = {}  # These wait until no round in flight has them.
        self._draft_seconds = 0.0  # No round has reported these yet.

    def add(self, request: Request | ScoreRequest) -> int:
        """Queues a request, and returns the id that its updates will carry."""
        self._begin(request_id := next(self._ids), Restart(request))
        return request_id

    def _begin(self, request_id: int, restart: Restart) -> None:
        absent = self._absent_workers
        request = restart.next_attempt(absent()) if absent else restart.original
        self._open[request_id] = _OpenRequest(request, restart)
        for part in request.parts:
            part.id = request_id
        if not request.error and request.parts[0].retrieval:
            self._searching[request_id] = False
        else:
            self._queue(request_id)

    def abort(self, request_id: int) -> None:
        """Ends a request with no further update. The others and the prefix caches are untouched."""
        self._restarting.pop(request_id, None)
        if request_id in self._open:
            self._close(request_id)
            self._searching.pop(request_id, None)
            self.scheduler.abort(request_id)

    def reset(self) -> None:
        """Drops every request, and empties the caches. This is safe wherever a step has failed."""
        self._start_empty(self.scheduler.capacity)
        self._workers.reset()
        self.policy.reset()

    @property
    def is_idle(self) -> bool:
        has_work = self._open or self._restarting or self.pipeline.rounds
        return not has_work and self.scheduler.is_idle

    @property
    def wants_requests(self) -> bool:
        """Whether the queue is too short to fill the batch. A caller can read prompts that late."""
        queued = self.scheduler.queued_requests + len(self._searching) + len(self._restarting)
        return queued <= self.scheduler.capacity.batch_size

    def step(self) -> list[Update]:
        """Starts the rounds that there is room for, and finishes the oldest exchange.

        A request's failure is an update. An exception means that a rank has failed or a site is
        lost, and that every request has been dropped.
        """
        try:
            with self._workers.heartbeat.demanding():
                self._start_rounds()
                updates = self._finish_exchange() if self.pipeline.rounds else []
                updates += self._retire()
                for request_id in sorted(self._restarting.keys() - self.pipeline.request_ids):
                    self._begin(request_id, self._restarting.pop(request_id))
                return updates
        except BaseException:
            self.reset()
            raise

    def _start_rounds(self) -> None:
        """Admits waiting sequences, drafts, and sends."""
        pipeline, active = self.pipeline, self.scheduler.active
        pacing = self.policy.pacing(self._load())
        ready = self._admit(pacing) if pipeline.free_places(pacing) else []
        while pipeline.free_places(pacing):
            began = time.perf_counter()
            writing = [s for s in ready if isinstance(s, Generation) and s.can_be_drafted]
            group = pipeline.next_group(writing, len(active), pacing)
            plan, stints = self._plan(group, pacing)
            self._draft_seconds += time.perf_counter() - began
            if not self._send(group, plan, stints, ready):
                break

    def _plan(self, group: list[Generation], pacing: Pacing) -> tuple[Plan, dict[int, Stint]]:
        """Returns the drafts, and how much each worker writes on."""
        active, capacity = self.scheduler.active, self.scheduler.capacity
        # While the batch fills, the passes that read the prompts take the others along for free.
        is_filling = self.scheduler.has_waiting and len(active) < capacity.batch_size
        is_steady = len(group) == len(active) and not is_filling
        stints = self.policy.stints(group, pacing) if is_steady else {}
        are_separate = self._has_sites or bool(stints)
        return self.policy.plan(group, pacing, are_separate) if group else Plan({}, []), stints

    def _finish_exchange(self) -> list[Update]:
        """Collects replies, verifies and commits. A round goes on while it has more to ask."""
        pending = self.pipeline.rounds.popleft()
        exchange, sequences = pending.exchange, pending.sequences
        replies = self._workers.collect(exchange)
        if replies.lost:
            self._stop_requests_of(replies.lost)
        if pending.is_first_exchange:
            pending.answered_at = time.perf_counter()
            self.policy.learn_costs(exchange.timing, replies.passes)
            self._hear_of_documents(pending, replies)
            for sequence in (s for s in sequences if isinstance(s, Generation)):
                sequence.accepted_run = 0
                self._verifier.commit_proven(sequence, pending)
        for ask, answers in zip(exchange.asks, replies.asks, strict=True):
            if ask.sequence.request.id in self._open:
                self._verifier.hear(ask, answers, pending)
        pending.unsent = deque(a for a in pending.unsent if a.sequence.request.id in self._open)
        updates: list[Update] = list(self._new_texts(sequences))
        if pending.unsent:
            self._ask_more(pending)
            return updates
        pending.report.verify_seconds = time.perf_counter() - pending.answered_at
        return [*updates, pending.report]

    def _stop_requests_of(self, lost: set[int]) -> None:
        """Aborts the requests that depend on these workers, to start them again without."""
        for request_id, entry in list(self._open.items()):
            parts = () if entry.request.error else entry.request.parts
            if needed := {w for part in parts for w in lost if part.params.weights[w]}:
                self.abort(request_id)
                entry.restart.absent |= needed
                self._restarting[request_id] = entry.restart

    def _load(self) -> Load:
        active, capacity = self.scheduler.active, self.scheduler.capacity
        can_overlap = bool(active) and all(sequence.can_overlap for sequence in active)
        sizes = capacity.batch_size, capacity.most_batches
        return Load(len(active), self.scheduler.has_waiting, *sizes, can_overlap)

    def _admit(self, pacing: Pacing) -> list[Sequence]:
        ready = self.scheduler.schedule(busy := self.pipeline.busy, pacing.groups)
        self._release_slots()
        return with_pieces(ready, busy)

    def _release_slots(self) -> None:
        self._workers.release(slots := self.scheduler.take_vacated())
        self.policy.release(slots)

    def _send(
        self, group: list[Generation], plan: Plan, stints: dict[int, Stint], ready: list[Sequence]
    ) -> bool:
        """Starts a round with the drafts and any other work that is due. False if there is none."""
        workers, began, busy = self._workers, time.perf_counter(), self.pipeline.busy
        workers.add_drafts(plan)
        for sequence in group if stints else ():
            workers.add_writing(sequence, stints)
        others = [s for s in ready if s not in busy and self._add_other_work(s)]
        requests = [id_ for id_, is_sent in self._searching.items() if not is_sent]
        for request_id in requests:
            workers.add_search(self._open[request_id].request.parts[0])
            self._searching[request_id] = True
        if not workers.has_work and (self.pipeline.rounds or not group):
            return False
        sequences = [*group, *others]
        tokens = Counter(dict.fromkeys([*requests, *(s.request.id for s in sequences)], 0))
        seconds, self._draft_seconds = self._draft_seconds, 0.0
        report = RoundReport([workers.send(began)], len(sequences), plan.depth, seconds, tokens)
        self.pipeline.rounds.append(PendingRound(sequences, report))
        return True

    def _add_other_work(self, sequence: Sequence) -> bool:
        """Adds to the next message what a sequence needs in place of drafts, if anything."""
        if sequence.is_reading_prompt:
            self._workers.add_prompt_piece(sequence)
        elif sequence.awaits_weights:
            self._workers.add_weighing(sequence)
        elif isinstance(sequence, WindowSequence):
            self._workers.add_ask(ask_for_text(sequence))
        else:
            return False
        return True

    def _ask_more(self, pending: PendingRound) -> None:
        """The sequences that have no question left are free for their next round meanwhile."""
        began = time.perf_counter()
        pending.sequences = list(dict.fromkeys(ask.sequence for ask in pending.unsent))
        for ask in self._verifier.take_asks(pending):
            self._workers.add_ask(ask)
        pending.report.exchanges.append(self._workers.send(began))
        self.pipeline.rounds.append(pending)

    def _hear_of_documents(self, pending: PendingRound, replies: Replies) -> None:
        exchange = pending.exchange
        for (request_id, _), found in zip(exchange.searches, replies.searches, strict=True):
            if self._searching.pop(request_id, False):
                request = self._open[request_id].request
                request.error = retrieval.note_passages(request, found, self._verifier.worker_names)
                self._queue(request_id)
        for sequence, likelihoods in zip(exchange.weighings, replies.weighings, strict=True):
            if entry := self._open.get(sequence.request.id):
                self._weigh(entry.request, sequence, likelihoods)

    def _weigh(
        self,
        request: Request | ScoreRequest,
        sequence: Sequence,
        likelihoods: dict[int, Likelihood | None],
    ) -> None:
        assert sequence.request.retrieval
        sequence.request.retrieval.must_weigh = False
        found = {worker: one for worker, one in likelihoods.items() if one}
        if failed := sorted(likelihoods.keys() - found.keys()):
            self._verifier.fail_for_nan(sequence, failed)
            for part in request.parts:
                part.error = sequence.error
        else:
            retrieval.note_likelihoods(request, found)
            self.scheduler.drop_unweighted_workers(sequence)
            self._workers.reweigh(sequence)

    def _queue(self, request_id: int) -> None:
        entry = self._open[request_id]
        if isinstance(request := entry.request, ScoreRequest):
            windows = request.windows_to_run(request_id)
            entry.unfinished = len(windows)
            self.scheduler.add(request_id, (WindowSequence(w, request.sample) for w in windows))
        else:
            entry.unfinished = len(request.samples)
            sequences = (self._new_generation(request, sample) for sample in request.samples)
            self.scheduler.add(request_id, sequences)

    def _close(self, request_id: int) -> None:
        if any(part.retrieval for part in self._open.pop(request_id).request.parts):
            self._workers.forget_prompts(request_id)

    def _new_texts(self, sequences: list[Sequence]) -> Iterator[NewText]:
        for sequence in sequences:
            request = sequence.request
            is_wanted = request.streams and request.id in self._open
            if (
                is_wanted
                and isinstance(sequence, Generation)
                and (text := sequence.take_new_text())
            ):
                self._open[request.id].restart.has_streamed = True
                yield NewText(request.id, sequence.sample, text)

    def _retire(self) -> Iterator[Update]:
        finished = self.scheduler.take_finished(self.pipeline.busy)
        self._release_slots()
        yield from self._new_texts(finished)
        for sequence in finished:
            if not (entry := self._open.get(request_id := sequence.request.id)):
                continue
            entry.unfinished -= 1
            entry.restart.finished_samples.add(sequence.sample)
            if is_last := not entry.unfinished:
                self._close(request_id)
            if isinstance(sequence, Generation):
                yield Finished(request_id, sequence, is_last, entry.restart.lacks_a_site)
            elif isinstance(entry.request, ScoreRequest):
                entry.request.take_outcome(sequence)
                if is_last:
                    yield Finished(request_id, entry.request, True, entry.restart.lacks_a_site)
