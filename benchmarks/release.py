"""Today's code beside the release: python benchmarks/release.py DATA [default|near|distant …]"""

import sys

from common import MEDIUM, RELEASE, SMALL, released
from paired import duel, translations


def main(data, *places):
    singles, batches = translations(data, 12), translations(data, 96)
    cases = {
        "One sequence": [[row] for row in singles],
        "A batch of 32": [batches[start::3] for start in range(3)],
    }
    small = {"workers": [SMALL, MEDIUM], "draft": SMALL}
    links = {
        "default": {"settings": {}},
        "near": {"settings": small},
        "distant": {"settings": small, "trip": "100ms"},
    }
    for place in places or links:
        entrants = {"ours": links[place], RELEASE: links[place] | {"code": released()}}
        duel(entrants, {f"{title}, {place}": calls for title, calls in cases.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
