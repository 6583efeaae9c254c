"""Loads one rank's model, from its name to a Runner."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import describe
from specfed_mpi.models.checkpoints import quantised
from specfed_mpi.models.checkpoints.adapters import Adapter, read_adapter, read_updates
from specfed_mpi.models.checkpoints.architecture import read_config
from specfed_mpi.models.checkpoints.checkpoint import Storage, adapter_revision, fetch
from specfed_mpi.models.checkpoints.files import reading
from specfed_mpi.models.checkpoints.hub_kernels import forbid_hub_kernels
from specfed_mpi.models.checkpoints.weights import distinct_weights, read_model
from specfed_mpi.models.cpu.invariance import can_ignore_the_batch, unfuse_activations
from specfed_mpi.models.cpu.weights import WrongProduct, stand_in
from specfed_mpi.models.device import INTEGER_BITS, choose_device, choose_mode, prepare_gpu
from specfed_mpi.models.passes import routes
from specfed_mpi.models.passes.forward import CacheBytes, Transformer
from specfed_mpi.models.passes.lora import Updates
from specfed_mpi.models.passes.proof import Proof
from specfed_mpi.models.passes.runner import Runner
from specfed_mpi.models.sharing import find_parts, identity
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.models.text.vocabulary import ModelView
from specfed_mpi.system.resources import Footprint, logit_limits

_INTEGER_BYTES = {"int16": 65 / 32, "int8": 17 / 16}  # These include a block's scale.
# With fewer weights than this, a pass's time goes to its calls, and integers would save none.
_FEWEST_WEIGHTS_FOR_INT16 = 8_000_000


def _integer_bytes(weights: list[torch.Tensor], arithmetic: str) -> int:
    return int(_INTEGER_BYTES[arithmetic] * sum(weight.numel() for weight in weights))


class LocalModel:
    """Loads in steps, so that the server can check each step before the next costs anything.

    Several workers' specs may be given, if their sharing keys are equal. They then have one copy
    of the base model's weights. `cards`, `adapters` and `revisions` have an entry for each spec.
    """

    def __init__(self, spec: ModelSpec, *others: ModelSpec) -> None:
        logging.disable_progress_bar()
        forbid_hub_kernels()
        self.device, self._notes = choose_device(spec.device, spec.dtype)
        self._spec, self._mode = spec, choose_mode(self.device, spec)
        self._parts = [find_parts(member) for member in (spec, *others)]
        self._files = self._parts[0].shared
        with reading(spec.name, "configuration"):
            self._config = read_config(spec.name, self._files.root)
        self.cards, self.adapters = [], []
        # A plain LoRA runs beside the base's layers. Any other adapter becomes part of the model.
        self._loras: dict[object, Adapter | None] = {}
        for member, parts in zip((spec, *others), self._parts, strict=True):
            if parts.key != self._parts[0].key:
                raise InputError(f"{spec.name} and {member.name} cannot share one loaded model.")
            with reading(member.name, "configuration"):
                adapter = read_adapter(parts.files, spec.allow_pickle) if parts.files.base else None
            self._adapter = None if parts.has_lora else adapter
            self._reads_images = bool(adapter and adapter.reads_images)
            self._loras.setdefault(identity(parts.files), adapter if parts.has_lora else None)
            self.adapters.append(list(self._loras).index(identity(parts.files)))
            head_size = adapter.head_size if adapter else None
            self.cards.append(describe(member.name, parts.files, self._config, head_size))
        self.card = self.cards[0]

    def fetch(self) -> Footprint:
        """Downloads the weights, and estimates the memory that they will take.

        The footprint covers all the specs, and has the first one's revision.
        """
        checkpoint = fetch(self._files, self._config, self._spec.allow_pickle, self._reads_images)
        self._checkpoint = checkpoint
        self.revisions = [
            f"{checkpoint.revision}+{adapter_revision(parts.files, self._spec.allow_pickle)}"
            if parts.has_lora
            else checkpoint.revision
            for parts in self._parts
        ]
        arithmetic = self._default_arithmetic() if self._spec.dtype == "auto" else self._spec.dtype
        self._scheme = quantised.stated_scheme(self._config)
        if self._mode == "packed":
            self._storage = checkpoint.lossless
        else:
            self._storage = Storage(getattr(torch, arithmetic))
        gpu, free = prepare_gpu(self.device) if self.device.type == "cuda" else (None, 0)
        weight_bytes, staged_bytes = self._sizes(arithmetic, bool(gpu))
        lora_size = sum(lora.size for lora in self._loras.values() if lora)
        weight_bytes += lora_size * self._storage.dtype.itemsize
        sizes = weight_bytes, gpu, free, checkpoint.size, staged_bytes
        self._footprint = Footprint(self.revisions[0], arithmetic, *sizes)
        return self._footprint

    def _default_arithmetic(self) -> str:
        """A CPU takes int16 where it is faster, and no bit of the logits depends on the batch."""
        if self._mode != "packed":
            return str(self._checkpoint.main_dtype).removeprefix("torch.")
        suits = (
            sum(weight.numel() for weight in self._checkpoint.weights) >= _FEWEST_WEIGHTS_FOR_INT16
            and can_ignore_the_batch(self._config)
            and not quantised.keeps_quantised_layers(self._config)
            and not self._spec.is_audited
        )
        return "int16" if suits else "float32"

    def _sizes(self, arithmetic: str, is_gpu: bool) -> tuple[int, int]:
        """Returns the weights' bytes, and the further bytes that the host needs to read them."""
        checkpoint, files = self._checkpoint, self._files
        held = read = checkpoint.bytes_in(self._storage)
        if quantised.stays_as_stored(self._config):
            held = read = checkpoint.size
        if arithmetic in INTEGER_BITS:
            held = _integer_bytes(checkpoint.weights, arithmetic)
        if files.base and not quantised.keeps_quantised_layers(self._config):
            read = checkpoint.bytes_in(Storage(torch.float32))
        elif not files.gguf and (is_gpu or not self._scheme):
            # The files are mapped, and their weights are taken one at a time.
            return held, is_gpu * 2 * max(weight.nbytes for weight in checkpoint.weights)
        return held, read if is_gpu else max(read - held, 0)

    def load(
        self, on_layer: Callable[[], None] = lambda: None, quantise: bool = False
    ) -> Footprint:
        """Reads the weights, and finds the fastest route that gives transformers' own logits.

        The footprint that it returns has the weights' measured size.
        """
        failures: dict[str, str] = {}
        try:
            proved = self._prove(on_layer, quantise, failures)
        except WrongProduct as error:
            if (arithmetic := self._footprint.arithmetic) in INTEGER_BITS:
                raise InputError(
                    f"The {arithmetic} products of {self.card.name} are wrong on this processor: "
                    f"{error}. Use --dtype float32."
                ) from None
            proved, failures = None, {"packed": str(error)}
        if "packed" in failures:
            gc.collect()  # Packing has spent the weights, which must go before they are read again.
            self._mode = "plain"
            self._storage = Storage(getattr(torch, self._footprint.arithmetic))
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
            torch.cuda.empty_cache()  # Other ranks may share this GPU.
        return replace(
            self._footprint, token_bytes=token_bytes, state_bytes=state_bytes, notes=notes
        )

    def _prove(
        self, on_layer: Callable[[], None], quantise: bool, failures: dict[str, str]
    ) -> tuple[routes.Route, CacheBytes] | None:
        card, arithmetic = self.card, self._footprint.arithmetic
        is_quantised = quantised.keeps_quantised_layers(self._config)
        if is_quantised and arithmetic in INTEGER_BITS:
            raise InputError(
                f"{card.name} has quantised layers of its own. Leave out --dtype {arithmetic}."
            )
        source = self._config, self._files, self._adapter, self._checkpoint
        model = read_model(card, *source, self._storage, self.device, self._reads_images)
        updates = read_updates(model, [*self._loras.values()], self._storage.dtype, self.device)
        self._measure(model, updates)
        mode = self._mode
        bits = 8 if quantise and mode == "packed" else INTEGER_BITS.get(arithmetic, 0)
        if mode == "packed" and not is_quantised:
            stand_in(model, bits)
        if bits == 16:
            unfuse_activations(model)
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.register_forward_pre_hook(lambda *_: on_layer())
        transformer = Transformer(model, self.device, updates)
        coarsest = "int8" if bits == 8 or is_quantised else arithmetic
        proof = Proof(transformer, card.tokenizer, card.head_size, coarsest)
        ways = routes.Routes(transformer, mode, card.context, is_quantised, on_layer, arithmetic)
        proved = routes.first_proved(ways, proof, failures)
        if is_quantised:  # A library may expand its weights during the first pass.
            self._measure(model, updates)
        return proved

    def _measure(self, model: Any, updates: Updates) -> None:
        """Replaces the estimate of the weights' size with the size of the tensors that are held."""
        weights = distinct_weights(model)
        if (arithmetic := self._footprint.arithmetic) in INTEGER_BITS:
            size = _integer_bytes(weights, arithmetic)
        else:
            size = sum(weight.nbytes for weight in weights)
        size += sum(update.down.nbytes + update.up.nbytes for update in updates.values())
        self._footprint = replace(self._footprint, weight_bytes=size)

    def runner(self, view: ModelView | None, blocks: int, states: int) -> Runner:
        """Without a view, the runner gives all of the head's logits, for workers that differ."""
        is_gpu = self.device.type == "cuda"
        most_rows = routes.GPU_ROWS if is_gpu else routes.CPU_ROWS
        most_wanted = max(logit_limits(is_gpu).one_pass // (4 * self.card.head_size), 1)
        forward = self.route.build(blocks, most_rows)
        select = view.selector(self.card.head_size, self.device) if view else lambda logits: logits
        states = min(max(states, 1), self.route.most_states)
        return Runner(lambda batch: select(forward(batch)), blocks, most_rows, most_wanted, states)
