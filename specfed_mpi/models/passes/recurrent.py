"""Recurrent and convolutional layers on flat rows.

transformers' hybrid models mix tokens only in a few functions that they all have in common. During
our passes these go piece by piece, each from its own state, while the layers around them run flat.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from transformers.activations import ACT2FN

from specfed_mpi.models.cpu.recurrence import recur
from specfed_mpi.models.passes.attention import is_spoilt
from specfed_mpi.models.passes.batch import Piece
from specfed_mpi.models.passes.cache import State
from specfed_mpi.models.passes.overrides import Overrides
from specfed_mpi.models.passes.state_pool import StatePool

Tensor = torch.Tensor
# A scan takes states and inputs [pieces, rows, ...], and returns outputs and the next states.
# A row whose inputs are all zero must leave the state as it is.
Scan = Callable[..., tuple[Tensor, Tensor]]


class _Wave(NamedTuple):
    """Pieces of a like length whose states are ready, and which one scan can therefore run."""

    rows: Tensor  # [pieces, most rows]; padding points just past the pass's last row
    before: Tensor  # [pieces] of rows in the state pool
    after: Tensor


class _Windows(NamedTuple):
    """A convolution's indices into the pass's rows, followed by the earlier states' tails."""

    earlier: Tensor  # those states' rows in the pool
    inputs: Tensor  # [rows, span + 1]: what each row's output is made from
    tails: Tensor  # [pieces, span]: what each piece leaves as its state


