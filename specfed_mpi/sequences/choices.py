"""Finds the probability with which a sample under `one_of` would have taken each choice.

The choices' symbols form a tree. At each fork, the grammar leaves the ensemble's probabilities of
the branches, scaled to sum to 1. So each choice is scored as far as its last fork.
"""

import math
from collections import defaultdict
from dataclasses import replace

from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.replies.parsing import reply_columns
from specfed_mpi.sequences.request import DRAFT
from specfed_mpi.sequences.scoring import Window, WindowSequence
from specfed_mpi.sequences.sequence import Generation


def _paths_to_last_fork(choices: dict[str, Tokens], ends: set[int]) -> list[tuple[str, Tokens]]:
    """A choice that starts another has a path for each end symbol, and any other has one."""
    branches: dict[Tokens, set[int | None]] = defaultdict(set)
    for path in choices.values():
        for length, symbol in enumerate((*path, None)):
            branches[path[:length]].add(symbol)
    paths = []
    for choice, path in choices.items():
        forks = [n for n in range(len(path) + 1) if len(branches[path[:n]]) > 1]
        if len(path) in forks:
            paths += [(choice, (*path, end)) for end in sorted(ends)]
        elif forks:
            paths.append((choice, path[: forks[-1] + 1]))
    return paths


class ChoiceScoring:
    """Scores the choices after the reasoning of a generation that has finished."""

    def __init__(self, generation: Generation) -> None:
        self.generation, request = generation, generation.request
        self._windows: list[tuple[str, WindowSequence]] = []
        self.unfinished = 0  # This many of its sequences are still to end.
        output = tuple(generation.symbols[:-1])
        taken = [choice for choice, path in request.choices.items() if output[-len(path) :] == path]
        if not (taken and generation.is_complete):
            return
        reply = reply_columns(request.reply, generation.sample, generation.output().text, True)
        if "tool_calls" in reply:
            return
        generation.choice = max(taken, key=lambda choice: len(request.choices[choice]))
        reasoning = output[: -len(request.choices[generation.choice])]
        plain = replace(
            request,
            params=request.params._replace(grammar="", penalties=None),
            tokens={worker: tokens for worker, tokens in request.tokens.items() if worker != DRAFT},
            logprobs=None,
        )
        paths = _paths_to_last_fork(request.choices, generation.end_symbols)
        before = generation.tokens_before(len(reasoning))
        if before + max((len(path) for _, path in paths), default=0) > min(request.rooms.values()):
            return
        for choice, path in paths:
            window = Window(plain, list(path), before + len(path) - 1, 0)
            self._windows.append((choice, sequence := WindowSequence(window, generation.sample)))
            sequence.symbols = list(reasoning)
        self.unfinished = len(paths)
        if not paths:
            generation.choice_probabilities = {generation.choice: 1.0}

    @property
    def sequences(self) -> list[WindowSequence]:
        return [sequence for _, sequence in self._windows]

    def finish(self) -> Generation:
        """Returns the generation with its result, once all the sequences have ended."""
        if error := next((sequence.error for sequence in self.sequences if sequence.error), None):
            self.generation.fail(error)
            return self.generation
        forks: dict[Tokens, dict[int, float]] = defaultdict(dict)
        for window in (sequence.window for sequence in self.sequences):
            for length, (symbol, found) in enumerate(
                zip(window.symbols, window.found, strict=True)
            ):
                forks[tuple(window.symbols[:length])][symbol] = found.logprob
        shares = {before: _normalised(logs) for before, logs in forks.items()}
        found_for = dict.fromkeys(self.generation.request.choices, 0.0)
        for choice, sequence in self._windows:
            path = tuple(sequence.window.symbols)
            found_for[choice] += math.prod(shares[path[:n]][s] for n, s in enumerate(path))
        self.generation.choice_probabilities = found_for
        return self.generation


def _normalised(logs: dict[int, float]) -> dict[int, float]:
    best = max(logs.values())
    weights = {symbol: 1.0 if log == best else math.exp(log - best) for symbol, log in logs.items()}
    total = sum(weights.values())
    return {symbol: weight / total for symbol, weight in weights.items()}
