"""Compresses a worker's distribution into bytes and rebuilds it, for the paper's protocols."""

import struct
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.protocols.types import id_type

_EPSILON = struct.Struct("<f")


class Compressor(ABC):
    """Subclass this for `--protocol file.py:Class`.

    `encode` and `rebuild` run on different ranks, so they may share only the attributes below.
    """

    def __init__(self, k: int, size: int, dtype: str) -> None:
        self.k = k  # K comes from --uplink-k or --audit-k.
        self.size = size  # This is V, the size of the vocabulary.
        self.id_type = id_type(size)
        self.value_type = np.dtype(dtype).newbyteorder("<")  # --uplink-dtype sets this.

    @abstractmethod
    def encode(self, distribution: torch.Tensor) -> bytes:
        """Turns [V] float32 probabilities on the CPU into the bytes that the worker sends."""

    @abstractmethod
    def rebuild(self, data: bytes) -> torch.Tensor:
        """Turns the bytes that a worker sent into [V] float32 probabilities that sum to 1."""


def average(distributions: list[torch.Tensor], weights: list[float]) -> torch.Tensor:
    total = torch.zeros_like(distributions[0])
    for distribution, weight in zip(distributions, weights, strict=True):
        total.add_(distribution, alpha=weight)
    return total


def epsilon_of(data: bytes) -> float:
    """Reads ε, the probability that the worker left unsent, from the start of its payload."""
    return float(_EPSILON.unpack_from(data)[0])


class _TopK(Compressor):
    """A payload holds ε, then K probabilities, then their K ids. At K = V it needs no ids."""

    def encode(self, distribution: torch.Tensor) -> bytes:
        values = distribution.numpy()
        if self.k == self.size:
            return _EPSILON.pack(0) + values.astype(self.value_type).tobytes()
        order = np.argpartition(values, self.size - self.k)
        tail, top = order[: -self.k], order[-self.k :]
        sent = values[top].astype(self.value_type).tobytes() + top.astype(self.id_type).tobytes()
        return _EPSILON.pack(values[tail].sum()) + sent

    def rebuild(self, data: bytes) -> torch.Tensor:
        values = np.frombuffer(data, self.value_type, self.k, _EPSILON.size)
        shares = torch.from_numpy(values.astype(np.float32))
        shares /= shares.sum()  # This also undoes the error that 16-bit rounding adds to the total.
        if self.k == self.size:
            return shares
        ids = np.frombuffer(data, self.id_type, self.k, _EPSILON.size + values.nbytes)
        tail = self.tail_mass(epsilon_of(data))
        distribution = torch.full((self.size,), tail / (self.size - self.k))
        distribution[torch.from_numpy(ids.astype(np.int64))] = shares * (1 - tail)
        return distribution

    @abstractmethod
    def tail_mass(self, epsilon: float) -> float:
        """Returns the total probability of the unsent tokens, which share it equally."""


class Renormalize(_TopK):
    def tail_mass(self, epsilon: float) -> float:
        return 0.0


class Redistribute(_TopK):
    def tail_mass(self, epsilon: float) -> float:
        return epsilon


class _UserScheme(Compressor):
    """Wraps a user's scheme. Its ε is half its L1 error, so that the paper's bounds hold."""

    def __init__(self, scheme: type[Compressor], k: int, size: int, dtype: str) -> None:
        super().__init__(k, size, dtype)
        self._scheme = scheme(k, size, dtype)

    def encode(self, distribution: torch.Tensor) -> bytes:
        data = bytes(self._scheme.encode(distribution.clone()))
        return _EPSILON.pack((self._rebuild(data) - distribution).abs().sum().item() / 2) + data

    def rebuild(self, data: bytes) -> torch.Tensor:
        return self._rebuild(bytes(data[_EPSILON.size :]))

    def _rebuild(self, data: bytes) -> torch.Tensor:
        rebuilt = torch.as_tensor(self._scheme.rebuild(data), dtype=torch.float32)
        total = rebuilt.sum().item()
        if rebuilt.shape != (self.size,) or not (rebuilt.min() >= 0 and abs(total - 1) < 1e-3):
            raise JobEnd(
                f"{type(self._scheme).__name__}.rebuild must return {self.size} probabilities "
                f"that sum to 1, but gave shape {tuple(rebuilt.shape)} with sum {total:.4g}."
            )
        return rebuilt / total


@dataclass(frozen=True)
class Scheme:
    """Names a compressor. A user's class travels as source, so its file need only be on rank 0."""

    protocol: str
    source: str | None = None

    @property
    def name(self) -> str:
        return self.protocol.rpartition(":")[2]

    def build(self, k: int, size: int, dtype: str = "float32") -> Compressor:
        if self.source is None:
            return (Redistribute if self.name == "redistribute" else Renormalize)(k, size, dtype)
        path = self.protocol.rpartition(":")[0]
        module = sys.modules["specfed_mpi_scheme"] = ModuleType("specfed_mpi_scheme")
        try:
            exec(compile(self.source, path, "exec"), vars(module))
            compressor = _UserScheme(getattr(module, self.name), k, size, dtype)
            # A trial makes a broken scheme fail before any weights load.
            compressor.encode(torch.linspace(8, 0, size).softmax(0))
        except Exception as error:
            raise InputError(
                f"--protocol {self.protocol}: {type(error).__name__}: {error}"
            ) from None
        return compressor
