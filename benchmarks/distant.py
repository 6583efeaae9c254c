"""Workers a round trip of 100 ms away, each on its own core: python benchmarks/distant.py DATA"""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from common import (
    HERE,
    MEDIUM,
    RUN,
    SMALL,
    check_output,
    contest,
    new_out,
    speed_of,
    workload,
)


def over(trip, flags):
    out, models = new_out(), ["--workers", SMALL, MEDIUM, "--draft", SMALL]
    check_output([str(HERE / "slow_link.sh"), trip, "2", *RUN, *flags, *models, "--out", str(out)])
    return speed_of(out)


def main(data, *names):
    options = SimpleNamespace(repeats=1, skip=[])
    for name in names or ("wmt14", "gsm8k"):
        flags = workload(Path(data), name, 64)
        others = {"ours on an open link": partial(over, "0ms", flags)}
        contest(options, f"{name}, 64 prompts", {"ours": partial(over, "100ms", flags)}, others)


if __name__ == "__main__":
    main(*sys.argv[1:])
