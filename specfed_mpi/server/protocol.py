"""Turns the settings into the chosen protocol's parts, for the workers and for the server."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from specfed_mpi.errors import InputError
from specfed_mpi.models.vocabulary import Vocabulary
from specfed_mpi.protocols.compression import Scheme
from specfed_mpi.protocols.exact import Race
from specfed_mpi.protocols.sampling import Sampling
from specfed_mpi.scorer import Uplink
from specfed_mpi.server.console import say
from specfed_mpi.server.drafter import DraftModel
from specfed_mpi.server.sequence import Sequence
from specfed_mpi.server.verifiers import AuditingVerifier, ExactVerifier, PaperVerifier, Verifier
from specfed_mpi.settings import LOSSY_PROTOCOLS, PAPER_K, Settings, resolve_k
from specfed_mpi.transport.wire import Wire, decode_payloads


def _sampling(settings: Settings) -> Sampling:
    on_models = settings.temperature_on == "models"
    filters = settings.top_k, settings.top_p, settings.min_p
    return Sampling(settings.temperature, on_models, *filters, settings.seed)


class ExactProtocol:
    def __init__(self, settings: Settings, vocabulary: Vocabulary, wire: Wire) -> None:
        self._vocabulary, self._wire = vocabulary, wire
        assert settings.reach
        sampling, uses_triton = _sampling(settings), settings.gpu_mode != "plain"
        self.race = Race(sampling, settings.weights, settings.reach, settings.cap, uses_triton)
        if settings.draft == "none" and settings.gamma != 0:
            say("Note: there is no draft model. One named with --draft can speed up small batches.")

    def description(self) -> dict[str, Any]:
        return {"scheme": None, "audit_cases": []}

    def for_worker(self, worker: int) -> Race:
        return self.race

    def decode(self, data: memoryview, count: int) -> list[Any]:
        return self._wire.decode_candidates(data)

    def verifier(self, draft: DraftModel | None) -> Verifier:
        return ExactVerifier(self.race, self._vocabulary)


def _scheme(settings: Settings) -> Scheme:
    if not settings.is_custom:
        return Scheme(settings.protocol)
    try:
        source = Path(settings.protocol.rpartition(":")[0]).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"--protocol {settings.protocol}: {error}") from None
    return Scheme(settings.protocol, source)


class PaperProtocol:
    def __init__(self, settings: Settings, vocabulary: Vocabulary, wire: Wire) -> None:
        self._settings, self._vocabulary = settings, vocabulary
        self._sampling, self._scheme = _sampling(settings), _scheme(settings)
        self._size = size = len(vocabulary.ids)
        default = size if settings.protocol == "dense" else min(PAPER_K, size)
        self._ks = [resolve_k(k, size, "uplink_k") for k in settings.uplink_k]
        self._ks = self._ks or [default] * len(settings.workers)
        self._compressors = [self._scheme.build(k, size, settings.uplink_dtype) for k in self._ks]
        schemes = [*map(Scheme, LOSSY_PROTOCOLS), *[self._scheme] * settings.is_custom]
        audit_ks = dict.fromkeys(resolve_k(k, size, "audit_k") for k in settings.audit_k)
        self._cases = [(k, scheme) for k in audit_ks for scheme in schemes]
        self._audited = [scheme.build(k, size) for k, scheme in self._cases]
        if self._sampling.has_filters and (settings.protocol != "dense" or self._cases):
            say(
                "Note: --top-k, --top-p and --min-p cut each model's tail before compression, "
                "which shrinks epsilon. The paper's K is --uplink-k (or --audit-k), not --top-k."
            )

    def description(self) -> dict[str, Any]:
        source = self._scheme.source
        return {
            "scheme": source and hashlib.sha256(source.encode()).hexdigest(),
            "audit_cases": [{"k": k, "protocol": scheme.name} for k, scheme in self._cases],
        }

    def for_worker(self, worker: int) -> Uplink:
        if self._cases:
            return Uplink(self._sampling, Scheme("dense"), self._size, "float32")
        return Uplink(self._sampling, self._scheme, self._ks[worker], self._settings.uplink_dtype)

    def decode(self, data: memoryview, count: int) -> list[Any]:
        return decode_payloads(data, count)

    def verifier(self, draft: DraftModel | None) -> Verifier:
        entries = [-1 if self._settings.is_custom else k for k in self._ks]
        parts = self._sampling, self._vocabulary, self._settings.weights, self._compressors, entries
        if not self._cases:
            return PaperVerifier(*parts)

        def draft_distributions(sequences: list[Sequence]) -> torch.Tensor:
            assert draft
            if unread := [sequence for sequence in sequences if not draft.can_read(sequence)]:
                raise InputError(
                    f"The audit needs the draft at every position, and it cannot read prompt "
                    f"{unread[0].prompt.index} to its end. Lower --max-new-tokens, or choose a "
                    "draft with a longer context."
                )
            return draft.step(sequences, self._sampling.distributions)

        verifier = AuditingVerifier(*parts)
        verifier.audit_with(
            Scheme("dense").build(self._size, self._size), self._audited, draft_distributions
        )
        return verifier
