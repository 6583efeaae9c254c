"""How numba kernels are compiled, and kept for later jobs."""

import fcntl
import gc
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

parallel_range: Callable[[int], range] = numba.prange

_AUTOMATIC = (
    "comprehension",
    "reduction",
    "inplace_binop",
    "setitem",
    "numpy",
    "stencil",
    "fusion",
)
_KERNEL_SOURCES = (
    "jit.py",
    "models/cpu/*.py",
    "models/passes/attention.py",
    "models/passes/cache.py",
    "models/text/spelling.py",
    "protocols/noise.py",
)
_LONGEST_WAIT = 30  # seconds, for a rank that may have been stopped while it held a lock


@cache
def _source_stamp() -> str:
    """numba watches only a kernel's own file, though code from others is compiled into it."""
    package = Path(__file__).parent
    paths = (path for pattern in _KERNEL_SOURCES for path in package.glob(pattern))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sorted(paths)))


class _SharedCache(FunctionCache):  # type: ignore[misc]
    """One process compiles a kernel, and the others wait to read it.

    A cache that is full, unreadable or without locks costs a compilation, and nothing else.
    """

    def __init__(self, function: Callable[..., Any], held: ExitStack) -> None:
        super().__init__(function)
        self._held = held  # takes the lock, until the kernel is compiled and saved

    def _turn_to(self, signature: Any) -> str:
        """Each signature has its own files: numba can mix up two that are saved at once."""
        digest = xxhash.xxh32_hexdigest(str(signature).encode())
        name, own_stamp = (
            f"{self._impl.filename_base}.{digest}",
            self._impl.locator.get_source_stamp(),
        )
        self._cache_file = IndexDataCacheFile(self.cache_path, name, (own_stamp, _source_stamp()))
        return name

    def _lock(self, name: str) -> None:
        """The system frees the lock if its holder dies."""
        path = Path(self.cache_path, f"{name}.lock")
        file, deadline = self._held.enter_context(path.open("a")), time.monotonic() + _LONGEST_WAIT
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._turn_to(signature)
        if (compiled := super().load_overload(signature, context)) is None:
            with suppress(OSError):
                self._lock(name)
            compiled = super().load_overload(signature, context)
        return compiled

    def _guard_against_spurious_io_errors(self) -> suppress:
        return suppress(OSError)


def helper(function: Function) -> Function:
    """Compiled into the kernels that call it, and still plain Python elsewhere."""
    return cast(Function, register_jitable(fastmath={"contract"})(function))


def kernel(
    *, parallel: bool = False, reorder_sums: bool = False, variant: int | None = None
) -> Callable[[Function], Function]:
    """`variant` tells apart the kernels that are made from one function."""
    # "nnan" and "ninf" are never set: NaN must reach the logits, where it is caught.
    fastmath = {"contract", "reassoc", "nsz"} if reorder_sums else False
    # Only the loops over `parallel_range`: each array expression would be compiled as another.
    threads = parallel and {"prange": True} | dict.fromkeys(_AUTOMATIC, False)
    options = {"parallel": threads, "fastmath": fastmath, "error_model": "numpy"}

    def compiled(function: Function) -> Function:
        if variant is not None:
            function.__qualname__ += f"_{variant}"
        dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **options)(function)
        held, compile_for = ExitStack(), dispatcher.compile
        with suppress(RuntimeError):  # no folder is writable, as in a container
            dispatcher._cache = _SharedCache(function, held)

        def compile_and_release(signature: Any) -> Any:
            with held:
                if gc.isenabled():  # its walks over torch's objects take a tenth of the time
                    gc.disable()
                    held.callback(gc.enable)
                return compile_for(signature)

        dispatcher.compile = compile_and_release
        return cast(Function, dispatcher)

    return compiled
