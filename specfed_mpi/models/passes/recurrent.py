"""Recurrent and convolutional layers on flat rows.

transformers' hybrid models mix tokens only in a few functions that they all have in common. During
our passes these go piece by piece, each from its own state, while the layers around them run flat.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, wraps
from itertools import count
from typing import Any

import torch
from torch.nn import functional
from transformers.activations import ACT2FN

from specfed_mpi.models.cpu.recurrence import recur
from specfed_mpi.models.passes.batch import Piece
from specfed_mpi.models.passes.cache import State

Tensor = torch.Tensor
# From a state and inputs [sequences, rows, ...] to outputs of that shape and the next state.
Scan = Callable[..., tuple[Tensor, Tensor]]


class Recurrences:
    """One pass's pieces. Each public method replaces a function, which is its first argument."""

    def __init__(self, pieces: list[Piece], device: torch.device, uses_kernel: bool) -> None:
        self._pieces, self._device, self._uses_kernel = pieces, device, uses_kernel
        self._stores = count()  # a state's parts are known by the order of the calls
        self._reaches: dict[int, tuple[list[State], Tensor, Tensor]] = {}

    @cached_property
    def _waves(self) -> list[tuple[list[Piece], Tensor]]:
        """Pieces of one length whose states are ready together, and their rows."""
        depths: dict[State | None, int] = {}
        waves = defaultdict[tuple[int, int, bool], list[Piece]](list)
        for piece in self._pieces:
            depths[piece.after] = depths.get(piece.before, 0) + 1
            waves[depths[piece.after], piece.rows, piece.before is None].append(piece)
        return [
            (wave, self._indices([list(range(p.row, p.row + p.rows)) for p in wave]))
            for _, wave in sorted(waves.items())
        ]

    def _indices(self, rows: list[list[int]]) -> Tensor:
        return torch.tensor(rows, dtype=torch.int64, device=self._device)

    def _in_waves(self, scan: Scan, *inputs: Tensor) -> Tensor:
        """inputs [1, rows, ...]"""
        store, out = next(self._stores), None
        for wave, rows in self._waves:
            befores = [piece.before.layers[store] for piece in wave if piece.before]
            before = torch.stack(befores) if befores else None
            mixed, after = scan(before, *(part[0, rows] for part in inputs))
            out = mixed.new_empty((*inputs[0].shape[:2], *mixed.shape[2:])) if out is None else out
            out[0, rows] = mixed
            for piece, state in zip(wave, after, strict=True):
                piece.after.layers[store] = state.clone()  # a view would keep the whole wave's
        assert out is not None
        return out

    def _reach(self, span: int) -> tuple[list[State], Tensor, Tensor]:
        """Indices into: the new rows, `span` rows of zeros, and as many from each earlier state.

        Returns those states, [rows, span + 1] for each row's window, and [pieces, span] for tails.
        """
        rows, earlier, windows = sum(piece.rows for piece in self._pieces), [], []
        tails: dict[State | None, list[int]] = {None: list(range(rows, rows + span))}
        for piece in self._pieces:
            if piece.before and piece.before not in tails:
                earlier.append(piece.before)
                first = rows + len(earlier) * span
                tails[piece.before] = list(range(first, first + span))
            line = [*tails[piece.before], *range(piece.row, piece.row + piece.rows)]
            windows += [line[step : step + span + 1] for step in range(piece.rows)]
            tails[piece.after] = line[piece.rows :]
        last = [tails[piece.after] for piece in self._pieces]
        return earlier, self._indices(windows), self._indices(last)

    def convolution(
        self,
        _: Any,
        conv1d: Any,
        hidden_states: Tensor,  # [1, channels, rows]
        cache: Any,
        layer_idx: int,
        activation: str | None = None,
        dilation: int = 1,
        **options: Any,
    ) -> Tensor:
        store, taps, inputs = next(self._stores), conv1d.weight[:, 0].T, hidden_states[0].T
        if (span := (len(taps) - 1) * dilation) not in self._reaches:
            self._reaches[span] = self._reach(span)
        earlier, windows, tails = self._reaches[span]
        zeros = inputs.new_zeros((span, inputs.shape[1]))
        known = torch.cat([inputs, zeros, *(state.layers[store] for state in earlier)])
        for piece, tail in zip(self._pieces, tails, strict=True):
            piece.after.layers[store] = known.index_select(0, tail)
        out = torch.zeros(inputs.shape, dtype=torch.float32, device=self._device)
        for tap, rows in zip(taps.contiguous(), windows.T[::dilation], strict=True):
            out.addcmul_(known.index_select(0, rows), tap)
        if conv1d.bias is not None:
            out += conv1d.bias
        return (ACT2FN[activation](out) if activation else out).to(inputs.dtype).T[None]

    def delta_rule(
        self,
        original: Any,
        query: Tensor,  # [1, rows, heads, width]
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **options: Any,
    ) -> tuple[Tensor, None]:
        def scan(state: Tensor | None, *parts: Tensor) -> Any:
            return original(
                *parts[:3],
                g=parts[3],
                beta=parts[4],
                chunk_size=min(parts[0].shape[1], 64),
                initial_state=state,
                output_final_state=True,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            )

        if not self._uses_kernel:
            return self._in_waves(scan, query, key, value, g, beta), None
        if use_qk_l2norm_in_kernel:
            query, key = map(sys.modules[original.__module__].l2norm, (query, key))
        decays = g[0].exp().view(*value.shape[1:3], -1)
        parts = query[0] * query.shape[-1] ** -0.5, key[0], value[0], decays, beta[0]
        return recur(self._pieces, next(self._stores), *parts)[None], None

    def mamba2_scan(
        self,
        original: Any,
        hidden_states: Tensor,  # [1, rows, heads, width]
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        chunk_size: int,
        **options: Any,
    ) -> tuple[Tensor, None]:
        def scan(state: Tensor | None, hidden: Tensor, steps: Tensor, *rest: Tensor) -> Any:
            size = min(chunk_size, 1 << (hidden.shape[1] - 1).bit_length())
            own = options | {"initial_states": state, "return_final_states": True}
            return original(hidden, steps, A, *rest, chunk_size=size, **own)

        if not self._uses_kernel:
            return self._in_waves(scan, hidden_states, dt, B, C), None
        steps = functional.softplus(dt[0] + options["dt_bias"]).clamp(*options["dt_limit"])
        parts = C[0], B[0], hidden_states[0] * steps[..., None], (steps * A).exp()[..., None]
        mixed = recur(self._pieces, next(self._stores), *parts)
        return mixed.addcmul_(hidden_states[0], options["D"][:, None])[None], None

    def mamba_scan(
        self,
        original: Any,
        hidden_states: Tensor,  # [1, channels, rows]
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor,
        z: Tensor,
        delta_bias: Tensor | None,
        delta_softplus: bool,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """The original takes no initial state, so this uses its twin for one token."""
        step = sys.modules[original.__module__].mamba_selective_state_update
        fixed = {"dt_bias": delta_bias, "dt_softplus": delta_softplus}

        def scan(state: Tensor | None, *parts: Tensor) -> Any:
            state = A.new_zeros((len(parts[0]), *A.shape)) if state is None else state
            rows = zip(*(part.unbind(1) for part in parts), strict=True)
            out = [step(state, x, t, A, b, c, D, z=gate, **fixed) for x, t, b, c, gate in rows]
            return torch.stack(out, 1), state

        mixed = self._in_waves(scan, *(part.mT for part in (hidden_states, dt, B, C, z)))
        return mixed.mT, A.new_empty(0)  # no state, in a form that a model can stack


# transformers starts this one afresh whenever it is given several tokens, even with a cache.
FORGETFUL = "mamba_selective_scan"
CURRENT: ContextVar[Recurrences | None] = ContextVar("recurrences", default=None)
_METHODS = {
    "causal_conv1d_forward": "convolution",
    "torch_chunk_gated_delta_rule": "delta_rule",
    "chunk_kimi_delta_attention": "delta_rule",
    "mamba2_chunk_scan": "mamba2_scan",
    FORGETFUL: "mamba_scan",
}


def _switchable(original: Any, method: str) -> Any:
    @wraps(original)
    def function(*arguments: Any, **options: Any) -> Any:
        if recurrences := CURRENT.get():
            return getattr(recurrences, method)(original, *arguments, **options)
        return original(*arguments, **options)

    vars(function)["is_switchable"] = True
    return function


def intercept(model: Any) -> set[str]:
    """Returns those that the model's code has. Outside our passes they act as before."""
    files = [vars(sys.modules[name]) for name in {type(m).__module__ for m in model.modules()}]
    found = [(file, name) for file in files for name in _METHODS if name in file]
    for file, name in found:
        if not hasattr(file[name], "is_switchable"):
            file[name] = _switchable(file[name], _METHODS[name])
    return {name for _, name in found}
