"""Stands in for CUDA graphs on a CPU.

Like a graph, a replay repeats the recorded kernels on the recorded memory and runs no Python of
the model's, so anything that a pass takes from the host is frozen and gives wrong logits.
"""

from contextlib import ExitStack
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from specfed_mpi.models.gpu import elementwise, pages

# These wait for the device or copy from the host, which a capture forbids.
FORBIDDEN = ("item", "is_nonzero", "_local_scalar_dense", "nonzero", "lift_fresh")
KERNELS = {
    pages: ("store_rows", "copy_slots", "attend_tile", "join_splits"),
    elementwise: ("gate_rows", "rotate_rows"),
}


class Tape(TorchDispatchMode):
    def __init__(self, is_capture=True):
        super().__init__()
        self.calls, self._forbidden = [], FORBIDDEN if is_capture else ()

    def call(self, function, arguments, options):
        result = function(*arguments, **options)
        self.calls.append((function, arguments, options, result))
        return result

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function.overloadpacket.__name__ not in self._forbidden, function
        return self.call(function, arguments, options or {})


class _TapedKernel:
    """As in a real capture, a launch is recorded and does not run."""

    def __init__(self, tape, kernel):
        self._tape, self._kernel = tape, kernel

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self._tape.calls.append((self._kernel[grid], arguments, options, None))

        return launch


class Replayer:
    def record(self, run):
        tape = Tape()
        with ExitStack() as stack:
            for module, names in KERNELS.items():
                kernels = {name: _TapedKernel(tape, getattr(module, name)) for name in names}
                stack.enter_context(mock.patch.multiple(module, **kernels))
            run()  # As before a capture, this allocates the cache.
            tape.calls.clear()
            with tape:
                result = run()

        def replay():
            for function, arguments, options, recorded in tape.calls:
                fresh = function(*arguments, **options)
                for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return result

        return replay
