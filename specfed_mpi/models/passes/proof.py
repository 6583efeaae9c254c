"""Checks a route against transformers' own uncached pass, on a probe of two texts.

The short text is rolled back and branches. The long one goes on into a second block of the cache.
"""

from itertools import cycle, islice
from typing import Any

import torch

from specfed_mpi.errors import JobEnd
from specfed_mpi.models.passes.cache import BLOCK, Tokens
from specfed_mpi.models.passes.forward import Forward, Transformer, Unfit, are_finite
from specfed_mpi.models.passes.runner import Feed, Runner

# These count tokens. Each row costs a CPU time at every start, so the long prompt goes just so far
# into its second block that a fault there stands out from 16-bit rounding.
_SHORT_PROMPT, _LONG_PROMPT, _CONTINUATION = 2, BLOCK + 7, 4
PROBE_BLOCKS, PROBE_ROWS = 8, 44  # both prompts fit in the first pass
# A model rounds worse on nonsense, so the probe is prose, in which no word comes twice.
_PROSE = (
    "There is a small house The river was full of cold water when we came down from the hills that "
    "morning, and two old men were sitting on its bank with their dogs. They told us how to find "
    "our way back home before it got dark"
)
_SPARE_IDS = 1000  # serve a tokenizer that lacks those words
# These bound a row's error, as a share of the spread of its logits.
_TOLERANCES = {"float32": 5e-4, "int16": 0.02, "int8": 0.25, "bfloat16": 0.25, "float16": 0.25}


class Proof:
    def __init__(
        self, transformer: Transformer, tokenizer: Any, size: int, arithmetic: str
    ) -> None:
        """`size` is the head's size."""
        self._transformer, self._arithmetic = transformer, arithmetic
        self._references: dict[Tokens, torch.Tensor] = {}
        # The two texts take the first and the last adapter, so that their passes mix adapters.
        counts = (len(update.ranks) for update in transformer.updates.values())
        self._adapters = 0, max(counts, default=1) - 1
        added, start = tokenizer.added_tokens_decoder, tokenizer.bos_token_id
        ids = tokenizer.encode(_PROSE, add_special_tokens=False)
        ids = dict.fromkeys([*ids, *range(len(tokenizer))[:_SPARE_IDS]])
        tokens = cycle(id_ for id_ in ids if id_ < size and id_ not in added)
        # Some models are erratic without their start token.
        opening = (start,) if start is not None and start < size else ()
        self._short, self._long = (
            (*opening, *islice(tokens, prompt + _CONTINUATION - len(opening)))
            for prompt in (_SHORT_PROMPT, _LONG_PROMPT)
        )
        self._wrong = next(tokens)

    @torch.inference_mode()
    def _reference(self, text: Tokens, adapter: int) -> torch.Tensor:
        """Returns the logits [rows, head size] from the prompt's last token to the text's end."""
        if text not in self._references:
            tokens = torch.tensor([text], device=self._transformer.device)
            columns = torch.arange(len(text), device=tokens.device)[-_CONTINUATION - 1 :]
            logits, _ = self._transformer(tokens, columns, adapters=adapter, use_cache=False)
            if not are_finite(logits):
                raise JobEnd(
                    "transformers' own pass gave NaN or infinite logits. The model's weights may "
                    "be damaged, or a 16-bit --dtype may have overflowed."
                )
            self._references[text] = logits[0]
        return self._references[text]

    def _script(self, short: Tokens, long: Tokens) -> list[list[Feed]]:
        """Returns the feeds of each pass, given the two texts' continuations."""
        return [
            [Feed(0, (short[0], self._wrong), 3), Feed(1, (), 1)],
            [Feed(0, (*short[:2], self._wrong), 2, 2), Feed(0, short[:3], 1, 2), Feed(1, long, 4)],
            [Feed(0, short, 1, 3)],
        ]

    def check(self, forward: Forward, states: int, context: int) -> None:
        """Raises Unfit if the route's logits differ. `context` is the model's most tokens."""
        texts = self._short, self._long[: max(context, len(self._short))]
        references = list(map(self._reference, texts, self._adapters, strict=True))
        runner = Runner(forward, PROBE_BLOCKS, PROBE_ROWS, PROBE_ROWS, states)
        for slot, text in enumerate(texts):
            runner.cache.admit(slot, text[:-_CONTINUATION], self._adapters[slot])
        continuations = [text[-_CONTINUATION:] for text in texts]
        ours, wanted = [], []
        for feeds in self._script(*continuations):
            rows = iter(runner.logits(feeds))
            for slot, tokens, count, _ in feeds:
                for length in range(len(tokens) - count + 1, len(tokens) + 1):
                    row = next(rows)
                    if tokens[:length] == continuations[slot][:length]:
                        ours.append(row)
                        wanted.append(references[slot][length])
        self._compare(torch.stack(ours), torch.stack(wanted))

    def _compare(self, ours: torch.Tensor, reference: torch.Tensor) -> None:
        # Some models give impossible tokens the lowest number that there is.
        wanted = reference.float().clamp(min=-1e4)
        floor = torch.finfo(reference.dtype).eps * wanted.norm(dim=1)  # the reference's rounding
        spread = (wanted - wanted.mean(1, keepdim=True)).norm(dim=1)
        errors = ((ours.clamp(min=-1e4) - wanted).norm(dim=1) - floor) / (spread + floor + 1e-30)
        # Rounding may tip one row's choice of experts.
        error = float(errors.topk(1 if self._arithmetic == "float32" else 2).values[-1])
        if errors.isnan().any() or error > _TOLERANCES[self._arithmetic]:
            raise Unfit(f"its logits are {error:.1%} away from transformers' own")
