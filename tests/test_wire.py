from hypothesis import given
from hypothesis import strategies as st

from specfed_mpi.protocols.types import Candidates, Sampling, SamplingParams
from specfed_mpi.transport import wire
from specfed_mpi.transport.wire import Admission, Cover, Entry, Message, Operation, Question, Wire

id_limits = st.sampled_from([300, 2**16, 2**16 + 1, 262_144])
u8, u16, u32 = st.integers(0, 255), st.integers(0, 2**16 - 1), st.integers(0, 2**32 - 1)
scores = st.floats(min_value=0, width=32, allow_infinity=False)


def ids_below(limit):
    return st.integers(0, limit - 1) | st.just(limit - 1)


@given(st.data(), id_limits, st.sampled_from([1, 8, 9, 70]))
def test_rounds_and_questions_survive_the_wire(data, limit, workers):
    tokens, mask = st.lists(ids_below(limit)), st.integers(1, 2**workers - 1)
    params = st.builds(
        SamplingParams, st.just(Sampling(0.5)), st.tuples(scores), u32, u32, st.none(), st.text()
    )
    admissions = st.builds(Admission, u16, mask, params, u32, tokens)
    entries = st.builds(Entry, u16, mask, u32, u16, tokens)
    asked = st.lists(st.builds(Question, u16, mask, u32, u32, tokens))
    parts = st.lists(u16), st.lists(admissions), st.lists(entries), asked, st.booleans()
    message, codec = (
        data.draw(st.builds(Message, st.sampled_from(Operation), *parts)),
        Wire(workers, limit),
    )
    assert codec.decode(memoryview(codec.encode(message))) == message


@given(st.lists(st.builds(Cover, u8, u8, u8, st.lists(st.tuples(u8, u8)))), st.binary())
def test_covers_survive_the_wire(covers, rest):
    encoded = memoryview(wire.encode_covers(covers) + rest)
    assert wire.decode_covers(encoded, len(covers)) == (covers, rest)


@given(st.data(), id_limits, st.sampled_from([253, 254, 255, 256, 70_000]))
def test_candidates_survive_the_wire(data, limit, count):
    rows = data.draw(
        st.lists(
            st.builds(Candidates, st.dictionaries(ids_below(limit), scores), scores, st.none())
        )
    )
    rows.append(Candidates(dict.fromkeys(range(min(count, limit)), 0.5), 0.0))
    codec = Wire(2, limit)
    assert codec.decode_candidates(memoryview(b"".join(map(codec.encode_candidates, rows)))) == rows


@given(st.floats(width=32, allow_nan=False))
def test_on_bytes_a_bound_is_short_and_still_a_bound(bound):
    codec = Wire(2, 256)
    encoded = codec.encode_candidates(Candidates({255: 0.1, 0: 0.5}, bound))
    ((scores, sent, _),) = codec.decode_candidates(memoryview(encoded))
    assert len(encoded) == 13 and list(scores) == [255, 0] and scores[0] == 0.5
    assert sent >= bound and (sent <= bound + abs(bound) / 128 + 1e-38 or abs(bound) > 3e38)


def test_ids_take_two_bytes_while_they_fit():
    row = Candidates({65_535: 1.0, 3: 0.5}, 0.25)
    assert [len(Wire(2, limit).encode_candidates(row)) for limit in (2**16, 2**16 + 1)] == [17, 21]


@given(st.lists(st.binary()))
def test_payloads_survive_the_wire(payloads):
    encoded = memoryview(wire.encode_payloads(payloads))
    assert wire.decode_payloads(encoded, len(payloads)) == payloads
