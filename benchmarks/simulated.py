"""A rank of our job, at a simulated acceptance: simulated.py ACCEPTANCE TIMES|- [run flags]

For the models of shapes.py, whose draft always proposes the ensemble's token. It runs at its real
cost, and then each guess is spoilt with the chance 1 - ACCEPTANCE. Scouts and n-grams are off:
here a scout would always be right. Into the folder TIMES goes each rank's time in forward passes.
"""

import os
import random
import sys
import time
from pathlib import Path

from specfed_mpi import run

run.prepare_environment()

import torch  # noqa: E402

from specfed_mpi.drafting import guesser, scouting  # noqa: E402
from specfed_mpi.models.loading import LocalModel  # noqa: E402
from specfed_mpi.protocols.exact import Race  # noqa: E402
from specfed_mpi.protocols.types import Guess  # noqa: E402


def simulate(acceptance):
    real_guesses, draw = Race.guesses, random.Random(0)

    def guesses(*arguments):
        return [
            Guess(best.token ^ (draw.random() >= acceptance), "draft", ("draft", 5))
            for best in real_guesses(*arguments)
        ]

    Race.guesses = guesses
    scouting.Scouting._scouts = lambda *_: []
    guesser.ngram_guess = lambda *_: None


def time_forward_passes(seconds):
    real_runner = LocalModel.runner

    def timed_runner(model, *arguments):
        runner = real_runner(model, *arguments)
        forward = runner._forward

        def timed(batch):
            began, logits = time.perf_counter(), forward(batch)
            if logits.is_cuda:
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - began)
            return logits

        runner._forward = timed
        return runner

    LocalModel.runner = timed_runner


if __name__ == "__main__":
    acceptance, times, *flags = sys.argv[1:]
    simulate(float(acceptance))
    seconds = []
    if times != "-":
        time_forward_passes(seconds)
    exit_code = run.main(flags)
    if times != "-":
        Path(times, str(os.getpid())).write_text(str(sum(seconds)))
    sys.exit(exit_code)
