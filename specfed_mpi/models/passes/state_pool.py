"""Keeps recurrent states in one tensor for each layer, so that a batch moves them in one step."""

import weakref

import torch

from specfed_mpi.models.passes.cache import State

_START = 0  # the row of zeros that a text starts from
_GROWTH = 1.25


class StatePool:
    """Each living State has a row, which is the same in every store."""

    def __init__(self) -> None:
        self._stores: dict[int, torch.Tensor] = {}
        self._rows = weakref.WeakKeyDictionary[State, int]()
        self._free: list[int] = []
        self._size = _START + 1

    @property
    def state_bytes(self) -> int:
        return sum(store[_START].nbytes for store in self._stores.values())

    def add(self, state: State) -> None:
        """Gives a new state a row, which comes back when nothing refers to the state."""
        if not self._free:
            self._free.append(self._size)
            self._size += 1
        self._rows[state] = row = self._free.pop()
        weakref.finalize(state, self._free.append, row)

    def row_of(self, state: State | None) -> int:
        return self._rows[state] if state else _START

    def read(self, store: int, rows: torch.Tensor) -> torch.Tensor | None:
        """Returns None before a store's first write, when every text is still at its start."""
        return self._stores[store].index_select(0, rows) if store in self._stores else None

    def write(self, store: int, rows: torch.Tensor, states: torch.Tensor) -> None:
        if store not in self._stores:
            self._stores[store] = states.new_zeros((_START + 1, *states.shape[1:]))
        if (held := len(self._stores[store])) < self._size:
            grown = states.new_empty((int(_GROWTH * self._size), *states.shape[1:]))
            grown[:held] = self._stores[store]
            self._stores[store] = grown
            torch.cuda.empty_cache()  # the old tensor, whose memory is too small to serve again
        self._stores[store].index_copy_(0, rows, states)
