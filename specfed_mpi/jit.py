"""How numba kernels are compiled.

Give each cached kernel one signature only: ranks compile at the same moment, and numba's cache can
mix up two signatures that are saved at once.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

parallel_range: Callable[[int], range] = numba.prange


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """A full or unreadable cache costs a compilation, and nothing else."""

    def _guard_against_spurious_io_errors(self) -> suppress:
        return suppress(OSError)


def helper(function: Function) -> Function:
    """Compiled into the kernels that call it, and still plain Python elsewhere."""
    return cast(Function, register_jitable(fastmath={"contract"})(function))


def kernel(*, parallel: bool = False, reorder_sums: bool = False) -> Callable[[Function], Function]:
    # "nnan" and "ninf" are never set: NaN must reach the logits, where it is caught.
    fastmath = {"contract", "reassoc", "nsz"} if reorder_sums else False
    options = {"parallel": parallel, "fastmath": fastmath, "error_model": "numpy"}

    def compiled(function: Function) -> Function:
        dispatcher = numba.njit(nogil=True, **options)(function)
        with suppress(RuntimeError):  # no folder is writable, as in a container
            dispatcher._cache = _OptionalCache(function)
        return cast(Function, dispatcher)

    return compiled
