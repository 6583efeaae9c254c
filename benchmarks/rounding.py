"""How often 16 bits change a token: python benchmarks/rounding.py DATA [run flags]

Once a token differs, the texts part ways, so each sample counts up to its first difference.
"""

import sys
from pathlib import Path

from common import run_ours, workload

from specfed_mpi.records.generations import read_generations


def show(title, first, second):
    changed = compared = 0
    for one, other in zip(read_generations(first), read_generations(second), strict=True):
        same = [a == b for a, b in zip(one["token_ids"], other["token_ids"], strict=False)]
        changed += not all(same)
        compared += len(same) if all(same) else same.index(False) + 1
    print(f"{title}: {changed} of {compared} tokens, {changed / compared:.2%}", flush=True)


if __name__ == "__main__":
    flags = [*workload(Path(sys.argv[1]), "wmt14", 32), *sys.argv[2:]]
    exact = run_ours([*flags, "--dtype", "float32"])
    for dtype in ("int16", "bfloat16"):
        rounded = [*flags, "--dtype", dtype]
        show(f"{dtype} against float32", whole := run_ours(rounded), exact)
        show(f"{dtype}, batch 32 against 4", whole, run_ours([*rounded, "--batch-size", "4"]))
