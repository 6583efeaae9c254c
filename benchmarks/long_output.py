"""Times each byte of one long output, on the server and on a worker.

The model is a random toy with a short sliding window, so its attention costs the same throughout.
Any growth is then in the engine's bookkeeping. The worker runs in this process.
"""

import time
from datetime import datetime

import numpy as np
import torch
from common import new_out
from tokenizers import ByteLevelBPETokenizer
from transformers import MistralConfig, MistralForCausalLM, PreTrainedTokenizerFast

from specfed_mpi.engine.describing import describe
from specfed_mpi.engine.federation import Federation
from specfed_mpi.engine.updates import NewText
from specfed_mpi.intake.base import Run
from specfed_mpi.job.resuming import model_specs
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.settings import Settings
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.local import LocalLink
from specfed_mpi.worker.host import WorkerHost

LENGTH, WINDOW = 23_000, 2_000  # The output has this many bytes, and each figure covers this many.
TURN = 50  # A writer adds this many bytes in its turn.
CONTEXT, VOCABULARY = 16_384, 4_000


class TimedLink(LocalLink):
    """A local worker does all its work when its reply is gathered."""

    seconds = 0.0

    def gather(self):
        self.seconds -= time.perf_counter()
        replies = super().gather()
        self.seconds += time.perf_counter()
        return replies


def toy_model(data):
    """The model has no end token, so it writes for as long as it is asked to."""
    folder, backend = new_out(), ByteLevelBPETokenizer()
    backend.train(str(data / "newstest2014.en"), VOCABULARY, show_progress=False)
    backend.save(path := str(folder / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=path).save_pretrained(folder)
    config = MistralConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        max_position_embeddings=CONTEXT,
        sliding_window=32,
        initializer_range=0.5,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    MistralForCausalLM(config).save_pretrained(folder)
    return str(folder)


class Writer:
    """An engine that writes one output, and counts the seconds of its server and its worker."""

    def __init__(self, model):
        settings = Settings(workers=[model], unit="byte", chat="off", max_new_tokens=CONTEXT - 100)
        self.link, self.text, self.seconds = TimedLink(2, WorkerHost), bytearray(), 0.0
        deployment = describe(settings, Federation(self.link, StopSignal()), model_specs(settings))
        self.engine = deployment.load()
        intake = deployment.unit.intake(Run(settings, datetime.now()))
        (request,) = intake.requests(Selection(settings, [{"prompt": "The news"}]))
        request.streams = True
        self.engine.add(request)

    def write_to(self, length):
        """Returns the totals so far: the bytes, the server's seconds and the worker's."""
        began = time.perf_counter()
        while len(self.text) < length:
            assert not self.engine.is_idle
            new = (update.text for update in self.engine.step() if isinstance(update, NewText))
            self.text += "".join(new).encode()
        self.seconds += time.perf_counter() - began
        return np.array([len(self.text), self.seconds - self.link.seconds, self.link.seconds])


def compare(starts):
    """The writers take short turns, so a change in the machine's speed affects them alike."""
    before = {writer: writer.write_to(start) for writer, start in starts.items()}
    for step in range(TURN, WINDOW + 1, TURN):
        after = {writer: writer.write_to(start + step) for writer, start in starts.items()}
    for writer, start in starts.items():
        length, *seconds = after[writer] - before[writer]
        server, worker = np.array(seconds) / length * 1e6
        print(
            f"Bytes {start} to {start + WINDOW}: {server:.0f} µs a byte on the server, "
            f"{worker:.0f} on the worker",
            flush=True,
        )


def long_output(data):
    """The first bytes are not timed, since they fill the caches of the tokenizer's look-ups."""
    model = toy_model(data)
    compare({Writer(model): 500, Writer(model): LENGTH - WINDOW})
