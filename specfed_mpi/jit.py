"""How numba kernels are compiled.

Give each cached kernel one signature only: ranks compile at the same moment, and numba's cache can
mix up two signatures that are saved at once.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

parallel_range: Callable[[int], range] = numba.prange


def helper(function: Function) -> Function:
    """Compiled into the kernels that call it, and still plain Python elsewhere."""
    return cast(Function, register_jitable(fastmath={"contract"})(function))


def kernel(*, parallel: bool = False, reorder_sums: bool = False) -> Callable[[Function], Function]:
    # "nnan" and "ninf" are never set: NaN must reach the logits, where it is caught.
    fastmath = {"contract", "reassoc", "nsz"} if reorder_sums else False
    options = {"parallel": parallel, "fastmath": fastmath, "error_model": "numpy"}
    return cast(Callable[[Function], Function], numba.njit(cache=True, nogil=True, **options))
