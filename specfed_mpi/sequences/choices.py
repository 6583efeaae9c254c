"""Finds the probability with which a sample under `one_of` would have taken each choice.

The choices' symbols form a tree. At each fork, the grammar leaves the ensemble's probabilities of
the branches, scaled to sum to 1. So the workers read the tree only as far as its last forks.
"""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.protocols.likelihoods import Inquiry, Likelihoods
from specfed_mpi.protocols.types import Need, SamplingParams
from specfed_mpi.replies.parsing import reply_columns
from specfed_mpi.sequences.request import DRAFT
from specfed_mpi.sequences.scoring import Window, WindowSequence
from specfed_mpi.sequences.sequence import Generation, TokenSequence

Forks = dict[Tokens, Tokens]  # The symbols before a fork give the symbols of its branches.
_LEAST_LOG = -1e4  # This stands for a probability of 0, so that no sum is NaN.


class BranchInquiry(Inquiry):
    """Gives the branches' log-probabilities as `top`. A product's lack their common normaliser."""

    def __init__(self, params: SamplingParams, branches: Tokens) -> None:
        super().__init__(params.weights, branches[0], len(branches))
        self._branches, self._is_product = branches, params.sampling.is_product

    def advance(self) -> Likelihoods | list[Need]:
        answers, branches = self._answers, self._branches
        if not any(answer.scores for answer in answers.values()):
            return [Need(worker, 0, branches) for worker in answers]
        sent = [[answer.scores[symbol] for symbol in branches] for answer in answers.values()]
        logs = np.maximum(sent, _LEAST_LOG)  # [workers, branches]
        weights = np.array([[self._weights[worker]] for worker in answers])
        if self._is_product:
            mixed = (weights * logs).sum(0)
        else:
            mixed = np.logaddexp.reduce(logs + np.log(weights))
        return self._result({}, dict(zip(branches, mixed.tolist(), strict=True)))


class ForkSequence(WindowSequence):
    """A path through the tree of choices, which is scored at its forks."""

    def __init__(self, window: Window, sample: int, forks: Forks) -> None:
        super().__init__(window, sample)
        self._forks = forks
        self.logs: dict[Tokens, dict[int, float]] = {}  # The keys are those of `forks`.

    def inquiries(self) -> dict[int, Inquiry]:
        """The keys are positions in the window."""
        params = self.request.params
        return {len(start): BranchInquiry(params, ends) for start, ends in self._forks.items()}

    def keep_likelihoods(self, position: int, found: Likelihoods) -> None:
        self.logs[tuple(self.window.symbols[:position])] = dict(found.top)
        if len(self.logs) == len(self._forks):
            self.finish_reason = self.finish_reason or "stop"


def _forks(paths: list[Tokens]) -> Forks:
    branches: dict[Tokens, set[int]] = defaultdict(set)
    for path in paths:
        for length, symbol in enumerate(path):
            branches[path[:length]].add(symbol)
    return {start: tuple(sorted(ends)) for start, ends in branches.items() if len(ends) > 1}


def _readings(forks: Forks, are_tokens: bool) -> dict[Tokens, Forks]:
    """Returns the paths that workers read, each with the forks that it scores.

    One position gives all of a fork's tokens. A byte's probability includes the cuts that it
    wakes, so each byte must be read.
    """
    readings: dict[Tokens, Forks] = {}
    scored: set[Tokens] = set()  # Each of these is a fork's start and one of its branches.
    for start in sorted(forks, key=len, reverse=True):
        for path in ((*start, branch) for branch in forks[start]):
            for length in range(len(path)):
                if (before := path[:length]) in forks and path[: length + 1] not in scored:
                    branches = forks[before] if are_tokens else (path[length],)
                    readings.setdefault(path, {})[before] = branches
                    scored.update((*before, branch) for branch in branches)
    return readings


class ChoiceScoring:
    """Scores the choices after the reasoning of a generation that has finished."""

    def __init__(self, generation: Generation) -> None:
        self.generation, request = generation, generation.request
        self.sequences: list[ForkSequence] = []
        self.unfinished = 0  # This many of its sequences are still to end.
        output = tuple(generation.symbols[:-1])
        taken = [choice for choice, path in request.choices.items() if output[-len(path) :] == path]
        if not (taken and generation.is_complete):
            return
        reply = reply_columns(request.reply, generation.sample, generation.output().text, True)
        if "tool_calls" in reply:
            return
        content = reply.get("content", generation.output().text)
        generation.choice = content if content in taken else max(taken, key=len)
        reasoning = output[: -len(request.choices[generation.choice])]
        # Only a choice that starts another needs an end symbol to tell them apart.
        starts = {path[:length] for path in request.choices.values() for length in range(len(path))}
        ends = [(end,) for end in generation.end_symbols]
        self._paths = {
            path + end: choice
            for choice, path in request.choices.items()
            for end in (ends if path in starts else [()])
        }
        readings = _readings(_forks(list(self._paths)), isinstance(generation, TokenSequence))
        before = generation.tokens_before(len(reasoning))
        if before + max(map(len, readings), default=0) > min(request.rooms.values()):
            return
        plain = replace(
            request,
            params=request.params._replace(grammar="", penalties=None),
            tokens={worker: tokens for worker, tokens in request.tokens.items() if worker != DRAFT},
            logprobs=None,
        )
        for path, forks in readings.items():
            window = Window(plain, list(path), before + len(path) - 1, 0)
            self.sequences.append(ForkSequence(window, generation.sample, forks))
            self.sequences[-1].symbols = list(reasoning)
        self.unfinished = len(readings)
        if not readings:
            self.finish()

    def finish(self) -> Generation:
        """Returns the generation with its result, once all the sequences have ended."""
        if error := next((sequence.error for sequence in self.sequences if sequence.error), None):
            self.generation.fail(error)
            return self.generation
        logs: dict[Tokens, dict[int, float]] = defaultdict(dict)
        for sequence in self.sequences:
            for start, found in sequence.logs.items():
                logs[start] |= found
        totals = {start: np.logaddexp.reduce(list(one.values())) for start, one in logs.items()}
        probabilities = dict.fromkeys(self.generation.request.choices, 0.0)
        for path, choice in self._paths.items():
            passed = (path[:length] for length in range(len(path)) if path[:length] in totals)
            probabilities[choice] += math.exp(
                sum(logs[s][path[len(s)]] - totals[s] for s in passed)
            )
        self.generation.choice_probabilities = probabilities
        return self.generation
