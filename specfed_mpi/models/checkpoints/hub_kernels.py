"""Keeps libraries from downloading kernels from the hub, since those are remote code."""

import logging
import os
from typing import Any, NoReturn

import kernels
from transformers.integrations import hub_kernels


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("This needs a kernel from the hub, and specfed_mpi runs no remote code.")


def forbid_hub_kernels() -> None:
    """Turns hub kernels off for the rest of this process, whatever has been imported so far.

    The variable stops transformers from replacing a model's layers on a GPU. Other code ignores
    the variable: RWKV, the GGUF reader, and bitsandbytes as PEFT imports it. Each of these goes on
    with PyTorch's operations when its request for a kernel fails.
    """
    os.environ["USE_HUB_KERNELS"] = "0"
    for holder, loader in [
        (kernels, "get_kernel"),
        (kernels.LayerRepository, "load"),
        (kernels.FuncRepository, "load"),
        (hub_kernels, "get_kernel_hub"),
    ]:
        setattr(holder, loader, _refuse)
    # bitsandbytes would then advise installing `kernels`, which would change nothing.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
