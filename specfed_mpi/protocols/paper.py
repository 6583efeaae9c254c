"""The paper's protocols sample speculatively from the average of compressed distributions."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.errors import InputError, RequestFailed
from specfed_mpi.protocols.audit import audit
from specfed_mpi.protocols.compression import Scheme, average, epsilon_of
from specfed_mpi.protocols.noise import Stream, exponential, uniform
from specfed_mpi.protocols.sampling import probabilities, to_host
from specfed_mpi.protocols.types import Draws, Guess, NoiseKey, PositionAnswers, Verdict
from specfed_mpi.settings import LOSSY_PROTOCOLS, PAPER_K, Settings, resolve_k
from specfed_mpi.transport.set_up import UplinkConfig
from specfed_mpi.transport.wire import decode_payloads, encode_payloads


def _distributions(draws: Draws) -> torch.Tensor:
    return to_host(probabilities(draws.logits, draws.sampling))


def _draw(
    masses: torch.Tensor, noise_keys: list[NoiseKey], stream: Stream, is_greedy: bool
) -> list[int]:
    """Draws a column from each row of `masses` [positions, V]. The rows need not sum to 1."""
    if not is_greedy:
        masses = masses / exponential(noise_keys, stream, torch.arange(masses.shape[1]))
    return masses.numpy().argmax(-1).tolist()  # type: ignore[no-any-return]


def verify(
    p: torch.Tensor, drafted: tuple[int, torch.Tensor] | None, key: NoiseKey, is_greedy: bool
) -> int:
    """Draws a column from p [V] by speculative sampling, which keeps the draft's where it can.

    `drafted` holds the drafted column, and the distribution q [V] from which it was drawn.
    """
    if drafted and not is_greedy:
        column, q = drafted
        if uniform(key, Stream.ACCEPT) * q[column].item() < p[column].item():
            return column
        residual = (p - q).clamp_(min=0)
        p = residual if residual.any() else p
    return _draw(p[None], [key], Stream.RESIDUAL, is_greedy)[0]


class Uplink:
    """Runs on each worker, and compresses its distribution at each position."""

    def __init__(self, config: UplinkConfig, size: int) -> None:
        scheme = Scheme(config.protocol, config.source)
        self._compressors = [scheme.build(k, size, config.dtype) for k in config.ks]

    def answer(self, draws: Draws, width: int) -> list[bytes]:
        return [self._compressors[draws.worker].encode(row) for row in _distributions(draws)]

    def pack(self, answers: list[bytes]) -> bytes:
        return encode_payloads(answers)


def _scheme(settings: Settings) -> Scheme:
    if not settings.is_custom:
        return Scheme(settings.protocol)
    try:
        source = Path(settings.protocol.rpartition(":")[0]).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"--protocol {settings.protocol}: {error}") from None
    return Scheme(settings.protocol, source)


class Speculation:
    """Runs on the server, and verifies drafts against the workers' rebuilt distributions.

    In an audit, the workers send whole distributions, and the server compresses them.
    """

    def __init__(
        self, settings: Settings, ids: NDArray[np.int64], misfits: Callable[[str], torch.Tensor]
    ) -> None:
        """`misfits(text)` returns a [V] mask of the tokens that do not start with `text`."""
        self._settings, self._ids, self._misfits = settings, ids, misfits
        self._scheme, size = _scheme(settings), len(ids)
        default = size if settings.protocol == "dense" else min(PAPER_K, size)
        self._ks = [resolve_k(k, size, "uplink_k") for k in settings.uplink_k]
        self._ks = self._ks or [default] * len(settings.workers)
        self._compressors = [self._scheme.build(k, size, settings.uplink_dtype) for k in self._ks]
        schemes = [*map(Scheme, LOSSY_PROTOCOLS), *[self._scheme] * settings.is_custom]
        audit_ks = dict.fromkeys(resolve_k(k, size, "audit_k") for k in settings.audit_k)
        self._cases = [(k, scheme) for k in audit_ks for scheme in schemes]
        self._audited = [scheme.build(k, size) for k, scheme in self._cases]
        self._dense = Scheme("dense").build(size, size)

    def description(self) -> dict[str, Any]:
        source = self._scheme.source
        return {
            "scheme": source and hashlib.sha256(source.encode()).hexdigest(),
            "audit_cases": [{"k": k, "protocol": scheme.name} for k, scheme in self._cases],
        }

    def worker_config(self) -> UplinkConfig:
        if self._cases:
            return UplinkConfig("dense", None, [len(self._ids)] * len(self._ks), "float32")
        scheme = self._scheme
        return UplinkConfig(scheme.protocol, scheme.source, self._ks, self._settings.uplink_dtype)

    def unpack(self, data: bytes, count: int) -> list[bytes]:
        return decode_payloads(data, count)

    def guesses(self, draws: Draws) -> list[Guess]:
        distributions = _distributions(draws)
        columns = _draw(distributions, draws.places, Stream.DRAFT, not draws.sampling.temperature)
        return [
            Guess(token, "draft", ("draft", 0), q)
            for token, q in zip(self._ids[columns].tolist(), distributions, strict=True)
        ]

    def decide(self, position: PositionAnswers) -> Verdict:
        if not self._cases:
            return self._verdict(position, position.answers)
        if not position.guess or (q := position.guess.distribution) is None:
            raise RequestFailed(
                f"The audit needs the draft at every position, and it cannot read prompt "
                f"{position.place.prompt} to its end. Lower --max-new-tokens, or choose a "
                "draft with a longer context."
            )
        whole = [self._dense.rebuild(data) for data in position.answers.values()]
        payloads = {n: self._compressors[n].encode(p) for n, p in enumerate(whole)}
        token, metrics = self._verdict(position, payloads)
        return Verdict(
            token, metrics | audit(whole, list(position.params.weights), q, self._audited)
        )

    def _verdict(self, position: PositionAnswers, payloads: dict[int, bytes]) -> Verdict:
        params, guess, drafted = position.params, position.guess, None
        rebuilt = [self._compressors[worker].rebuild(data) for worker, data in payloads.items()]
        p = average(rebuilt, [params.weights[worker] for worker in payloads])
        if params.healed and not position.place.position:
            # Rebuilding may have spread probability over tokens that healing rules out.
            p.masked_fill_(self._misfits(params.healed), 0).div_(p.sum())
        if guess and guess.source == "draft" and guess.distribution is not None:
            drafted = int(np.searchsorted(self._ids, guess.token)), guess.distribution
        column = verify(p, drafted, position.place, not params.sampling.temperature)
        entries, epsilon = [0] * len(self._ks), [0.0] * len(self._ks)
        for worker, data in payloads.items():
            entries[worker] = -1 if self._settings.is_custom else self._ks[worker]
            epsilon[worker] = epsilon_of(data)
        metrics: dict[str, Any] = {"entries": entries, "asks": 1, "agrees": [-1] * len(entries)}
        metrics |= {"epsilon": epsilon, "weights": params.weights}
        return Verdict(int(self._ids[column]), metrics)
