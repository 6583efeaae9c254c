"""A rank's share of a round: it runs the model, and turns logits into each worker's reply."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.protocols import likelihoods
from specfed_mpi.protocols.base import WorkerHalf
from specfed_mpi.protocols.constrained import ConstrainedRace
from specfed_mpi.protocols.noise import Stream, exponential
from specfed_mpi.protocols.paper import Uplink
from specfed_mpi.protocols.types import WHOLE, Draws, Need, NoiseKey, Sampling, SamplingParams
from specfed_mpi.transport.messages import Audience, Message, Question, Topic, WorkerReply, Writing
from specfed_mpi.transport.set_up import Assignment, RaceConfig
from specfed_mpi.transport.wire import Wire, encode_covers
from specfed_mpi.worker.reader import At, Guessing, Path, Reader, Rows, WorkerSequence, unless_nan
from specfed_mpi.worker.retrieving import BuiltPrompt, Retriever
from specfed_mpi.worker.weighing import weigh
from specfed_mpi.worker.writing_on import Writer


class _Asked(NamedTuple):
    slot: int  # This is the reader's slot.
    question: Question


def warm_up(function: Callable[[Draws], object], ids: torch.Tensor) -> None:
    """Compiles a protocol's kernels, which must not count against the time-out or the rounds."""
    logits = torch.zeros(1, len(ids), device=ids.device)
    function(Draws(Sampling(), logits, keys := [NoiseKey(0, 0, 0, 0)], ids))
    exponential(keys, Stream.RACE, torch.arange(1))


def _without_gaps(answers: list[bytes | None]) -> tuple[list[bytes], list[int]]:
    """Returns the answers that exist, and the numbers of those that do not."""
    gaps = [number for number, answer in enumerate(answers) if answer is None]
    return [answer for answer in answers if answer is not None], gaps


