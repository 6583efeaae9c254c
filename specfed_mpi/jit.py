"""Compiles numba kernels, and caches them on disk for later jobs."""

import fcntl
import gc
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import xxhash
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import register_jitable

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
_LONGEST_WAIT = 30  # A rank waits this many seconds for a lock, whose holder may be suspended.


@cache
def _source_stamp() -> str:
    """Hashes the files whose code can be compiled into a kernel, as numba watches only one."""
    package = Path(__file__).parent
    paths = (path for pattern in _KERNEL_SOURCES for path in package.glob(pattern))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sorted(paths)))


class _SharedCache(FunctionCache):  # type: ignore[misc]
    """One process compiles a kernel, and the others wait to read it.

    A cache that is full, unreadable or without locks costs a compilation, and nothing else.
    """

    def __init__(self, function: Callable[..., Any], held: ExitStack) -> None:
        super().__init__(function)
        self._held = held  # This keeps the lock until the kernel is compiled and saved.

    def _select_files(self, signature: Any) -> str:
        """Each signature has its own files: numba can mix up two that are saved at once."""
        digest = xxhash.xxh32_hexdigest(str(signature).encode())
        name = f"{self._impl.filename_base}.{digest}"
        file_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = IndexDataCacheFile(self.cache_path, name, (file_stamp, _source_stamp()))
        return name

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Leaves out the closure, whose intrinsics get new ids in each process.

        The files' names and stamps already cover the variant and the source.
        """
        return signature, codegen.magic_tuple()

    def _lock(self, name: str) -> None:
        """Takes a file lock, which the operating system frees if its holder dies."""
        path = Path(self.cache_path, f"{name}.lock")
        file, deadline = self._held.enter_context(path.open("a")), time.monotonic() + _LONGEST_WAIT
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._select_files(signature)
        if (compiled := super().load_overload(signature, context)) is None:
            with suppress(OSError):
                self._lock(name)
            compiled = super().load_overload(signature, context)
        return compiled

    def _guard_against_spurious_io_errors(self) -> suppress:
        return suppress(OSError)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Lets kernels call a function, which stays plain Python for other callers."""
    return cast(Function, register_jitable(fastmath={"contract"})(function))


def kernel[Function: Callable[..., Any]](
    *, parallel: bool = False, reorder_sums: bool = False, variant: int | None = None
) -> Callable[[Function], Function]:
    """Returns a decorator that compiles a function when it is first called.

    `variant` tells apart the kernels that are made from one function.
    """
    # "nnan" and "ninf" are never set: NaN must reach the logits, where it is caught.
    fastmath = {"contract", "reassoc", "nsz"} if reorder_sums else False
    # Only `parallel_range` loops get threads. numba would also compile each array expression as
    # a parallel loop, which is slow.
    threads = parallel and {"prange": True} | dict.fromkeys(_AUTOMATIC, False)
    options = {"parallel": threads, "fastmath": fastmath, "error_model": "numpy"}

    def compiled(function: Function) -> Function:
        if variant is not None:
            function.__qualname__ += f"_{variant}"
        dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **options)(function)
        held, compile_for = ExitStack(), dispatcher.compile
        with suppress(RuntimeError):  # There may be no writable folder, as in a container.
            dispatcher._cache = _SharedCache(function, held)

        def compile_and_release(signature: Any) -> Any:
            with held:
                if gc.isenabled():  # Walking torch's objects would take a tenth of the time.
                    gc.disable()
                    held.callback(gc.enable)
                return compile_for(signature)

        dispatcher.compile = compile_and_release
        return cast(Function, dispatcher)

    return compiled
