"""One rank's model, from its name to a Runner."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import describe
from specfed_mpi.models.checkpoints import quantised
from specfed_mpi.models.checkpoints.architecture import read_config
from specfed_mpi.models.checkpoints.checkpoint import Storage, adapter_head_size, fetch
from specfed_mpi.models.checkpoints.files import locate, reading
from specfed_mpi.models.checkpoints.weights import read_model
from specfed_mpi.models.cpu.weights import WrongProduct, stand_in
from specfed_mpi.models.device import choose_device, choose_mode, prepare_gpu
from specfed_mpi.models.passes import routes
from specfed_mpi.models.passes.forward import CacheBytes, Transformer
from specfed_mpi.models.passes.proof import Proof
from specfed_mpi.models.passes.runner import Runner
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.models.text.vocabulary import ModelView
from specfed_mpi.system.resources import Footprint, logit_limits

_INT8_BYTES = 17 / 16  # of a weight, with its share of a scale


class LocalModel:
    """Loads in steps, so that the server can check each before the next costs anything."""

    def __init__(self, spec: ModelSpec) -> None:
        logging.disable_progress_bar()
        self.device, self._notes = choose_device(spec.device, spec.dtype)
        self._spec, self._mode = spec, choose_mode(self.device, spec)
        with reading(spec.name, "configuration"):
            self._files = files = locate(spec.name, spec.revision)
            self._config = read_config(spec.name, files.root)
            head_size = adapter_head_size(files, spec.allow_pickle) if files.base else None
        self.card = describe(spec.name, files, self._config, head_size)

    def fetch(self) -> Footprint:
        self._checkpoint = checkpoint = fetch(self._files, self._config, self._spec.allow_pickle)
        arithmetic = self._spec.dtype
        if arithmetic == "auto":
            dtype = torch.float32 if self._mode == "packed" else checkpoint.main_dtype
            arithmetic = str(dtype).removeprefix("torch.")
        self._scheme = quantised.stated_scheme(self._config)
        if self._mode == "packed" and arithmetic != "bfloat16":
            self._storage = checkpoint.lossless
        elif self._mode == "packed" and not self._scheme:
            self._storage = Storage(torch.float32, torch.bfloat16, -1)
        else:
            self._storage = Storage(getattr(torch, arithmetic))
        gpu, free = prepare_gpu(self.device) if self.device.type == "cuda" else (None, 0)
        weight_bytes, staged_bytes = self._sizes(arithmetic, bool(gpu))
        sizes = weight_bytes, gpu, free, checkpoint.size, staged_bytes
        self._footprint = Footprint(checkpoint.revision, arithmetic, *sizes)
        return self._footprint

    def _sizes(self, arithmetic: str, is_gpu: bool) -> tuple[int, int]:
        """Bytes of the weights, and of the host's memory beyond those while they are read."""
        checkpoint, files = self._checkpoint, self._files
        held = read = checkpoint.bytes_in(self._storage)
        if self._scheme and not quantised.is_expanded(self._scheme, is_gpu):
            held = read = checkpoint.size
        if arithmetic == "int8":
            held = int(_INT8_BYTES * sum(weight.numel() for weight in checkpoint.weights))
        if files.base:
            read = checkpoint.bytes_in(Storage(torch.float32))
        elif not files.gguf and (is_gpu or not self._scheme):  # mapped, and taken one at a time
            return held, is_gpu * 2 * max(weight.nbytes for weight in checkpoint.weights)
        return held, read if is_gpu else max(read - held, 0)

    def load(
        self, on_layer: Callable[[], None] = lambda: None, quantise: bool = False
    ) -> Footprint:
        """Reads the weights, and finds the fastest route that gives transformers' own logits."""
        failures: dict[str, str] = {}
        try:
            proved = self._prove(on_layer, quantise, failures)
        except WrongProduct as error:
            if self._footprint.arithmetic == "int8":
                raise InputError(f"--dtype int8 is wrong on this processor: {error}.") from None
            proved, failures = None, {"packed": str(error)}
        if "packed" in failures:
            gc.collect()  # the weights are spent, and go before they are read again
            self._mode = "plain"
            self._storage = Storage(getattr(torch, self._footprint.arithmetic))
            self._footprint = replace(
                self._footprint, weight_bytes=self._checkpoint.bytes_in(self._storage)
            )
            proved = self._prove(on_layer, quantise, failures)
        if not proved:
            raise InputError(
                f"{self.card.name} does not run as a text decoder, whose logits depend on the "
                f"earlier tokens alone. Even with no cache, {failures['uncached']}."
            )
        self.route, (token_bytes, state_bytes) = proved
        notes = self._notes
        if failures:
            name, reason = next(iter(failures.items()))
            notes += (
                f"{self.card.name} takes the slower route '{self.route.name}', since '{name}' "
                f"failed its check: {reason}.",
            )
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # for the ranks that share this GPU
        return replace(
            self._footprint, token_bytes=token_bytes, state_bytes=state_bytes, notes=notes
        )

    def _prove(
        self, on_layer: Callable[[], None], quantise: bool, failures: dict[str, str]
    ) -> tuple[routes.Route, CacheBytes] | None:
        card, arithmetic = self.card, self._footprint.arithmetic
        source = self._config, self._files, self._checkpoint, self._storage, self.device
        model, mode = read_model(card, *source), self._mode
        is_quantised = quantised.has_quantised_layers(model)
        if is_quantised and arithmetic == "int8":
            raise InputError(
                f"{card.name} has quantised layers of its own. Leave out --dtype int8."
            )
        if is_quantised and mode == "packed" and arithmetic != "float32":
            mode = "plain"
        quantise = mode == "packed" and (quantise or arithmetic == "int8")
        if mode == "packed" and not is_quantised:
            stand_in(model, quantise, round_inputs=arithmetic == "bfloat16")
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.register_forward_pre_hook(lambda *_: on_layer())
        transformer = Transformer(model, self.device)
        rounds = quantise or is_quantised or arithmetic != "float32"
        proof = Proof(transformer, card.tokenizer, card.head_size, rounds)
        ways = routes.Routes(
            transformer, mode, card.context, is_quantised, on_layer, arithmetic == "int8"
        )
        return routes.first_proved(ways, proof, failures)

    def runner(self, view: ModelView, blocks: int, states: int) -> Runner:
        is_gpu = self.device.type == "cuda"
        most_rows = routes.GPU_ROWS if is_gpu else routes.CPU_ROWS
        most_wanted = max(logit_limits(is_gpu).one_pass // (4 * self.card.head_size), 1)
        forward = self.route.build(blocks, most_rows)
        select = view.selector(self.card.head_size, self.device)
        states = min(max(states, 1), self.route.most_states)
        return Runner(lambda batch: select(forward(batch)), blocks, most_rows, most_wanted, states)
