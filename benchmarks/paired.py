"""Ensembles that stay loaded side by side, and take turns on the same prompts.

A machine's speed can drift within a minute, so the turns are far shorter than a job.
"""

import json
import os
import statistics
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from common import HERE, MPIRUN, new_out

# Every rank runs this. It uses only the library's documented calls, so a release can run it too.
RANK = """
import json, sys, time
from specfed_mpi.system.launch import prepare_environment
prepare_environment()
patch, settings, requests, replies = sys.argv[1:]
exec(patch)
from specfed_mpi import Ensemble
with Ensemble(**json.loads(settings)) as ensemble, open(requests) as lines:
    for line in lines:
        began, samples = time.perf_counter(), ensemble.generate(json.loads(line))
        seconds = time.perf_counter() - began
        with open(replies, "w") as file:
            json.dump([seconds, [sample.token_ids for sample in samples]], file)
"""


class Entrant:
    """Three ranks. `trip` is a link's round trip, and `code` a folder with another version."""

    def __init__(self, settings, patch="", trip=None, code=HERE.parent):
        folder = new_out()
        self._replies, requests = folder / "replies", folder / "requests"
        for pipe in (self._replies, requests):
            os.mkfifo(pipe)
        launcher = [HERE / "slow_link.sh", trip, "2"] if trip else [MPIRUN, "-n", "3"]
        program = [
            sys.executable,
            "-Pc",
            RANK,
            patch,
            json.dumps(settings),
            requests,
            self._replies,
        ]
        self._process = subprocess.Popen(
            [*launcher, "env", f"PYTHONPATH={code}", *program],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        threading.Thread(target=self._exit_on_failure, daemon=True).start()
        self._requests = requests.open("w", buffering=1)  # This waits until the models have loaded.

    def _exit_on_failure(self):
        """Opening a pipe would wait for ever for ranks that have died."""
        if code := self._process.wait():
            os._exit(code)

    def generate(self, rows):
        """Returns the seconds, and each sample's tokens."""
        print(json.dumps(rows), file=self._requests)
        return json.loads(self._replies.read_text())

    def close(self):
        self._requests.close()
        self._process.wait()


def translations(data, count):
    """Gives seeded WMT14 rows, so that every entrant writes the same tokens."""
    lines = Path(data, "newstest2014.en").read_text().splitlines()
    return [
        {"prompt": f"Translate to German: {line}", "seed": 1, "max_tokens": 48}
        for line in lines[:: len(lines) // count][:count]
    ]


def duel(entrants, cases):
    """Prints the first entrant's speed over each other's, in three runs of each case.

    `entrants` has each one's arguments by name. A case is a list of calls, a third to each run.
    """
    with ExitStack() as stack:
        loaded = {}
        for name, arguments in entrants.items():
            loaded[name] = Entrant(**arguments)
            stack.callback(loaded[name].close)
        for entrant in loaded.values():
            entrant.generate([{"prompt": "Name five rivers.", "max_tokens": 24}])
        for title, calls in cases.items():
            compare(title, loaded, calls)


def compare(title, loaded, calls):
    runs = min(len(calls), 3)
    seconds, tokens, differing = {name: [0.0] * runs for name in loaded}, 0, 0
    for number, rows in enumerate(calls):
        order = list(loaded)[:: -1 if number % 2 else 1]
        replies = {name: loaded[name].generate(rows) for name in order}
        for name, (taken, _) in replies.items():
            seconds[name][runs * number // len(calls)] += taken
        outputs = [replies[name][1] for name in loaded]
        tokens += sum(map(len, outputs[0]))
        differing += sum(len(set(map(tuple, each))) > 1 for each in zip(*outputs, strict=True))
    first, *others = loaded
    print(f"\n{title}: {first} {tokens / sum(seconds[first]):.1f} tokens/s")
    for name in others:
        ratios = [theirs / ours for ours, theirs in zip(seconds[first], seconds[name], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  over {name}: {statistics.median(ratios):.2f} ({spread})")
    print(f"  {differing} samples differ", flush=True)