class Recurrences:
    """Runs one pass's pieces. Each public method replaces a function, which is its first argument.

    The number of PyTorch operations depends on the kinds of pieces, and not on how many there are.
    """

    def __init__(
        self, pieces: list[Piece], pool: StatePool, device: torch.device, uses_kernel: bool
    ) -> None:
        self._pieces, self._pool = pieces, pool
        self._device, self._uses_kernel = device, uses_kernel
        self._rows = sum(piece.rows for piece in pieces)
        self._stores = count()  # a state's parts are known by the order of the calls
        self._windows: dict[int, _Windows] = {}  # by span
        for piece in pieces:
            pool.add(piece.after)

    def _indices(self, indices: Any) -> Tensor:
        return torch.from_numpy(np.asarray(indices, np.int64)).to(self._device)

    def _pool_rows(self, states: list[State | None]) -> Tensor:
        return self._indices([self._pool.row_of(state) for state in states])

    @cached_property
    def _after(self) -> Tensor:
        return self._pool_rows([piece.after for piece in self._pieces])

    @cached_property
    def _waves(self) -> list[_Wave]:
        """Groups the pieces by how many come before them, and by their length's power of two."""
        depths: dict[State | None, int] = {}
        groups = defaultdict[tuple[int, int], list[Piece]](list)
        for piece in self._pieces:
            depths[piece.after] = depths.get(piece.before, 0) + 1
            groups[depths[piece.after], (piece.rows - 1).bit_length()].append(piece)
        return [self._wave(pieces) for _, pieces in sorted(groups.items())]

    def _wave(self, pieces: list[Piece]) -> _Wave:
        first_rows, lengths = np.array([(piece.row, piece.rows) for piece in pieces]).T[..., None]
        steps = np.arange(lengths.max())
        return _Wave(
            self._indices(np.where(steps < lengths, first_rows + steps, self._rows)),
            self._pool_rows([piece.before for piece in pieces]),
            self._pool_rows([piece.after for piece in pieces]),
        )

    def _in_waves(self, scan: Scan, *inputs: Tensor) -> Tensor:
        """Scans inputs that are each [1, rows, ...], and returns outputs of the same form.

        A scan by chunks would spread a NaN to earlier rows. So it is given zeros for a row that is
        not finite, and that row's output, the later ones and the state are set to NaN afterwards.
        """
        store, out = next(self._stores), None
        padded = [torch.cat([part[0], torch.zeros_like(part[0, :1])]) for part in inputs]
        spoilt = torch.stack([is_spoilt(part.flatten(1)) for part in padded]).any(0)
        finite = [_fill(part, spoilt, 0) for part in padded]
        for rows, before, after in self._waves:
            mixed, states = scan(self._pool.read(store, before), *(part[rows] for part in finite))
            follows_spoilt = spoilt[rows].cumsum(1) > 0
            out = mixed.new_empty((self._rows + 1, *mixed.shape[2:])) if out is None else out
            out[rows] = _fill(mixed, follows_spoilt, torch.nan)
            self._pool.write(store, after, _fill(states, follows_spoilt[:, -1], torch.nan))
        assert out is not None
        return out[None, :-1]

    def _plan_windows(self, span: int) -> _Windows:
        """`span` is the number of earlier rows that an output depends on."""
        earlier: list[State | None] = []
        tails: dict[State | None, list[int]] = {}
        windows = []
        for piece in self._pieces:
            if piece.before not in tails:
                first = self._rows + len(earlier) * span
                tails[piece.before] = list(range(first, first + span))
                earlier.append(piece.before)
            line = [*tails[piece.before], *range(piece.row, piece.row + piece.rows)]
            windows += [line[step : step + span + 1] for step in range(piece.rows)]
            tails[piece.after] = line[piece.rows :]
        last = [tails[piece.after] for piece in self._pieces]
        return _Windows(self._pool_rows(earlier), self._indices(windows), self._indices(last))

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
        if (span := (len(taps) - 1) * dilation) not in self._windows:
            self._windows[span] = self._plan_windows(span)
        earlier, windows, tails = self._windows[span]
        if (states := self._pool.read(store, earlier)) is None:
            states = inputs.new_zeros((len(earlier), span, inputs.shape[1]))
        known = torch.cat([inputs, states.flatten(0, 1)])
        self._pool.write(store, self._after, known[tails])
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
            return original(
                *(hidden, steps, A, *rest),
                chunk_size=min(chunk_size, 1 << (hidden.shape[1] - 1).bit_length()),
                D=options["D"],
                initial_states=state,
                return_final_states=True,
            )

        # The step sizes are finished here, so that a row of zeros takes no step in a scan.
        steps = functional.softplus(dt[0] + options["dt_bias"].to(dt.dtype))
        steps = steps.clamp(*options.get("dt_limit", (0, torch.inf)))
        if not self._uses_kernel:
            return self._in_waves(scan, hidden_states, steps[None], B, C), None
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
        # The step sizes are finished here, so that a row of zeros takes no step in a scan.
        dt = dt if delta_bias is None else dt + delta_bias.to(dt.dtype)[:, None]
        dt = functional.softplus(dt) if delta_softplus else dt

        def scan(state: Tensor | None, *parts: Tensor) -> Any:
            state = A.new_zeros((len(parts[0]), *A.shape)) if state is None else state
            rows = zip(*(part.unbind(1) for part in parts), strict=True)
            out = [step(state, x, t, A, b, c, D, z=gate) for x, t, b, c, gate in rows]
            return torch.stack(out, 1), state

        mixed = self._in_waves(scan, *(part.mT for part in (hidden_states, dt, B, C, z)))
        return mixed.mT, A.new_empty(0)  # no state, in a form that a model can stack


def _fill(values: Tensor, chosen: Tensor, number: float) -> Tensor:
    """Returns the values with `number` where `chosen`, a mask of their leading dimensions."""
    return values.masked_fill(
        chosen.view(*chosen.shape, *[1] * (values.ndim - chosen.ndim)), number
    )


def _method(name: str) -> Callable[..., Any]:
    return lambda recurrences, *args, **kwargs: getattr(recurrences, name)(*args, **kwargs)


# transformers starts this function afresh whenever it is given several tokens, even with a cache.
FORGETFUL = "mamba_selective_scan"
MIXERS = Overrides(
    {
        "causal_conv1d_forward": _method("convolution"),
        "torch_chunk_gated_delta_rule": _method("delta_rule"),
        "chunk_kimi_delta_attention": _method("delta_rule"),
        "mamba2_chunk_scan": _method("mamba2_scan"),
        FORGETFUL: _method("mamba_scan"),
    }
)
