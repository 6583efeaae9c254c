"""The most bytes that an honest reply can have. Both sides hold each other to these."""

from specfed_mpi.transport.messages import Question, Topic

_ENTRY_BYTES, _ROW_BYTES = 8, 9


def first_answer_bytes(cap: int, symbols: int) -> int:
    """`symbols` is the size of the vocabulary."""
    return _ROW_BYTES + _ENTRY_BYTES * min(cap, symbols)


def positions_of(question: Question) -> int:
    return len(question.symbols) if question.topic == Topic.GIVEN_TEXT else 1


def answer_bytes(question: Question, symbols: int) -> int:
    width = symbols if question.topic == Topic.MORE_SCORES else min(question.width, symbols)
    each = _ROW_BYTES + _ENTRY_BYTES * width
    return positions_of(question) * each + _ENTRY_BYTES * len(question.symbols)
