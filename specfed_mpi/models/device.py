"""Chooses a rank's device and kernels, before anything is downloaded."""

import ctypes
import os
import warnings

import torch

from specfed_mpi.errors import InputError
from specfed_mpi.models.spec import ModelSpec

_LOCAL_RANK_VARIABLES = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
INTEGER_BITS = {"int16": 16, "int8": 8}  # Only a CPU has these kinds of arithmetic.
# These are PyTorch's builds for each major version of CUDA. The older one also runs on older GPUs.
_BUILDS = {12: "cu126", 13: "cu132"}


def _driver_version() -> int:
    """Returns the newest major version of CUDA that the driver runs, or 0 if there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def _wheel(major: int) -> str:
    if major < min(_BUILDS):
        return "No build of this PyTorch fits it; the driver must be 525 or later."
    wheel = f"torch=={torch.__version__.partition('+')[0]}+{_BUILDS[min(major, max(_BUILDS))]}"
    return f"Install the wheel {wheel} from PyTorch's own index."


def gpu_obstacle() -> str | None:
    """Says why PyTorch cannot use a GPU that this host has, or returns None."""
    if not (driver := _driver_version()):
        return None
    if not torch.version.cuda:
        return f"This PyTorch was built without CUDA. {_wheel(driver)}"
    if int(torch.version.cuda.partition(".")[0]) > driver:
        return (
            f"This PyTorch needs a driver for CUDA {torch.version.cuda}, and the host's is for "
            f"CUDA {driver}. {_wheel(driver)}"
        )
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            return None
        major, minor = torch.cuda.get_device_capability()
    built_for = [int(name.partition("_")[2].rstrip("af")) for name in torch.cuda.get_arch_list()]
    if 10 * major + minor < min(built_for):
        return f"This PyTorch has no kernels for a GPU of capability {major}.{minor}. {_wheel(12)}"
    return None


def choose_device(name: str, dtype: str = "auto") -> tuple[torch.device, tuple[str, ...]]:
    """Returns the device, and a note for the user if `auto` has to leave a GPU idle."""
    if name == "cpu" or (name == "auto" and dtype in INTEGER_BITS):
        return torch.device("cpu"), ()
    if dtype in INTEGER_BITS:
        raise InputError(f"--dtype {dtype} is for CPU ranks, and this one has --device {name}.")
    if obstacle := gpu_obstacle():
        if name != "auto":
            raise InputError(f"--device {name}: {obstacle}")
        return torch.device("cpu"), (f"The GPUs stay idle. {obstacle}",)
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not visible:
        return torch.device("cpu"), ()
    local_rank = next((int(os.environ[v]) for v in _LOCAL_RANK_VARIABLES if v in os.environ), 0)
    index = int(name.partition(":")[2] or local_rank % max(visible, 1))
    if index >= visible:
        raise InputError(f"--device {name}: this rank sees {visible} GPUs. Use --device cpu.")
    return torch.device("cuda", index), ()


def choose_mode(device: torch.device, spec: ModelSpec) -> str:
    """Returns the fastest kernels to try: `packed` on a CPU, a GPU mode, or else `plain`."""
    if device.type == "cuda":
        return "graphs" if spec.gpu_mode == "auto" else spec.gpu_mode
    return "plain" if spec.dtype in ("float16", "bfloat16") else "packed"


def prepare_gpu(device: torch.device) -> tuple[str, int]:
    """Makes the GPU current, and returns its unique id and its free bytes."""
    torch.cuda.set_device(device)  # Triton and CUDA graphs use the current device.
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for every new shape.
    torch.backends.cudnn.allow_tf32 = False  # TF32 would round float32 convolutions.
    return str(torch.cuda.get_device_properties(device).uuid), torch.cuda.mem_get_info(device)[0]
