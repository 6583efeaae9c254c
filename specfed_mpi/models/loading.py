"""One rank's model, from its name to a Runner."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numba
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from specfed_mpi.errors import InputError
from specfed_mpi.models import routes
from specfed_mpi.models.attention import ATTENTION_NAME
from specfed_mpi.models.card import describe
from specfed_mpi.models.checkpoint import fetch
from specfed_mpi.models.choice import Choice
from specfed_mpi.models.cpu.matmul import Packing
from specfed_mpi.models.cpu.tile import PANEL
from specfed_mpi.models.files import locate, reading
from specfed_mpi.models.runner import Feed, Runner
from specfed_mpi.models.vocabulary import ModelView
from specfed_mpi.system.resources import logit_limits

_LOCAL_RANK_VARIABLES = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


@dataclass(frozen=True)
class Footprint:
    revision: str
    arithmetic: str
    weight_bytes: int
    gpu: str | None  # its unique id
    gpu_free_bytes: int
    mapped_bytes: int = 0  # of address space that the files take while they are read
    # Known once it is loaded.
    token_bytes: int = 0  # of cache
    state_bytes: int = 0  # of one state of all recurrent layers
    notes: tuple[str, ...] = ()


def choose_device(name: str) -> torch.device:
    if name in ("auto", "cpu"):
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    local_rank = next((int(os.environ[v]) for v in _LOCAL_RANK_VARIABLES if v in os.environ), 0)
    index = int(name.partition(":")[2] or local_rank % max(visible, 1))
    if index >= visible:
        raise InputError(f"--device {name}: this rank sees {visible} GPUs. Use --device cpu.")
    return torch.device("cuda", index)


def use_threads(count: int) -> None:
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)


class LocalModel:
    """Loads in three steps, so that the server can check each before the next costs anything."""

    def __init__(self, choice: Choice) -> None:
        logging.disable_progress_bar()
        self.device, self._dtype_name = choose_device(choice.device), choice.dtype
        self._route = routes.choose_route(self.device, choice.dtype, choice.gpu_mode)
        self._allow_pickle = choice.allow_pickle
        with reading(choice.name, "configuration"):
            self._files = locate(choice.name, choice.revision)
        self.card = describe(choice.name, self._files, choice.allow_pickle, choice.format_version)

    def fetch(self) -> Footprint:
        self._checkpoint = checkpoint = fetch(self._files, self._allow_pickle)
        widens = self._route == "packed" and self._dtype_name in ("auto", "float32")
        if widens:
            self._dtype = checkpoint.lossless_dtype
        elif self._dtype_name == "auto":
            self._dtype = checkpoint.main_dtype
        else:
            self._dtype = getattr(torch, self._dtype_name)
        layers, heads, dimension = self.card.cache_shape
        head_bytes = 2 * dimension * self._dtype.itemsize
        if self._route == "packed":
            head_bytes = 4 * (dimension + -(-dimension // PANEL) * PANEL)
        gpu, free = None, 0
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # Triton and graphs use the current one
            gpu = str(torch.cuda.get_device_properties(self.device).uuid)
            free = torch.cuda.mem_get_info(self.device)[0]
        weight_bytes = checkpoint.parameters * self._dtype.itemsize
        arithmetic = "float32" if widens else str(self._dtype).removeprefix("torch.")
        self._token_bytes = layers * heads * head_bytes
        self._footprint = Footprint(
            checkpoint.revision, arithmetic, weight_bytes, gpu, free, checkpoint.size
        )
        return self._footprint

    def load(
        self, on_layer: Callable[[], None] = lambda: None, quantise: bool = False
    ) -> Footprint:
        self._loaded = self._read_weights(), on_layer, quantise
        return replace(self._footprint, token_bytes=self._token_bytes)

    def runner(self, view: ModelView, blocks: int, states: int) -> Runner:
        model, on_layer, quantise = self._loaded
        ways = routes.Routes(model, self.card.cache_shape, blocks, on_layer)
        if self._route == "packed":
            forward = ways.packed(Packing(quantise, round_inputs=self._dtype_name == "bfloat16"))
        elif self._route == "plain":
            forward = ways.plain(self.device, self._dtype)
        else:
            forward = ways.fused(self.device, self._dtype, with_graphs=self._route == "graphs")
        select = view.selector(self.card.head_size, self.device)
        most_rows = routes.CPU_ROWS if self.device.type == "cpu" else routes.GPU_ROWS
        limits = (
            most_rows,
            max(logit_limits(self.device.type == "cuda").one_pass // (4 * self.card.head_size), 1),
        )
        trial, runner = (Runner(lambda b: select(forward(b)), blocks, *limits) for _ in range(2))
        # A first pass compiles kernels, which must not count against the time-out or the rounds.
        trial.cache.admit(0, [0])
        trial.logits([Feed(0, (), 1)])
        return runner

    def _read_weights(self) -> Any:
        files = self._files
        with reading(self.card.name, "weights"), warnings.catch_warnings(action="ignore"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                files.root.folder,
                dtype=torch.float32 if files.base else self._dtype,
                attn_implementation=ATTENTION_NAME,
                use_safetensors=not self._checkpoint.is_pickled,
                trust_remote_code=False,
                output_loading_info=True,
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):  # transformers fills these at random
                raise InputError(
                    f"The checkpoint of {self.card.name} lacks {missing[0]} ({len(missing)} "
                    "weights are missing). Save it again as a causal language model."
                )
            if files.base:
                if self.card.head_size != len(model.get_input_embeddings().weight):
                    model.resize_token_embeddings(self.card.head_size, mean_resizing=False)
                model = _merge_adapter(model, str(files.folder), self._dtype)
        return model.eval().requires_grad_(False)


def _merge_adapter(model: Any, folder: str, dtype: torch.dtype) -> Any:
    from peft import PeftConfig, PeftModel

    head = model.get_output_embeddings()
    # Merging into a tied matrix would change the embedding and the head at once.
    head.weight = torch.nn.Parameter(head.weight.clone())
    adapted = PeftModel(model, PeftConfig.from_pretrained(folder))
    report = adapted.load_adapter(folder, "default", torch_device="cpu")
    # PEFT only warns of weights that do not fit, and then runs the base model. It also saves a
    # resized embedding a second time, under a name that it does not read.
    unexpected = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
    for kind, keys in [("missing", report.missing_keys), ("unexpected", unexpected)]:
        if keys:
            raise InputError(
                f"{folder} does not fit its base model: {kind} adapter keys {keys[:3]}."
            )
    model = adapted.eval().merge_and_unload()
    for parameter in model.parameters():  # rotary frequencies are buffers, and stay float32
        parameter.data = parameter.data.to(dtype)
    return model
