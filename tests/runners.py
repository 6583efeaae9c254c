"""Loads a runner by any route, and holds it to a reference."""

import os
import random

import torch

from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes.routes import Routes
from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.models.text.vocabulary import Vocabulary
from specfed_mpi.system.threads import use_threads


def card_of(name):
    return LocalModel(ModelSpec(name)).card


def loaded(name, mode=None, **options):
    """Returns the model and its footprint."""
    use_threads(int(os.environ.get("OMP_NUM_THREADS", 2)))  # a job may have left one
    model = LocalModel(ModelSpec(name, **{"device": "cpu"} | options))
    model._mode = mode or model._mode
    model.fetch()
    return model, model.load()


def load(name, blocks=40, mode=None, route=None, **options):
    """Returns a runner that takes `route`, or by default one that has not stepped down."""
    model, footprint = loaded(name, mode, **options)
    assert model.route.name == route if route else not footprint.notes, footprint.notes
    return runner_of(model, blocks)


def only_route(monkeypatch, name):
    every_route = Routes.__iter__
    monkeypatch.setattr(
        Routes, "__iter__", lambda routes: (r for r in every_route(routes) if r.name == name)
    )


def runner_of(model, blocks=40):
    return model.runner(Vocabulary([model.card]).worker_view(0), blocks, 20)


def exercise(runner, reference, tolerance=2e-4, rounds=12, rare_token=None):
    """Runs ragged batches with shared prefixes, rejections, branches, and slots that are reused.

    `rare_token` is put into about half of the continuations. The reference may give NaN after it.
    """
    draw, held = random.Random(0), {}
    common = [draw.randrange(3, 290) for _ in range(70)]
    for _ in range(rounds):
        feeds = []
        for slot in draw.sample(range(4), draw.randint(1, 4)):
            if slot not in held or draw.random() < 0.25:
                runner.cache.release(slot)
                ending = [draw.randrange(3, 290) for _ in range(draw.choice([0, 1, 9]))]
                held[slot] = common[: draw.choice([1, 20, 32, 45, 64, 70])] + ending, []
                runner.cache.admit(slot, held[slot][0])
            continuation = held[slot][1]
            keep = draw.randint(max(len(continuation) - 4, 0), len(continuation))
            continuation[keep:] = [draw.randrange(3, 290) for _ in range(draw.randint(0, 9))]
            if rare_token and len(continuation) > keep and draw.random() < 0.5:
                continuation[draw.randrange(keep, len(continuation))] = rare_token
            settled, new = max(keep - 4, 0), len(continuation) - keep
            feeds.append(Feed(slot, tuple(continuation), draw.randint(1, new + 1), settled))
            for _ in range(draw.choice([0, 0, 2])):
                fork = continuation[: draw.randint(settled, len(continuation))]
                feeds.append(Feed(slot, (*fork, draw.randrange(3, 290)), 1, settled))
        wanted = [reference([*held[f.slot][0], *f.tokens])[-f.wanted :] for f in feeds]
        logits = runner.logits(feeds).cpu()
        assert logits.shape[1] >= 290
        wanted = torch.cat(wanted)[:, : logits.shape[1]]
        torch.testing.assert_close(
            logits, wanted, atol=tolerance, rtol=0, equal_nan=bool(rare_token)
        )
