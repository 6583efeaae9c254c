"""What each lever is worth, by turning it off: python benchmarks/levers.py DATA [LEVER …]"""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from common import contest, patched, run_ours, speed_of, workload

IMPORTS = """
from specfed_mpi.models.passes import cache
from specfed_mpi.models.passes import llama
from specfed_mpi.models.cpu import squeezed
from specfed_mpi.transport import bell
from specfed_mpi.protocols import exact
from specfed_mpi.drafting import guesser, policy
from specfed_mpi.system import resources
"""
NO_SHARING = "cache.BlockCache._publish = lambda *_: None"
NO_TURNS = (
    "resources._turns = lambda *_: [[0], [1]]; resources._threads = lambda m, _: m.cores // 2"
)
NO_SCOUTS = "policy.AdaptivePolicy._scouts = lambda *_: []"
NO_NGRAMS = "guesser.ngram_guess = lambda *_: None"
NO_SHORT_ROUTE = "llama.fits = lambda _: False"
NO_TREES = "exact._MOST_GUESSES = 1"
NO_TWELVE_BITS = "squeezed.find_strays = lambda _: None"
NO_BELL = "bell.sys = type('Elsewhere', (), {'platform': ''})"

SINGLE = {
    "no prefix sharing": NO_SHARING,
    "cores split between the workers": NO_TURNS,
    "no scouts": NO_SCOUTS,
    "no trees": NO_TREES,
    "no n-grams": NO_NGRAMS,
    "transformers' own layers": NO_SHORT_ROUTE,
    "16-bit weights": NO_TWELVE_BITS,
    "polling": NO_BELL,
}
BATCH = {name: SINGLE[name] for name in list(SINGLE)[:2]}


def speed(flags, patch):
    return speed_of(run_ours(flags, patched(IMPORTS + patch)))


if __name__ == "__main__":
    for prompts, batch_size, levers, repeats in [(4, 1, SINGLE, 3), (32, 32, BATCH, 1)]:
        levers = {name: levers[name] for name in sys.argv[2:] or levers if name in levers}
        flags = [*workload(Path(sys.argv[1]), "wmt14", prompts), "--batch-size", str(batch_size)]
        others = {name: partial(speed, flags, patch) for name, patch in levers.items()}
        options = SimpleNamespace(repeats=repeats, skip=[])
        contest(options, f"Batch {batch_size}", {"all on": partial(speed, flags, "")}, others)
