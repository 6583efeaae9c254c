"""Constrained output by its definition, with nothing from specfed_mpi or llguidance.

A constraint is a regular expression over bytes, which the `regex` package matches in part.
"""

from functools import cache

import byte_oracle
import numpy as np
import oracle
import regex
import torch


class Language:
    def __init__(self, pattern):
        self._pattern = regex.compile(pattern.encode(), regex.S)

    def holds(self, text):
        return bool(self._pattern.fullmatch(text))

    def can_start_with(self, text):
        return bool(self._pattern.fullmatch(text, partial=True))

    def next_bytes(self, text):
        return [byte for byte in range(255) if self.can_start_with(text + bytes([byte]))]

    def forced_text(self, text):
        forced = b""
        while not self.holds(text + forced) and len(only := self.next_bytes(text + forced)) == 1:
            forced += bytes(only)
        return forced


@cache
def allowed(name, language, tokens, ends):
    """The tokens that may follow. Forced text is split as the model's tokenizer splits it."""
    spelled = {t: text for t, text in byte_oracle.spellings(name).items() if t not in ends}
    text = b"".join(spelled[token] for token in tokens)
    fitting = [t for t, more in spelled.items() if language.can_start_with(text + more)]
    if not fitting:
        return [ends[0]]
    forced = language.forced_text(text)
    for start in range(len(forced)):
        # A token that could cover the end of the forced text and more is the models' to choose.
        longer = (
            s for s in spelled.values() if s.startswith(forced[start:]) and s != forced[start:]
        )
        if any(language.can_start_with(text + forced[:start] + one) for one in longer):
            break
    else:
        start = len(forced)
    usual = oracle.load(name)[1].encode(forced.decode(), add_special_tokens=False)
    if usual and len(spelled[usual[0]]) <= start:
        return usual[:1]
    return [*fitting, *ends] if language.holds(text) else fitting


def mixed(logs, is_allowed, weights, temperature=1.0, on_models=False, is_product=False, **filters):
    """Returns the next symbol's logarithms, unscaled. `logs` are the workers' [workers, V]."""
    logs, weights = torch.tensor(np.array(logs)), torch.tensor(weights).double() / sum(weights)
    if on_models and temperature:
        logs = (logs / temperature).log_softmax(-1)
    logs = logs.masked_fill(~torch.tensor(is_allowed), -torch.inf)
    filtering = 1 if on_models else temperature or 1
    kept = torch.stack([oracle.support(row, filtering, **filters) for row in logs])
    if is_product:
        return (weights @ logs.nan_to_num(neginf=0)).masked_fill(~kept[0], -torch.inf).numpy()
    if temperature:  # The filters move a worker's share about among its allowed symbols.
        shares = logs.logsumexp(-1, keepdim=True)
        logs = logs.masked_fill(~kept, -torch.inf).log_softmax(-1) + shares
    return (logs + weights.log()[:, None]).logsumexp(0).numpy()


def next_logs(workers, prompts, tokens, allowed_tokens, weights=None, bias=None, **sampling):
    logs = []
    for name, prompt in zip(workers, prompts, strict=True):
        read = oracle.prompt_tokens(name, prompt)
        row = oracle.penalised(oracle.logits(name, read + list(tokens))[-1], [], [], bias=bias)
        logs.append(row.double().log_softmax(-1).numpy())
    is_allowed = np.isin(np.arange(len(logs[0])), allowed_tokens)
    return mixed(logs, is_allowed, list(weights or [1] * len(workers)), **sampling)


def _winner(logs, place, temperature=1.0, on_models=False, **_):
    exponent = 1.0 if temperature and on_models else temperature
    return int(np.argmax(logs - exponent * np.log(oracle.noise(*place, range(len(logs))))))


def generate(workers, prompts, language, place, limit, ends, **options):
    """`place` is the seed, the prompt's index and the sample's number."""
    tokens = ()
    while len(tokens) < limit and not set(tokens) & set(ends):
        choices = allowed(workers[0], language, tokens, ends)
        logs = next_logs(workers, prompts, tokens, choices, **options)
        tokens += (_winner(logs, (*place, len(tokens)), **options),)
    return list(tokens)


class Reader(byte_oracle.Reader):
    """A sleeping cut competes only with the bytes that the constraint allows."""

    def __init__(self, name, prompt, given, language):
        self._language, self._given = language, len(given)
        super().__init__(name, prompt, given)

    def is_allowed(self):
        if len(self.text) < self._given:
            return np.ones(256, bool)
        output = self.text[self._given :]
        bytes_ = np.isin(range(255), self._language.next_bytes(output))
        return np.append(bytes_, self._language.holds(output))

    def total(self):
        return self.masses() @ self.is_allowed()


def generate_bytes(readers, place, weights=None, **sampling):
    """The language must be finite."""
    data = b""
    while True:
        floor = 1e-8 * sampling.get("is_product", False)
        with np.errstate(divide="ignore"):
            each = np.log([reader.distribution() + floor for reader in readers])
        logs = mixed(each, readers[0].is_allowed(), weights or [1] * len(readers), **sampling)
        if (symbol := _winner(logs, (*place, len(data)), **sampling)) == byte_oracle.END:
            return data.decode()
        data += bytes([symbol])
        for reader in readers:
            reader.read(symbol)
