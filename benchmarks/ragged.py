"""The peers' model interface, over an engine that reads several sequences without padding."""

import torch

from specfed_mpi.models.passes.cache import common_length


class RaggedModel:
    """The prefix that a batch has in common is read once, and kept for the next batch."""

    prefix = ()  # what sequence 0 is known to start with
    count = 0  # of sequences in the last batch

    def cut(self, sequence, length):
        raise NotImplementedError

    def share(self, sequence, length):
        """Gives an empty sequence the `length` tokens that sequence 0 holds."""
        raise NotImplementedError

    def read(self, pieces, wanted=1):
        """pieces: (sequence, start, tokens). Returns the logits after each one's last `wanted`."""
        raise NotImplementedError

    def start(self):
        self.held = None

    def _begin(self, rows):
        common = rows[0][: min(common_length(rows[0], row[:-1]) for row in rows)]
        kept = common_length(common, self.prefix)
        for sequence in range(self.count):
            self.cut(sequence, 0 if sequence else kept)
        self.prefix, self.count, self.sequences = rows[0], len(rows), list(range(len(rows)))
        if len(rows) > 1 and kept < len(common):
            self.read([(0, kept, common[kept:])], wanted=0)
            kept = len(common)
        for sequence in self.sequences[1:]:
            self.share(sequence, kept)
        self.held = [kept] * len(rows)

    def probabilities(self, tokens, mask):
        """tokens and mask are [batch, length], padded on the left."""
        rows = [tuple(row[live == 1].tolist()) for row, live in zip(tokens, mask, strict=True)]
        if self.held is None:
            self._begin(rows)
        pieces = []
        for sequence, row in zip(self.sequences, rows, strict=True):
            pieces.append((sequence, self.held[sequence], row[self.held[sequence] :]))
            self.held[sequence] = len(row)
        return torch.from_numpy(self.read(pieces)).softmax(-1)

    def keep(self, rows):
        if self.held is not None:
            kept = [self.sequences[row] for row in rows.tolist()]
            for sequence in set(self.sequences) - {0, *kept}:
                self.cut(sequence, 0)
            self.sequences = kept