class Responder:
    """Answers for all the workers on a rank, whose rows share the model's passes.

    The reader has a slot for each of the server's slots and each of these workers.
    """

    def __init__(
        self,
        reader: Reader,
        assignment: Assignment,
        adapters: list[int],
        retrievers: list[Retriever],
    ) -> None:
        """`adapters` and `retrievers` have an entry for each of the rank's workers."""
        self.reader, self._workers = reader, assignment.workers
        self._adapters, self._retrievers = adapters, retrievers
        self._wire, self._piece = Wire(assignment.reader.id_limit), assignment.reader.prompt_piece
        self._built: dict[int, BuiltPrompt] = {}  # These are keyed by the reader's slot.
        self._protocol: WorkerHalf
        self._guessing: Guessing | None = None  # Only `exact` runs on bytes, where workers guess.
        if isinstance(config := assignment.protocol, RaceConfig):
            options = config.reach, config.cap, reader.ids, config.uses_triton
            race = ConstrainedRace(self._wire, *options)
            self._protocol, self._guessing = race, race.guesses
        else:
            self._protocol = Uplink(config, len(reader.ids))
        self._first_answer = partial(self._protocol.answer, width=1)
        warm_up(self._first_answer, reader.ids_on_device)
        read = partial(reader.answer, answering=self._first_answer, guessing=self._guessing)
        self._writer = Writer(reader, read, self._wire, assignment.reader.end_tokens)

    def _hosted(self, audience: Audience) -> Iterable[int]:
        """The places in this rank's list of those workers that a record concerns."""
        if audience is None:
            return range(len(self._workers))
        return [place for place, worker in enumerate(self._workers) if worker in audience]

    def _slots(self, audience: Audience, slot: int) -> list[int]:
        return [slot * len(self._workers) + place for place in self._hosted(audience)]

    def _by_worker[Item](self, pairs: Iterable[tuple[int, Item]]) -> list[list[Item]]:
        """Sorts out items that come with the reader's slots, and keeps each worker's order."""
        lists: list[list[Item]] = [[] for _ in self._workers]
        for slot, item in pairs:
            lists[slot % len(lists)].append(item)
        return lists

    def respond(self, common: Message, private: Message) -> list[WorkerReply]:
        """`private` holds the prompts that only some workers read."""
        replies = [WorkerReply() for _ in self._workers]
        self._tidy(common)
        for search in (*common.searches, *private.searches):
            for place in self._hosted(search.workers):
                found = self._retrievers[place].search(search)
                replies[place].found.append((search.request_id, found))
        self._admit(common)
        self._admit(private)
        if (paths := self._commit(common)) or common.writings:
            self._answer_paths(paths, common.writings, replies)
        if common.questions:
            self._answer_questions(common.questions, replies)
        for slot in (slot for task in common.prompt_pieces for slot in self._slots(*task)):
            has_more = self.reader.read_prompt_piece(slot, self._piece)
            replies[slot % len(replies)].has_more_pieces.append(has_more)
        if slots := [slot for task in common.weighings for slot in self._slots(*task)]:
            weighed = weigh(self.reader, {slot: self._built[slot] for slot in slots})
            for slot, likelihood in zip(slots, weighed, strict=True):
                replies[slot % len(replies)].likelihoods.append(likelihood)
        return replies

    def _release(self, slot: int) -> None:
        self.reader.release(slot)
        self._built.pop(slot, None)
        self._writer.release([slot])

    def _tidy(self, message: Message) -> None:
        """Drops what has ended. This comes first, since a slot may be used again at once."""
        if message.clears_caches:
            self._writer.release(self.reader.sequences)
            self.reader.clear()
            self._built.clear()
        for retriever in self._retrievers:
            ended = list(retriever.prompts) if message.clears_caches else message.forgotten
            for request_id in ended:
                retriever.prompts.pop(request_id, None)
        for server_slot, weights in message.reweighted:
            for slot, worker in zip(self._slots(None, server_slot), self._workers, strict=True):
                if not weights[worker]:
                    self._release(slot)
                elif sequence := self.reader.sequences.get(slot):
                    sequence.params = sequence.params._replace(weights=weights)
        for server_slot in message.released:
            for slot in self._slots(None, server_slot):
                self._release(slot)

    def _admit(self, message: Message) -> None:
        for audience, params, prompt, samples in message.admitted:
            for server_slot, sample in samples:
                for slot in self._slots(audience, server_slot):
                    self._start(slot, params, sample, prompt)

    def _start(self, slot: int, params: SamplingParams, sample: int, prompt: Tokens | int) -> None:
        place, passage_end = slot % len(self._workers), None
        if isinstance(prompt, int):
            built = self._built[slot] = self._retrievers[place].prompts[prompt]
            prompt, passage_end = built.tokens, built.with_passage.question.start
        worker, adapter = self._workers[place], self._adapters[place]
        self.reader.admit(slot, WorkerSequence(params, sample, prompt, worker, adapter))
        # Later questions may find the same passage, but the rest of the prompt will differ.
        self.reader.runner.cache.sequences[slot].lasting_tokens = passage_end

    def _commit(self, message: Message) -> list[Path]:
        """Adds the newly committed symbols, and returns the paths of guesses after them."""
        paths = []
        for audience, server_slot, committed, wanted, symbols in message.entries:
            for slot in self._slots(audience, server_slot):
                self.reader.commit(slot, symbols[:committed])
                if wanted:
                    paths.append(Path(slot, symbols[committed:], wanted))
        return paths

    def _answer_paths(
        self, paths: list[Path], writings: list[Writing], replies: list[WorkerReply]
    ) -> None:
        by_slot = {slot: one for one in writings for slot in self._slots(one.workers, one.slot)}
        found, written, passes = self._writer.answer(paths, by_slot)
        for reply, own in zip(replies, self._by_worker(written.items()), strict=True):
            reply.written, reply.passes = own, passes if own else 0
        by_worker = self._by_worker(zip((path.slot for path in paths), found, strict=True))
        for reply, parts in zip(replies, by_worker, strict=True):
            answers, reply.failed_positions = _without_gaps([a for p in parts for a in p.answers])
            reply.positions = self._protocol.pack(answers)
            reply.covers = encode_covers([part.cover for part in parts if part.cover])

    def _answer_questions(self, questions: list[Question], replies: list[WorkerReply]) -> None:
        asked = [_Asked(slot, q) for q in questions for slot in self._slots(q.workers, q.slot)]
        alike, answers = defaultdict(list), dict[int, list[bytes | None]]()
        for number, (_, question) in enumerate(asked):
            alike[question.topic, question.width].append(number)
        for (topic, _), numbers in alike.items():
            answer = self._read_texts if topic == Topic.GIVEN_TEXT else self._recall
            answers.update(zip(numbers, answer([asked[n] for n in numbers]), strict=True))
        pairs = ((slot, answer) for n, (slot, _) in enumerate(asked) for answer in answers[n])
        for reply, found in zip(replies, self._by_worker(pairs), strict=True):
            sent, reply.failed_answers = _without_gaps(found)
            reply.answers = b"".join(sent)

    def _read_texts(self, asked: list[_Asked]) -> list[list[bytes | None]]:
        """Gives each symbol's log-probability, with the likeliest symbols at its position."""
        needs = (Need(0, text.width, (symbol,)) for _, text in asked for symbol in text.symbols)
        slots = (slot for slot, text in asked for _ in text.symbols)
        found = []
        for passed in self.reader.read_texts({slot: text.symbols for slot, text in asked}):
            for logits in passed.split(self.reader.chunk_rows):
                rows = len(logits)
                found += self._look_up(logits, list(islice(needs, rows)), islice(slots, rows))
        answers = iter(found)
        return [list(islice(answers, len(text.symbols))) for _, text in asked]

    def _recall(self, asked: list[_Asked]) -> Iterator[list[bytes | None]]:
        """Answers questions of one topic and width about positions that were read before."""
        topic, width, size = (
            asked[0].question.topic,
            asked[0].question.width,
            self.reader.chunk_rows,
        )
        for chunk in (asked[start : start + size] for start in range(0, len(asked), size)):
            logits, at, _ = self.reader.recall([At(slot, q.position) for slot, q in chunk])
            named = [question.symbols for _, question in chunk]
            if topic == Topic.LOGPROBS:
                needs = [Need(0, width, symbols) for symbols in named]
                found = self._look_up(logits, needs, (slot for slot, _ in chunk))
            else:
                wider = partial(self._protocol.answer, width=width)
                found = self.reader.apply(Rows(logits, at, named), wider)
            yield from ([answer] for answer in found)

    def _look_up(
        self, logits: torch.Tensor, needs: list[Need], slots: Iterable[int]
    ) -> list[bytes | None]:
        """`logits` is [positions, V], with a row for each need and each of the reader's slots."""
        temperatures = [self.reader.sequences[slot].params.score_temperature for slot in slots]
        logits = likelihoods.tempered(logits, temperatures)

        def encoded(rows: list[int]) -> list[bytes]:
            part = slice(rows[0], rows[-1] + 1)
            if needs[0].width == WHOLE:
                return list(map(self._wire.encode_whole, likelihoods.whole_logs(logits[part])))
            found = likelihoods.look_up(logits[part], self.reader.ids, needs[part])
            return list(map(self._wire.encode_candidates, found))

        return unless_nan(encoded, list(range(len(needs))))
