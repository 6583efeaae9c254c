"""Loads models as a user's script would, while transformers believes that the device is CUDA.

It prints the kernels that were asked of the hub: first by plain transformers for three models,
and then by specfed_mpi for all of them. No request leaves the process.
"""

import json
import sys
from contextlib import suppress

import torch
from kernels._internals import load
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels
from transformers.models.rwkv import modeling_rwkv

requests = []


def record(kernel, **_):
    requests.append(kernel.repo_id)
    raise ConnectionError("The hub is off.")


def main(folders):
    load.resolve_kernel_tree = record  # The kernels library finds every kernel through this.
    hub_kernels.get_device_type = lambda *_: "cuda"
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    modeling_rwkv.is_torch_cuda_available = modeling_rwkv.is_ninja_available = lambda: True
    for folder in folders[:3]:
        with suppress(ConnectionError):
            AutoModelForCausalLM.from_pretrained(folder)
    by_transformers = requests.copy()
    requests.clear()

    from specfed_mpi.models.loading import LocalModel
    from specfed_mpi.models.spec import ModelSpec

    for folder in folders:
        model = LocalModel(ModelSpec(folder, "cpu", "float16"))  # This type compiles no kernel.
        model.fetch()
        model.load()
    print(json.dumps([by_transformers, requests]))


if __name__ == "__main__":
    main(sys.argv[1:])
