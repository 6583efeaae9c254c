import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from specfed_mpi.system.launch import prepare_environment

os.environ.setdefault("GOMP_SPINCOUNT", "300")  # two tests share the cores
prepare_environment()
# Jobs take a GPU where there is one, and most tests compare with a CPU's float32.
if any(argument.split()[:1] == ["gpu"] for argument in sys.argv):
    os.environ["TEST_GPU"] = "1"  # for the processes that share the tests
if not os.environ.get("TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch

# Triton reads this when first imported, which transformers does.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")

import tiny
from hypothesis import Phase, settings
from mpi_jobs import MpiWorld, World
from transformers.utils import logging

from specfed_mpi.errors import InputError
from specfed_mpi.models.device import choose_device

# An environment that is not activated still has its own mpirun.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
logging.disable_progress_bar()
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    phases=[Phase.explicit, Phase.generate],
)
# FRESH_SEEDS=1 draws new examples on each run, and prints how to repeat a failure.
settings.register_profile(
    "fresh", settings.get_profile("seeded"), derandomize=False, print_blob=True
)
settings.load_profile("fresh" if os.environ.get("FRESH_SEEDS") else "seeded")


def pytest_configure(config):
    """Asking for the GPU tests where none can run is an error, and not a row of skips."""
    if config.option.markexpr.split()[:1] == ["gpu"]:
        try:
            choose_device("cuda")
        except InputError as error:
            raise pytest.UsageError(f"The GPU tests cannot run. {error}") from None


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither process ends up alone with one."""
    items.sort(key=lambda item: item.path.stem not in ("test_command", "test_slurm", "test_exact"))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A draft, and two workers with different chat templates, number types and end tokens."""
    folder = tmp_path_factory.mktemp("zoo")
    other = tiny.byte_tokenizer(tiny.TEMPLATE + " ")
    workers = [
        tiny.save(folder / "first", tiny.build(nudge=1), dtype=torch.bfloat16),
        tiny.save(folder / "second", tiny.build(nudge=2), other, ends=[1, 2]),
    ]
    draft = tiny.save(folder / "draft", tiny.build(nudge=3), dtype=torch.float16)
    prompts = ["the fox", "she sells sea shells by the shore " * 3, "Grüße", "the fox jumps", "a"]
    return SimpleNamespace(
        workers=workers,
        draft=draft,
        prompts=prompts,
        ends=(1, 2),
        job={"workers": workers, "draft": draft, "prompt": prompts, "max_new_tokens": 24},
    )


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@pytest.fixture(scope="session")
def mpi_world(tmp_path_factory):
    world = MpiWorld(3, tmp_path_factory.mktemp("world"))
    yield world
    world.close()
