"""What each lever is worth, by turning it off: python benchmarks/levers.py DATA"""

import sys
from pathlib import Path

from common import RUN, check_output, job_command, new_out, speed_of, workload

LAUNCH = """
import sys
from specfed_mpi import run
run.prepare_environment()
from specfed_mpi.models import cache, loading
from specfed_mpi.models.cpu import llama
from specfed_mpi.server import guesser, pacing, resources
{}
sys.exit(run.main(sys.argv[1:]))
"""
NO_SHARING = "cache.BlockCache.share_prefix = lambda *_: None"
NO_TURNS = (
    "resources._turns = lambda *_: [[0], [1]]; resources._threads = lambda m, _: m.cores // 2"
)
NO_SCOUTS = "pacing.AdaptivePacer._scouts = lambda *_: []"
NO_NGRAMS = "guesser.ngram_guess = lambda *_: None"
NO_SHORT_ROUTE = "llama.fits = lambda _: False"
NO_EIGHT_BITS = "load = loading.LocalModel.load; loading.LocalModel.load = lambda *a: load(*a[:4])"

SINGLE = {
    "all on": "",
    "no prefix sharing": NO_SHARING,
    "cores split between the workers": NO_TURNS,
    "no scouts": NO_SCOUTS,
    "no n-grams": NO_NGRAMS,
    "transformers' own layers": NO_SHORT_ROUTE,
    "16-bit draft": NO_EIGHT_BITS,
}
BATCH = {name: SINGLE[name] for name in list(SINGLE)[:3]}

if __name__ == "__main__":
    for prompts, batch_size, levers in [(4, 1, SINGLE), (32, 32, BATCH)]:
        flags = [*workload(Path(sys.argv[1]), "wmt14", prompts), "--batch-size", str(batch_size)]
        for name, patch in levers.items():
            out = new_out()
            command = job_command(flags, out)
            at = command.index(RUN[1])
            command[at : at + 2] = ["-c", LAUNCH.format(patch)]
            check_output(command)
            print(f"batch {batch_size}, {name}: {speed_of(out):.1f} tokens/s", flush=True)
