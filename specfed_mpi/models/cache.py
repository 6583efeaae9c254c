"""Bookkeeping for the paged KV cache: reference-counted blocks, and a table per sequence."""

from dataclasses import dataclass, field

from specfed_mpi.errors import JobEnd

BLOCK = 32  # tokens
_RETIRED = -1


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


@dataclass
class CachedSequence:
    prompt: list[int]
    tokens: list[int]  # prompt and continuation
    computed: int = 0  # tokens whose keys and values are in the blocks
    blocks: list[int] = field(default_factory=list)


class BlockCache:
    def __init__(self, blocks: int) -> None:
        self.sequences: dict[int, CachedSequence] = {}
        self._references = [0] * blocks
        # A stack: reusing the newest free block leaves the rest of the pool's memory untouched.
        self._free = list(reversed(range(blocks)))

    def admit(self, slot: int, prompt: list[int]) -> None:
        self.sequences[slot] = CachedSequence(prompt, list(prompt))

    def release(self, slot: int) -> None:
        """The last prompt to leave stays, so that the next can share its prefix even at batch 1."""
        sequence = self.sequences.pop(slot, None)
        if sequence and sequence.computed:
            self._forget_retired()
            self._shrink(sequence, blocks_for(len(sequence.prompt)))
            self.sequences[_RETIRED] = sequence

    def _forget_retired(self) -> None:
        if _RETIRED in self.sequences:
            self._shrink(self.sequences.pop(_RETIRED), 0)

    def _shrink(self, sequence: CachedSequence, blocks: int) -> None:
        while len(sequence.blocks) > blocks:
            block = sequence.blocks.pop()
            self._references[block] -= 1
            if not self._references[block]:
                self._free.append(block)

    def reserve(self, sequence: CachedSequence, tokens: int) -> None:
        while len(sequence.blocks) < blocks_for(tokens):
            if not self._free:
                raise JobEnd("The KV cache is full.")  # admission reserves room, so this is a bug
            sequence.blocks.append(self._free.pop())
            self._references[sequence.blocks[-1]] = 1

    def make_room(self, blocks: int) -> None:
        """Called between passes only, since a planned copy may read the retired prompt."""
        if len(self._free) < blocks:
            self._forget_retired()

    def share_prefix(self, sequence: CachedSequence) -> tuple[int, int, int] | None:
        """Starts a new sequence from the longest prompt prefix that another has computed.

        Whole blocks are shared. Returns the copy that a partial one needs: (from, to, tokens).
        """
        length, donor = 0, sequence
        for other in self.sequences.values():
            usable = min(other.computed, len(other.prompt), len(sequence.prompt) - 1)
            if usable > length and other.prompt[: length + 1] == sequence.prompt[: length + 1]:
                pairs = zip(other.prompt[:usable], sequence.prompt, strict=False)
                length = next((n for n, (a, b) in enumerate(pairs) if a != b), usable)
                donor = other
        whole, rest = divmod(length, BLOCK)
        sequence.blocks, sequence.computed = donor.blocks[:whole], length
        for block in sequence.blocks:
            self._references[block] += 1
        self.reserve(sequence, length)
        return (donor.blocks[whole], sequence.blocks[whole], rest) if rest else None
