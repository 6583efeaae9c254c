"""An example of a compression scheme of your own: --protocol jobs/top_p.py:TopP"""

import numpy as np
import torch

from specfed_mpi.protocols.compression import Compressor


class TopP(Compressor):
    """Sends as many entries as reach `mass`, and at most K. The server renormalises them."""

    mass = 0.95

    def encode(self, distribution: torch.Tensor) -> bytes:
        values, ids = (part.numpy() for part in distribution.topk(self.k))
        count = int(np.searchsorted(values.cumsum(), self.mass)) + 1
        return (
            values[:count].astype(self.value_type).tobytes()
            + ids[:count].astype(self.id_type).tobytes()
        )

    def rebuild(self, data: bytes) -> torch.Tensor:
        count = len(data) // (self.value_type.itemsize + self.id_type.itemsize)
        values = np.frombuffer(data, self.value_type, count)
        distribution = np.zeros(self.size, np.float32)
        distribution[np.frombuffer(data, self.id_type, count, values.nbytes)] = values
        return torch.from_numpy(distribution / distribution.sum())
