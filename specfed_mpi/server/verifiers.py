"""The server's half of each protocol: drawing a guess, and deciding the next token."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from specfed_mpi.errors import JobEnd
from specfed_mpi.models.vocabulary import Vocabulary
from specfed_mpi.protocols.compression import Compressor, epsilon_of
from specfed_mpi.protocols.exact import ASKS, Race, highest
from specfed_mpi.protocols.noise import Stream
from specfed_mpi.protocols.paper import Speculation, audit, average
from specfed_mpi.protocols.sampling import Sampling
from specfed_mpi.protocols.types import Place
from specfed_mpi.server.forecast import evidence_of
from specfed_mpi.server.sequence import Guess, Sequence

AskAgain = Callable[[int, list[Sequence]], None]
Verdict = tuple[int, dict[str, Any]]  # the token, and columns for its row in `positions`


class Verifier(Protocol):
    def guesses(self, logits: torch.Tensor, places: list[Place]) -> list[Guess]:
        """From the draft model's logits."""

    def decide(self, sequences: list[Sequence], ask_again: AskAgain) -> dict[Sequence, Verdict]:
        """Each sequence's next token. Every worker has answered for that position."""


class ExactVerifier:
    def __init__(self, race: Race, vocabulary: Vocabulary) -> None:
        self.race, self._ids = race, torch.from_numpy(vocabulary.ids)

    def guesses(self, logits: torch.Tensor, places: list[Place]) -> list[Guess]:
        ids = self._ids = self._ids.to(logits.device)
        scores, tokens = highest(self.race.scores(logits, places, ids), ids, 2)
        return [
            Guess(token, "draft", evidence_of("draft", best, second))
            for token, (best, second) in zip(tokens[:, 0].tolist(), scores.tolist(), strict=True)
        ]

    def decide(self, sequences: list[Sequence], ask_again: AskAgain) -> dict[Sequence, Verdict]:
        verdicts: dict[Sequence, Verdict] = {}
        entries = {sequence: np.zeros(len(sequence.workers), np.int32) for sequence in sequences}
        for ask in range(ASKS):
            if ask:
                ask_again(ask, sequences)
            for sequence in sequences:
                answers = [view.answers[0] for view in sequence.workers]
                entries[sequence] += [len(answer.scores) for answer in answers]
                if (token := self.race.decide(answers)) is not None:
                    verdicts[sequence] = token, {"entries": entries[sequence], "asks": ask + 1}
            if not (sequences := [sequence for sequence in sequences if sequence not in verdicts]):
                return verdicts
        raise JobEnd("Every score at a position is zero, so no token can be chosen.")


class PaperVerifier:
    def __init__(
        self,
        sampling: Sampling,
        vocabulary: Vocabulary,
        weights: list[float],
        compressors: list[Compressor],
        entries: list[int],
    ) -> None:
        self._speculation = Speculation(sampling, len(vocabulary.ids))
        self._ids, self._weights = vocabulary.ids, weights
        self._compressors, self._entries = compressors, entries

    def guesses(self, logits: torch.Tensor, places: list[Place]) -> list[Guess]:
        distributions = self._speculation.sampling.distributions(logits)
        drawn = self._ids[self._speculation.draw(distributions, places, Stream.DRAFT)].tolist()
        return [
            Guess(token, "draft", ("draft", 0), q)
            for token, q in zip(drawn, distributions, strict=True)
        ]

    def decide(self, sequences: list[Sequence], ask_again: AskAgain) -> dict[Sequence, Verdict]:
        return {s: self._verdict(s, [view.answers[0] for view in s.workers]) for s in sequences}

    def _verdict(self, sequence: Sequence, payloads: list[bytes]) -> Verdict:
        rebuilt = [c.rebuild(data) for c, data in zip(self._compressors, payloads, strict=True)]
        drafted = None
        if sequence.guesses and (q := sequence.guesses[0].distribution) is not None:
            drafted = int(np.searchsorted(self._ids, sequence.guesses[0].token)), q
        chosen = self._speculation.verify(
            average(rebuilt, self._weights), drafted, sequence.place()
        )
        metrics = {"entries": self._entries, "asks": 1, "epsilon": list(map(epsilon_of, payloads))}
        return int(self._ids[chosen]), metrics


class AuditingVerifier(PaperVerifier):
    """Workers send whole distributions, and any compression happens here."""

    def audit_with(
        self,
        dense: Compressor,
        cases: list[Compressor],
        draft_distributions: Callable[[list[Sequence]], torch.Tensor],
    ) -> None:
        self._dense, self._cases, self._draft_distributions = dense, cases, draft_distributions

    def decide(self, sequences: list[Sequence], ask_again: AskAgain) -> dict[Sequence, Verdict]:
        drafts = {s: s.guesses[0].distribution for s in sequences if s.guesses}
        if undrafted := [sequence for sequence in sequences if not sequence.guesses]:
            drafts.update(zip(undrafted, self._draft_distributions(undrafted), strict=True))
        verdicts = {}
        for sequence, q in drafts.items():
            assert q is not None
            whole = [self._dense.rebuild(view.answers[0]) for view in sequence.workers]
            payloads = [c.encode(p) for c, p in zip(self._compressors, whole, strict=True)]
            token, metrics = self._verdict(sequence, payloads)
            verdicts[sequence] = token, metrics | audit(whole, self._weights, q, self._cases)
        return verdicts
