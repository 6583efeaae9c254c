"""Follows what a site holds, from the messages that it is sent.

The coordinator restores a site from its mirror after a broken link. Both sides check against one.
"""

from dataclasses import dataclass, field

from specfed_mpi.protocols.types import SamplingParams
from specfed_mpi.transport.messages import Admission, Entry, Message, Question, Search, Topic
from specfed_mpi.transport.sites.frames import SITE_WORKER, require


@dataclass(slots=True)
class HeldSequence:
    params: SamplingParams
    prompt: tuple[int, ...] | Search  # The site has built the prompt for a search.
    sample: int
    prompt_length: int = 0  # Only the site fills this in.
    symbols: list[int] = field(default_factory=list)  # These are committed, or given to score.
    last_read: int | None = None  # This many were committed when the model last ran.
    given_text: Question | None = None  # The symbols end with this text, or this piece of one.
    prompt_pieces: int = 0  # The site has been asked for this many.


class Mirror:
    def __init__(self) -> None:
        self.sequences: dict[int, HeldSequence] = {}  # These are keyed by slot.
        self.searches: dict[int, Search] = {}  # These are keyed by request id.

    def __getitem__(self, slot: int) -> HeldSequence:
        require(slot in self.sequences, "work for a sequence that was never started")
        return self.sequences[slot]

    def drop_ended(self, message: Message) -> list[HeldSequence]:
        """A worker takes this step of a message first. It returns the sequences that have ended."""
        ended = list(self.sequences) if message.clears_caches else list(message.released)
        for request_id in list(self.searches) if message.clears_caches else message.forgotten:
            self.searches.pop(request_id, None)
        for slot, weights in message.reweighted:
            require(len(weights) == 3 and weights[SITE_WORKER], "weights that make no sense")
            self[slot].params = self[slot].params._replace(weights=weights)
        return [self.sequences.pop(slot) for slot in ended if slot in self.sequences]

    def add_work(self, message: Message) -> None:
        """A worker takes this step after `drop_ended`."""
        self.searches |= {search.request_id: search for search in message.searches}
        for _, params, prompt, samples in message.admitted:
            require(isinstance(prompt, tuple) or prompt in self.searches, "an unknown prompt")
            source = self.searches[prompt] if isinstance(prompt, int) else prompt
            for slot, sample in samples:
                require(slot not in self.sequences, "two sequences in one slot")
                self.sequences[slot] = HeldSequence(params, source, sample)
        for entry in message.entries:
            (sequence := self[entry.slot]).symbols += entry.symbols[: entry.committed]
            if entry.wanted:
                sequence.last_read = len(sequence.symbols)
        for question in message.questions:
            if question.topic == Topic.GIVEN_TEXT:
                held = self[question.slot]
                held.last_read, held.given_text = len(held.symbols), question
                held.symbols += question.symbols
        for task in message.prompt_pieces:
            self[task.slot].prompt_pieces += 1

    def restoring(self) -> list[Message]:
        """Gives the messages that bring a site with empty caches to this state.

        The model runs where it last ran, since questions may follow about any later position.
        """
        first, second, searches = Message(), Message(), dict(self.searches)
        for slot, held in self.sequences.items():
            if isinstance(held.prompt, Search):
                searches[held.prompt.request_id] = held.prompt
            prompt = held.prompt.request_id if isinstance(held.prompt, Search) else held.prompt
            first.admitted.append(Admission(None, held.params, prompt, [(slot, held.sample)]))
            read, held.prompt_pieces = held.last_read or 0, 0
            if held.last_read is not None:
                wanted = 0 if held.given_text else 1
                first.entries.append(Entry(None, slot, read, wanted, tuple(held.symbols[:read])))
            if held.given_text:
                first.questions.append(held.given_text)
            elif later := tuple(held.symbols[read:]):
                second.entries.append(Entry(None, slot, len(later), 0, later))
        first.searches = list(searches.values())
        second.forgotten = sorted(searches.keys() - self.searches.keys())
        return [first, second]
