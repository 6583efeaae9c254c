"""Peer F's models, with the paged attention that OpenVINO GenAI uses. Needs: pip install openvino

A first run exports them with optimum-intel's command. Its pins clash with ours, so install it in
another environment, and name the command in OPTIMUM_CLI.
"""

import os
from itertools import accumulate

import numpy as np
import openvino
from common import SCRATCH, check_output
from openvino import opset13 as ops
from openvino._offline_transformations import paged_attention_transformation
from ragged import RaggedModel

from specfed_mpi.models.checkpoints.files import locate

BLOCK = 32  # tokens, fixed by its CPU kernels


def file_of(name, dtype):
    weights = "int8" if dtype == "int8" else "fp16"
    folder = SCRATCH / f"{name.replace('/', '-')}-openvino-{weights}"
    if not folder.exists():
        source, partial = locate(name, "").folder, f"{folder}.partial"
        command = [os.environ["OPTIMUM_CLI"], "export", "openvino", "-m", str(source), partial]
        options = f"--task text-generation-with-past --weight-format {weights}"
        check_output([*command, *options.split(), "--disable-convert-tokenizer"])
        os.rename(partial, folder)
    return folder / "openvino_model.xml"


def select_rows(model):
    """Adds an input that names the rows whose logits are wanted."""
    head = model.output("logits").get_node()
    while head.get_type_name() != "MatMul":
        head = head.input_value(0).get_node()
    wanted = ops.parameter([-1], np.int64, name="wanted")
    wanted.output(0).set_names({"wanted"})
    head.input(0).replace_source_output(ops.gather(head.input_value(0), wanted, 0).output(0))
    model.add_parameters([wanted])
    model.validate_nodes_and_infer_types()


class OpenVinoModel(RaggedModel):
    def __init__(self, name, dtype, sequences, length, bfloat16=True, group=32, cache8=False):
        """group: of the inputs that share a scale, where it quantises them."""
        core = openvino.Core()
        model = core.read_model(file_of(name, dtype))
        paged_attention_transformation(model)
        select_rows(model)
        options = {
            "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)),
            "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": group,
            "KV_CACHE_PRECISION": "u8" if cache8 else "bf16" if bfloat16 else "f16",
        }
        compiled = core.compile_model(model, "CPU", options)
        self.request, self.blocks = compiled.create_infer_request(), -(-length // BLOCK)
        self.caches = []
        for port in compiled.inputs:
            if "_cache." in port.any_name:
                shape = [size.get_length() for size in list(port.partial_shape)[1:]]
                cache = openvino.Tensor(port.element_type, [sequences * self.blocks, *shape])
                self.request.set_tensor(port, cache)
                self.caches.append(cache.data.view(np.uint8).reshape(sequences, self.blocks, -1))

    def cut(self, sequence, length):
        """Each sequence has its own blocks, and each read says how much they hold."""

    def share(self, sequence, length):
        blocks = -(-length // BLOCK)
        for cache in self.caches:
            cache[sequence, :blocks] = cache[0, :blocks]

    def read(self, pieces, wanted=1):
        spans = [range(start, start + len(tokens)) for _, start, tokens in pieces]
        ends = list(accumulate(map(len, spans)))
        tables = [
            sequence * self.blocks + np.arange(-(-(start + len(tokens)) // BLOCK))
            for sequence, start, tokens in pieces
        ]
        inputs = {
            "input_ids": np.concatenate([tokens for *_, tokens in pieces]),
            "position_ids": np.concatenate(spans),
            "past_lens": np.int32([span.start for span in spans]),
            "subsequence_begins": np.int32([0, *ends]),
            "block_indices": np.int32(np.concatenate(tables)),
            "block_indices_begins": np.int32([0, *accumulate(map(len, tables))]),
            "max_context_len": np.array(max(span.stop for span in spans), np.int32),
            "wanted": np.concatenate([range(end - max(wanted, 1), end) for end in ends]),
        }
        return self.request.infer(inputs, share_outputs=True)["logits"][:, 0]
