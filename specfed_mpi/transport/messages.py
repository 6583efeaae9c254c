"""What the server and the workers say to each other in a round, as MessagePack.

Messages are plain data, and are checked against these types as they are decoded. A record's
`workers` lists those that it concerns, and is None if it concerns them all.
"""

from datetime import datetime
from enum import IntEnum
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from specfed_mpi.prompts.conversations import Conversation
from specfed_mpi.protocols.types import SamplingParams

Audience = tuple[int, ...] | None


class Admission(NamedTuple):
    """Starts the samples of one prompt."""

    workers: Audience
    params: SamplingParams
    prompt: tuple[int, ...] | int  # A number is the id of a request whose prompt the worker built.
    samples: list[tuple[int, int]]  # Each is a slot and a sample's number.


class Entry(NamedTuple):
    """One path through a sequence's tree of guesses."""

    workers: Audience
    slot: int
    committed: int  # This many of the symbols are newly committed, and the rest are guesses.
    wanted: int  # This many positions are answered, ending with the one after the last symbol.
    symbols: tuple[int, ...]


class Writing(NamedTuple):
    """Asks a worker to go further along the paths that it finds likeliest."""

    workers: Audience
    slot: int
    passes: int  # The model runs at most this many times.
    width: int  # Each pass takes at most this many paths one token further.
    room: int  # A path has at most this many tokens after the committed ones.


class Topic(IntEnum):
    MORE_SCORES = 0  # The protocol could not decide a position from the first answers.
    LOGPROBS = 1
    GIVEN_TEXT = 2  # The symbols are a text that follows the prompt, and each gets an answer.


class Question(NamedTuple):
    """Asks about the position that follows some of a sequence's committed symbols."""

    workers: Audience
    slot: int
    topic: Topic
    position: int
    width: int
    symbols: tuple[int, ...]


class Task(NamedTuple):
    """Names a sequence for work that needs no more arguments."""

    workers: Audience
    slot: int


class SearchPrompt(NamedTuple):
    """A conversation, with what its chat template depends on."""

    conversation: Conversation
    uses_chat_template: bool
    date: datetime


class Search(NamedTuple):
    """Asks a worker to find a passage, and to build and keep its own prompt around it."""

    workers: Audience
    request_id: int
    prompt: bytes  # This is a `SearchPrompt` as JSON, which can hold a template's arguments.
    tokens: tuple[int, ...]  # This is the prompt without a passage, as the server prepared it.
    is_weighed: bool = True  # The worker will be asked for its likelihood of the question.


class Message(Struct, array_like=True):
    """One round's request. The commonest fields come first, since `trimmed` drops an empty end."""

    working: Audience = ()  # These workers have a model to run, and take turns on shared cores.
    entries: list[Entry] = []
    released: list[int] = []  # These slots are free again.
    admitted: list[Admission] = []
    writings: list[Writing] = []
    questions: list[Question] = []
    prompt_pieces: list[Task] = []  # The worker reads the next piece of each long prompt.
    weighings: list[Task] = []  # The worker gives its likelihood of each question.
    reweighted: list[tuple[int, tuple[float, ...]]] = []  # Each is a slot and its new weights.
    searches: list[Search] = []
    forgotten: list[int] = []  # These requests have ended, so their built prompts can go.
    clears_caches: bool = False  # Every sequence and every cached prefix is dropped first.


class Found(NamedTuple):
    """All that leaves a worker about a prompt that it has built."""

    prompt_length: int
    source: str | None = None
    error: str | None = None


class Likelihood(NamedTuple):
    """The log-probability of a question's tokens, after the worker's passage and without it."""

    with_passage: float
    without_passage: float


class Written(NamedTuple):
    """A run of answers along one of a worker's own paths. Each one's best token leads on."""

    start: tuple[int, ...]  # These tokens lead from the committed ones to the first answer.
    answers: bytes


class WorkerReply(Struct, array_like=True):
    """One worker's reply. Each part follows the order of the request's records."""

    positions: bytes = b""  # These are the Top-K buffers for the entries' positions.
    covers: bytes = b""  # On bytes, these say which positions were answered.
    answers: bytes = b""  # These are the buffers for the questions.
    written: list[list[Written]] = []
    passes: int = 0  # The model ran this many times, if the worker was asked to write on.
    # The model gave NaN for the positions and the answers with these numbers, which are left out.
    failed_positions: list[int] = []
    failed_answers: list[int] = []
    has_more_pieces: list[bool] = []
    likelihoods: list[Likelihood | None] = []
    found: list[tuple[int, Found]] = []  # Each comes with its request's id.


def trimmed(message: Message | WorkerReply) -> list[Any]:
    """Gives the fields to encode. Empty ones at the end are left to decode as their defaults."""
    fields = list(astuple(message))
    while len(fields) > 1 and not fields[-1]:
        fields.pop()
    return fields
