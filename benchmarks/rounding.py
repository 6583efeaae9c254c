"""How often bfloat16 changes a token: python benchmarks/rounding.py DATA [run flags]

Once a token differs, the texts part ways, so each sample counts up to its first difference.
"""

import sys
from pathlib import Path

from common import patched, run_ours, workload

from specfed_mpi.records.generations import read_generations

# PyTorch's own kernels, as under --gpu-mode plain.
PLAIN = patched("from specfed_mpi.models import loading; loading.choose_mode = lambda *_: 'plain'")


def show(title, first, second):
    changed = compared = 0
    for one, other in zip(read_generations(first), read_generations(second), strict=True):
        same = [a == b for a, b in zip(one["token_ids"], other["token_ids"], strict=False)]
        changed += not all(same)
        compared += len(same) if all(same) else same.index(False) + 1
    print(f"{title}: {changed} of {compared} tokens, {changed / compared:.2%}", flush=True)


if __name__ == "__main__":
    flags = [*workload(Path(sys.argv[1]), "wmt14", 32), *sys.argv[2:]]
    narrow = [*flags, "--dtype", "bfloat16"]
    small_batch, whole = ["--batch-size", "4"], run_ours(narrow)
    show("bfloat16 against float32", whole, run_ours([*flags, "--dtype", "float32"]))
    show("bfloat16, batch 32 against 4", whole, run_ours(narrow + small_batch))
    plain = (run_ours(narrow + extra, PLAIN) for extra in ([], small_batch))
    show("bfloat16 in plain PyTorch, batch 32 against 4", *plain)
