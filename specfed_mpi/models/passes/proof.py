"""Holds a route to transformers' own uncached pass, on a probe that rolls back and branches."""

from functools import cached_property
from typing import Any

import torch

from specfed_mpi.errors import JobEnd
from specfed_mpi.models.passes.forward import Forward, Transformer, Unfit
from specfed_mpi.models.passes.runner import Feed, Runner

PROBE_BLOCKS, PROBE_ROWS = 8, 8
_LENGTH, _PROMPT = 6, 2  # tokens of each of two texts. Together they are one tile of rows.
_WORDS, _IDS = "There is a small house The river was full of cold water", 1000
# Of a row's error, against the spread of its logits.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 5e-4, 0.25


class Proof:
    def __init__(self, transformer: Transformer, tokenizer: Any, size: int, rounds: bool) -> None:
        """rounds: the arithmetic has fewer bits than float32."""
        self._transformer, self._rounds = transformer, rounds
        added = tokenizer.added_tokens_decoder
        # A model rounds worse on nonsense. The other ids serve a tokenizer that lacks these words.
        ids = [*tokenizer.encode(_WORDS, add_special_tokens=False), *range(len(tokenizer))[:_IDS]]
        ids = [id_ for id_ in dict.fromkeys(ids) if id_ < size and id_ not in added]
        tokens = (ids * (2 * _LENGTH + 1))[: 2 * _LENGTH + 1]
        if (start := tokenizer.bos_token_id) is not None and start < size:
            tokens = [start, *tokens[:-1]]  # some models are erratic without it
        self._texts, self._wrong = (tokens[:_LENGTH], tokens[_LENGTH:-1]), tokens[-1]

    @cached_property
    @torch.inference_mode()
    def reference(self) -> torch.Tensor:
        """[text, position, head size]"""
        texts = torch.tensor(self._texts, device=self._transformer.device)
        columns = torch.arange(_LENGTH, device=texts.device)
        logits, _ = self._transformer(texts, columns, use_cache=False)
        if not logits.amax(-1).isfinite().all():
            raise JobEnd(
                "transformers' own pass gave NaN or infinite logits. The model's weights may be "
                "damaged, or a 16-bit --dtype may have overflowed."
            )
        return logits

    def _script(self) -> list[list[Feed]]:
        first, second = (tuple(text[_PROMPT:]) for text in self._texts)
        return [
            [Feed(0, (first[0], self._wrong), 3), Feed(1, (), 1)],
            [
                Feed(0, (*first[:2], self._wrong), 2, 2),
                Feed(0, first[:3], 1, 2),
                Feed(1, second, 4),
            ],
            [Feed(0, first, 1, 3)],
        ]

    def check(self, forward: Forward, states: int) -> None:
        reference = self.reference
        runner = Runner(forward, PROBE_BLOCKS, PROBE_ROWS, PROBE_ROWS, states)
        for slot, text in enumerate(self._texts):
            runner.cache.admit(slot, text[:_PROMPT])
        ours, wanted = [], []
        for feeds in self._script():
            rows = iter(runner.logits(feeds))
            for feed in feeds:
                tokens = [*self._texts[feed.slot][:_PROMPT], *feed.tokens]
                for at in range(len(tokens) - feed.wanted, len(tokens)):
                    row = next(rows)
                    if tokens[at] == self._texts[feed.slot][at]:
                        ours.append(row)
                        wanted.append(reference[feed.slot, at])
        self._compare(torch.stack(ours), torch.stack(wanted))

    def _compare(self, ours: torch.Tensor, reference: torch.Tensor) -> None:
        # Some models give impossible tokens the lowest number that there is.
        wanted = reference.float().clamp(min=-1e4)
        floor = torch.finfo(reference.dtype).eps * wanted.norm(dim=1)  # the reference's rounding
        spread = (wanted - wanted.mean(1, keepdim=True)).norm(dim=1)
        errors = ((ours.clamp(min=-1e4) - wanted).norm(dim=1) - floor) / (spread + floor + 1e-30)
        # Rounding may tip one row's choice of experts.
        error = float(errors.topk(1 + self._rounds).values[-1])
        tolerance = _ROUNDED_TOLERANCE if self._rounds else _EXACT_TOLERANCE
        if errors.isnan().any() or error > tolerance:
            raise Unfit(f"its logits are {error:.1%} away from transformers' own")
