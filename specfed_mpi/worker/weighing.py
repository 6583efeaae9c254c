"""How likely a worker's model finds a question, after its passage and without it."""

import math

import numpy as np
import torch

from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.transport.messages import Likelihood
from specfed_mpi.worker.reader import Reader
from specfed_mpi.worker.retrieving import BuiltPrompt, MarkedPrompt


@torch.inference_mode()
def _log_probabilities(reader: Reader, prompts: dict[int, MarkedPrompt]) -> dict[int, float]:
    """Sums over each question's tokens. Each slot's prompt must be its reading's tokens.

    The logits of a prompt's last token cannot be left out, so rows after the question are skipped.
    """
    feeds, rows, columns = [], [], []
    for slot, (tokens, question) in prompts.items():
        feeds.append(Feed(slot, (), len(tokens) + 1 - question.start))
        rows += [slot if n in question else None for n in range(question.start, len(tokens) + 1)]
        columns += [*tokens[question.start :], 0]
    places = np.searchsorted(reader.tokens, columns).clip(max=len(reader.tokens) - 1)
    is_known, logs = reader.tokens[places] == columns, list[float]()
    for passed in reader.runner.passes(feeds):
        for logits in passed.split(max(reader.limits.chunk // (4 * passed.shape[1]), 1)):
            wanted = torch.from_numpy(places[len(logs) : len(logs) + len(logits), None])
            logs += logits.log_softmax(-1).gather(1, wanted.to(logits.device))[:, 0].tolist()
    terms: dict[int, list[float]] = {slot: [] for slot in prompts}
    for row_slot, known, log in zip(rows, is_known, logs, strict=True):
        if row_slot is not None and known:  # An added token that other workers lack is left out.
            terms[row_slot].append(log)
    return {slot: math.fsum(values) for slot, values in terms.items()}


def _read(reader: Reader, prompts: dict[int, MarkedPrompt]) -> dict[int, float]:
    """A reading that is not its sequence's prompt borrows a negative slot, which is free."""
    cache, sequences = reader.runner.cache, reader.sequences
    used = {s: s if one.tokens == sequences[s].prompt else ~s for s, one in prompts.items()}
    borrowers = [slot for slot in prompts if used[slot] < 0]
    for slot in borrowers:
        cache.admit(~slot, prompts[slot].tokens, sequences[slot].adapter)
        cache.sequences[~slot].lasting_tokens = prompts[slot].question.start
    logs = _log_probabilities(reader, {used[slot]: one for slot, one in prompts.items()})
    for slot in borrowers:
        cache.release(~slot)
    return {slot: logs[used[slot]] for slot in prompts}


def weigh(reader: Reader, prompts: dict[int, BuiltPrompt]) -> list[Likelihood | None]:
    """`prompts` is keyed by slot. A model that gives NaN gets None.

    The two kinds of reading run in turn, so that they fit the blocks that the server has reserved.
    """
    without = _read(reader, {slot: one.without_passage for slot, one in prompts.items()})
    longer = {s: p.with_passage for s, p in prompts.items() if p.with_passage != p.without_passage}
    after = without | _read(reader, longer)
    pairs = (Likelihood(after[slot], without[slot]) for slot in prompts)
    return [pair if all(map(math.isfinite, pair)) else None for pair in pairs]
