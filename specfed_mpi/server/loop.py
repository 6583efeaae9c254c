"""The round loop, for every protocol: draft, score, verify, record."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from specfed_mpi.server.admission import Admission
from specfed_mpi.server.drafter import DraftModel
from specfed_mpi.server.forecast import Forecast
from specfed_mpi.server.pacing import Pacer
from specfed_mpi.server.recorder import Recorder
from specfed_mpi.server.resources import Resources
from specfed_mpi.server.rounds import RoundMeter, Rounds
from specfed_mpi.server.sequence import Sequence
from specfed_mpi.server.verifiers import Verifier
from specfed_mpi.signals import StopSignal


@dataclass
class RoundLoop:
    pacer: Pacer
    verifier: Verifier
    draft: DraftModel | None
    forecast: Forecast
    rounds: Rounds
    resources: Resources
    stop: StopSignal

    def run(self, waiting: Iterator[Sequence], recorder: Recorder) -> None:
        self._began, self.recorder = time.perf_counter(), recorder
        self.admission = Admission(waiting, self.resources.batch_size, self.resources.blocks)
        self.admission.refill()
        while self.admission.active:
            self._cycle()
            self.admission.refill()

    def _cycle(self) -> None:
        plans = self.pacer.plans(list(self.admission.active))
        while True:
            meter = RoundMeter(len(self.forecast.workers))
            with meter.timing("draft_seconds"):
                plan = next(plans, None)
            if plan is None:
                return
            self.stop.check()
            depths, workers = plan
            meter.row.update(batch_size=len(self.admission.active), gamma=max(depths.values()))
            self._score(depths, workers, meter)
            with meter.timing("verify_seconds"):
                self._verify(meter)
            with meter.timing("record_seconds"):
                self._retire()
            now = time.perf_counter()
            meter.row["seconds"], self._began = now - self._began, now
            self.recorder.round(meter.row)

    def _score(self, depths: dict[Sequence, int], workers: list[int], meter: RoundMeter) -> None:
        forecast, row = self.forecast, meter.row
        rows = self.rounds.score(depths, workers, meter)
        for cost, count, seconds in zip(
            forecast.workers, rows, row["compute_seconds"], strict=True
        ):
            cost.observe(count, seconds)
        row["wait_seconds"] = min(
            forecast.critical_path(row["compute_seconds"]), row["gather_seconds"]
        )
        row["gather_seconds"] -= row["wait_seconds"]
        in_transit = row["broadcast_seconds"] + row["gather_seconds"]
        forecast.link.observe(int(row["scored_positions"].max()), in_transit)

    def _verify(self, meter: RoundMeter) -> None:
        sequences = self.admission.active
        for sequence in sequences:
            sequence.accepted_run = 0
        ask_again = partial(self.rounds.ask_again, meter=meter)
        while sequences := [sequence for sequence in sequences if sequence.is_answered]:
            for sequence, (token, metrics) in self.verifier.decide(sequences, ask_again).items():
                if not sequence.tokens:
                    sequence.first_token_at = time.perf_counter()
                if guess := sequence.commit(token, metrics):
                    self.forecast.chances.observe(guess.evidence, guess.token == token)
            meter.row["committed_tokens"] += len(sequences)

    def _retire(self) -> None:
        if finished := self.admission.take_finished():
            self.recorder.finished(finished)
        for sequence in finished:
            self.rounds.released.append(sequence.slot)
            if self.draft:
                self.draft.release(sequence)
