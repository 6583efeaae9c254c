"""What each lever is worth, by turning it off: python benchmarks/levers.py DATA [LEVER …]"""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from common import contest, patched, run_ours, speed_of, workload
from distant import over

IMPORTS = """
from specfed_mpi.models.passes import cache, llama
from specfed_mpi.models.cpu import squeezed
from specfed_mpi.transport import bell
from specfed_mpi.protocols import exact
from specfed_mpi.drafting import guesser, policy, scouting
from specfed_mpi.system import resources
"""


def near(flags, program):
    return speed_of(run_ours(flags, program))


def without_draft(flags, program):
    return near([*flags, "--draft", "none"], program)


distant = partial(over, "100ms")
# Each lever has the code that turns it off, and the way of running in which it should pay.
LEVERS = {
    "scouts": ("scouting.Scouting._scouts = lambda *_: []", without_draft),
    "trees": ("exact._MOST_GUESSES = 1", distant),
    "drafting ahead": ("policy.draft_ahead = lambda *_: None", distant),
    "stages": ("policy._DISTANT_SECONDS = 1e9", distant),
    "n-grams": ("guesser.ngram_guess = lambda *_: None", near),
    "prefix sharing": ("cache.BlockCache._publish = lambda *_: None", near),
    "turns": (
        "resources._turns = lambda *_: [[0], [1]]; resources._threads = lambda m, _: m.cores // 2",
        near,
    ),
    "fused layers": ("llama.fits = lambda _: False", near),
    "12-bit weights": ("squeezed.find_strays = lambda _: None", near),
    "the bell": ("bell.sys = type('Elsewhere', (), {'platform': ''})", near),
}


def main(data, *names):
    flags = [*workload(Path(data), "wmt14", 4), "--batch-size", "1"]
    chosen = {name: LEVERS[name] for name in names or LEVERS}
    for run in dict.fromkeys(run for _, run in chosen.values()):
        others = {
            f"no {name}": partial(run, flags, patched(IMPORTS + patch))
            for name, (patch, way) in chosen.items()
            if way is run
        }
        ours = {"all on": partial(run, flags, patched(IMPORTS))}
        contest(SimpleNamespace(repeats=3, skip=[]), ", ".join(others), ours, others)


if __name__ == "__main__":
    main(*sys.argv[1:])
