"""A prompt as the engine takes it: in tokens, with all of its settings."""

from dataclasses import dataclass, field
from functools import cached_property

from specfed_mpi.models.passes.cache import Tokens, keyed_blocks
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.protocols.types import Sampling, SamplingParams
from specfed_mpi.replies.formats import ReplyFormat

DRAFT = -1  # This stands for the draft model in mappings that are keyed by worker.


@dataclass(eq=False)
class Retrieval:
    """What the server knows of the prompts that workers build for themselves.

    Each worker puts a passage from its documents before the question, and keeps the result.
    """

    prompts: dict[int, bytes]  # Each worker is sent its `SearchPrompt`, which holds no passage.
    has_documents: bool
    must_weigh: bool  # The weights still await each worker's likelihood of the question.
    # The workers' replies fill in the rest.
    prompt_lengths: dict[int, int] = field(default_factory=dict)
    sources: dict[int, str] = field(default_factory=dict)  # Each is the name of a passage.
    is_unsupported: bool = False  # No passage made the question much likelier.


@dataclass(eq=False)
class Request:
    prompt: Prompt
    samples: list[int]
    params: SamplingParams = field(default_factory=lambda: SamplingParams(Sampling(), ()))
    tokens: dict[int, Tokens] = field(default_factory=dict)  # Each model reads its own prompt.
    max_new_tokens: int = 0
    stops: list[str] = field(default_factory=list)
    logprobs: int | None = None
    error: str | None = None  # This says why the request cannot run.
    rooms: dict[int, int] = field(
        default_factory=dict
    )  # New tokens that each context has room for.
    # On bytes, each model is made to write some text first, such as the space before a reply.
    given: dict[int, str] = field(default_factory=dict)
    spelled: bytes = b""  # On bytes, this is the first worker's prompt.
    retrieval: Retrieval | None = None
    has_own_weights: bool = False  # They come from its row, a router or its question.
    took_part: list[int] | None = None  # Under --min-workers, these workers were present.
    reply: ReplyFormat = field(default_factory=ReplyFormat)
    choices: dict[str, Tokens] = field(default_factory=dict)  # `one_of` gives these their symbols.
    streams: bool = False  # The engine reports text as soon as it is final.
    id: int = -1  # The engine sets this.

    @property
    def parts(self) -> list[Request]:
        """The requests that sequences are made from. A generation has only itself."""
        return [self]

    @property
    def needed_rooms(self) -> list[tuple[Request, int]]:
        """Each part comes with the fewest tokens that must fit after its prompt."""
        return [(self, 1)]

    def params_of(self, model: int) -> SamplingParams:
        return self.params._replace(healed=self.given[model]) if self.given else self.params

    def prompt_length(self, model: int) -> int:
        built = self.retrieval.prompt_lengths if self.retrieval else {}
        return built.get(model) or len(self.tokens[model])

    def is_built_by(self, model: int) -> bool:
        """Whether the model builds its prompt itself, so that the server never sees it."""
        return self.retrieval is not None and model in self.retrieval.prompts

    @cached_property
    def shared_blocks(self) -> dict[int, list[bytes]]:
        """By model, a hash for each cache block of the prompt that other sequences may share."""
        hashes = {
            tokens: [before for before, _ in keyed_blocks(tokens)][1:]
            for tokens in set(self.tokens.values())
        }
        return {
            model: [] if self.is_built_by(model) else hashes[tokens]
            for model, tokens in self.tokens.items()
        }

    @cached_property
    def characters(self) -> str:
        """The first worker's prompt with one character per symbol, so `str.rfind` can search it."""
        return "".join(map(chr, self.spelled or next(iter(self.tokens.values()))))
