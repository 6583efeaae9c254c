from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from specfed_mpi.protocols.types import Candidates, Penalties, Sampling, SamplingParams
from specfed_mpi.transport import wire
from specfed_mpi.transport.messages import Admission, Entry, Message, Question, Topic, trimmed
from specfed_mpi.transport.wire import Cover, Wire

id_limits = st.sampled_from([300, 2**16, 2**16 + 1, 262_144])
u8, u16, u32 = st.integers(0, 255), st.integers(0, 2**16 - 1), st.integers(0, 2**32 - 1)
scores = st.floats(min_value=0, width=32, allow_infinity=False)


def ids_below(limit):
    return st.integers(0, limit - 1) | st.just(limit - 1)


@given(st.data())
def test_rounds_and_questions_survive_the_wire(data):
    tokens = st.lists(ids_below(262_144)).map(tuple)
    audience, seeds = st.none() | st.lists(u8).map(tuple), st.integers(0, 2**63 - 1)
    penalties = st.none() | st.just(Penalties(1.1, bias=((3, -0.5),)))
    sampling = st.just(Sampling(0.5, top_k=3))
    params = st.builds(
        SamplingParams, sampling, st.tuples(scores), seeds, u32, penalties, st.text()
    )
    samples = st.lists(st.tuples(u16, u32))
    parts = {
        "admitted": st.builds(Admission, audience, params, tokens | u32, samples),
        "entries": st.builds(Entry, audience, u16, u32, u16, tokens),
        "questions": st.builds(Question, audience, u16, st.sampled_from(Topic), u32, u32, tokens),
        "released": u16,
    }
    message = Message(data.draw(audience), **{k: data.draw(st.lists(v)) for k, v in parts.items()})
    assert msgpack.decode(msgpack.encode(trimmed(message)), type=Message) == message


def test_a_message_leaves_out_its_empty_end():
    assert len(msgpack.encode(trimmed(Message(None, [Entry(None, 1, 1, 1, (300,))])))) == 12


@given(st.lists(st.builds(Cover, u8, u8, u8, st.lists(st.tuples(u8, u8)))))
def test_covers_survive_the_wire(covers):
    assert wire.decode_covers(wire.encode_covers(covers)) == covers


@given(st.data(), id_limits, st.sampled_from([253, 254, 255, 256, 70_000]))
def test_candidates_survive_the_wire(data, limit, count):
    rows = data.draw(
        st.lists(
            st.builds(Candidates, st.dictionaries(ids_below(limit), scores), scores, st.none())
        )
    )
    rows.append(Candidates(dict.fromkeys(range(min(count, limit)), 0.5), 0.0))
    codec = Wire(limit)
    assert codec.decode_candidates(b"".join(map(codec.encode_candidates, rows))) == rows


@given(st.floats(width=32, allow_nan=False))
def test_on_bytes_a_bound_is_short_and_still_a_bound(bound):
    codec = Wire(256)
    encoded = codec.encode_candidates(Candidates({255: 0.1, 0: 0.5}, bound))
    ((scores, sent, _),) = codec.decode_candidates(encoded)
    assert len(encoded) == 13 and list(scores) == [255, 0] and scores[0] == 0.5
    assert sent >= bound and (sent <= bound + abs(bound) / 128 + 1e-38 or abs(bound) > 3e38)


def test_ids_take_two_bytes_while_they_fit():
    row = Candidates({65_535: 1.0, 3: 0.5}, 0.25)
    assert [len(Wire(limit).encode_candidates(row)) for limit in (2**16, 2**16 + 1)] == [17, 21]


@given(st.lists(st.binary()))
def test_payloads_survive_the_wire(payloads):
    encoded = wire.encode_payloads(payloads)
    assert wire.decode_payloads(encoded, len(payloads)) == payloads
