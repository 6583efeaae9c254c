"""A prompt as the engine takes it: in tokens, with all of its settings."""

from dataclasses import dataclass, field
from functools import cached_property

from specfed_mpi.models.passes.cache import Tokens, keyed_blocks
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.protocols.types import Sampling, SamplingParams

DRAFT = -1  # stands for the draft model where workers have their numbers


@dataclass(eq=False)
class Request:
    prompt: Prompt
    samples: list[int]
    params: SamplingParams = field(default_factory=lambda: SamplingParams(Sampling(), ()))
    tokens: dict[int, Tokens] = field(default_factory=dict)  # by the models that read it
    max_new_tokens: int = 0
    context_left: int = 0
    stops: list[str] = field(default_factory=list)
    logprobs: int | None = None
    error: str | None = None  # why it cannot run
    # On bytes, by model: what it is made to write first, and a worker's tokens that then still fit.
    given: dict[int, str] = field(default_factory=dict)
    rooms: dict[int, int] = field(default_factory=dict)
    spelled: bytes = b""  # the first worker's prompt

    def params_of(self, model: int) -> SamplingParams:
        return self.params._replace(healed=self.given[model]) if self.given else self.params

    @cached_property
    def shared_blocks(self) -> dict[int, list[bytes]]:
        """By model, a hash for each block that other sequences may share."""
        hashes = {
            tokens: [before for before, _ in keyed_blocks(tokens)][1:]
            for tokens in set(self.tokens.values())
        }
        return {model: hashes[tokens] for model, tokens in self.tokens.items()}

    @cached_property
    def characters(self) -> str:
        """One for each symbol of the first worker's prompt, so that str.rfind can search it."""
        return "".join(map(chr, self.spelled or next(iter(self.tokens.values()))))
