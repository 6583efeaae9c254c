"""What each lever is worth, by turning it off: python benchmarks/levers.py DATA [LEVER …]"""

import sys

from common import MEDIUM, SMALL
from paired import duel, translations

IMPORTS = """
from specfed_mpi.models.passes import cache, llama
from specfed_mpi.models import loading
from specfed_mpi.transport import bell
from specfed_mpi.drafting import guesser, policy, scouting
from specfed_mpi.system import resources
"""
SETUPS = {
    "default": {"settings": {}},
    "no draft": {"settings": {"draft": "none"}},
    "distant": {"settings": {"workers": [SMALL, MEDIUM], "draft": SMALL}, "trip": "100ms"},
}
# Each lever has the code that turns it off, and the set-up in which it should pay.
LEVERS = {
    "scouts": ("scouting.Scouting._scouts = lambda *_: []", "no draft"),
    "stages": ("policy._DISTANT_SECONDS = 1e9", "distant"),
    "n-grams": ("guesser.ngram_guess = lambda *_: None", "default"),
    "prefix sharing": ("cache.BlockCache._publish = lambda *_: None", "default"),
    "turns": (
        "resources._turns = lambda *_: [[0], [1]]; resources._threads = lambda m, _: m.cores // 2",
        "default",
    ),
    "fused layers": ("llama.fits = lambda _: False", "default"),
    "int16": ("loading._FEWEST_WEIGHTS_FOR_INT16 = 1e15", "default"),
    "the bell": ("bell.sys = type('Elsewhere', (), {'platform': ''})", "default"),
}


def main(data, *names):
    calls = [[row] for row in translations(data, 9)]
    for title, setup in SETUPS.items():
        chosen = [name for name in names or LEVERS if LEVERS[name][1] == title]
        # The default models take so much memory that only two ensembles fit at once.
        for group in filter(None, [chosen] if "trip" in setup else [[name] for name in chosen]):
            others = {f"no {name}": setup | {"patch": IMPORTS + LEVERS[name][0]} for name in group}
            duel({"all on": setup} | others, {f"One sequence, {title}": calls})


if __name__ == "__main__":
    main(*sys.argv[1:])
