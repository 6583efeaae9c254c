"""What a coordinator and a site send each other, as MessagePack.

The coordinator sends a `Greeting`, a `Start`, and then each `Round`. The site answers every frame
with one of its own, in order. No frame has a field for a path, a model's name or code.
"""

import hashlib
import re
import textwrap
from typing import Annotated, Literal

from msgspec import DecodeError, Meta, Raw, Struct, msgpack
from msgspec.structs import replace

from specfed_mpi.errors import Malformed, printable
from specfed_mpi.transport.set_up import ReaderConfig

MOST_FRAME_BYTES = 2**27  # A frame may hold a tokenizer, whole distributions or many long prompts.
MOST_IDS = 2**21  # No model's head has more rows than this.
# A site that restarts may find less memory free than it first offered. It keeps this much spare.
SPARE_BLOCKS = 1.3
# A site is told that it is this worker of three. The other two stand for all the rest.
SITE_WORKER = 1
THINK_BLOCK = re.compile(r"(<think>\s{0,8})?(</think>\s{0,8})?\Z")

Text = Annotated[str, Meta(max_length=1000)]
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{8,64}\Z")]
ThinkBlock = Annotated[str, Meta(pattern=rf"\A{THINK_BLOCK.pattern}")]
Count = Annotated[int, Meta(ge=0, le=2**48)]
Positive = Annotated[int, Meta(ge=1, le=2**48)]
TokenName = Literal["bos", "eos", "unk", "sep", "pad", "cls", "mask"]


class TemplateOutline(Struct, frozen=True):
    """All that the coordinator learns of a site's chat template."""

    reply_space: Annotated[str, Meta(pattern=r"\A\s{0,8}\Z")]  # It puts this before a reply.
    # Its generation prompt ends with these open or empty think blocks, where the template's
    # argument `enable_thinking` is absent, true and false.
    think_blocks: tuple[ThinkBlock, ThinkBlock, ThinkBlock]
    signs: Text  # These show which of the known formats it has for reasoning and tool calls.


class PublicCard(Struct, frozen=True):
    """What the coordinator must know of a site's model to split and join text."""

    tokenizer: str  # This is the content of a tokenizer.json, or empty if the coordinator has it.
    named_tokens: tuple[tuple[TokenName, Text], ...]
    splits_special_tokens: bool
    end_tokens: Annotated[frozenset[Count], Meta(max_length=256)]
    context: Positive
    head_size: Annotated[int, Meta(ge=1, le=MOST_IDS)]
    template: TemplateOutline | None


class PublicDocuments(Struct):
    version: Digest
    files: Count
    passages: Count


class SiteModel(Struct):
    """Identifies what a site computes. None of it may change during a run."""

    card: PublicCard
    revision: Digest  # This covers the weights and the templates.
    arithmetic: Annotated[str, Meta(pattern=r"\A[a-z0-9_]{1,32}\Z")]
    documents: PublicDocuments | None


class Greeting(Struct, array_like=True, tag=0):
    job: Text  # This tells one job from the next, in the site's log.
    user: Text
    known_tokenizer: Text = ""  # The coordinator has the tokenizer with this digest from the site.


class Offer(Struct, array_like=True, tag=1):
    model: SiteModel
    blocks: Positive  # The site's cache can hold this many.
    batch_size: Annotated[int, Meta(ge=1, le=4096)]
    states: Count  # This is 0 unless the model is recurrent.
    weight_bytes: Positive  # This and the next field give a first estimate of its speed.
    is_gpu: bool


class Start(Struct, array_like=True, tag=2):
    reader: ReaderConfig
    reach: Annotated[float, Meta(ge=1)]
    cap: Positive


class Round(Struct, array_like=True, tag=3):
    message: Raw  # This is a `Message`.


class Answer(Struct, array_like=True, tag=4):
    microseconds: Count
    rows: Annotated[int, Meta(ge=0, lt=2**16)]
    replies: Raw  # This is a list of one `WorkerReply`, as a rank would send it.


class Failure(Struct, array_like=True, tag=5):
    """Ends the site's part."""

    reason: Text


COORDINATOR_FRAMES = msgpack.Decoder(Greeting | Start | Round)
SITE_FRAMES = msgpack.Decoder(Offer | Answer | Failure)


def tokenizer_digest(tokenizer: str) -> str:
    return hashlib.sha256(tokenizer.encode()).hexdigest()


def with_tokenizer(offer: Offer, tokenizer: str) -> Offer:
    card = replace(offer.model.card, tokenizer=tokenizer)
    return replace(offer, model=replace(offer.model, card=card))


def quoted(text: object) -> str:
    """Makes the other side's words safe to print on one line."""
    return printable(textwrap.shorten(str(text)[:2000], 500, placeholder=" …"))


def decode[Frame](decoder: msgpack.Decoder[Frame], data: bytes | Raw) -> Frame:
    try:
        return decoder.decode(data)
    except (DecodeError, ValueError, RecursionError, OverflowError) as error:
        raise Malformed(f"bytes that cannot be decoded ({quoted(error)})") from None


def require(condition: object, fault: str) -> None:
    """`fault` completes the sentence "The other side sent …"."""
    if not condition:
        raise Malformed(fault)
