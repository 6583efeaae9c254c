"""Loads a runner by any route, and holds it to a reference."""

import os
import random

import torch

from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.models.text.vocabulary import Vocabulary
from specfed_mpi.system.threads import use_threads


def card_of(name):
    return LocalModel(ModelSpec(name)).card


def loaded(name, mode=None, **options):
    """The model, and its footprint."""
    use_threads(int(os.environ.get("OMP_NUM_THREADS", 2)))  # a job may have left one
    model = LocalModel(ModelSpec(name, **{"device": "cpu"} | options))
    model._mode = mode or model._mode
    model.fetch()
    return model, model.load()


def load(name, blocks=40, mode=None, route=None, **options):
    """route: the one that it must take. By default, it must not have stepped down."""
    model, footprint = loaded(name, mode, **options)
    assert model.route.name == route if route else not footprint.notes, footprint.notes
    return runner_of(model, blocks)


def runner_of(model, blocks=40):
    return model.runner(Vocabulary([model.card]).worker_view(0), blocks, 20)


def exercise(runner, reference, tolerance=2e-4, rounds=12):
    """Ragged batches with shared prefixes, rejections, branches, and slots that are reused."""
    draw, held = random.Random(0), {}
    common = [draw.randrange(3, 290) for _ in range(70)]
    for _ in range(rounds):
        feeds = []
        for slot in draw.sample(range(4), draw.randint(1, 4)):
            if slot not in held or draw.random() < 0.25:
                runner.cache.release(slot)
                own = [draw.randrange(3, 290) for _ in range(draw.choice([0, 1, 9]))]
                held[slot] = common[: draw.choice([1, 20, 32, 45, 64, 70])] + own, []
                runner.cache.admit(slot, held[slot][0])
            continuation = held[slot][1]
            keep = draw.randint(max(len(continuation) - 4, 0), len(continuation))
            continuation[keep:] = [draw.randrange(3, 290) for _ in range(draw.randint(0, 9))]
            settled, new = max(keep - 4, 0), len(continuation) - keep
            feeds.append(Feed(slot, tuple(continuation), draw.randint(1, new + 1), settled))
            for _ in range(draw.choice([0, 0, 2])):
                fork = continuation[: draw.randint(settled, len(continuation))]
                feeds.append(Feed(slot, (*fork, draw.randrange(3, 290)), 1, settled))
        wanted = [reference([*held[f.slot][0], *f.tokens])[-f.wanted :] for f in feeds]
        logits = runner.logits(feeds).cpu()
        assert logits.shape[1] >= 290
        torch.testing.assert_close(
            logits, torch.cat(wanted)[:, : logits.shape[1]], atol=tolerance, rtol=0
        )
