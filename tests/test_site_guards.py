"""Each side turns away strangers, and treats what the other side sends as input."""

# ruff: noqa: F811

import json
import math
import random
import stat
import struct
import threading
from collections import Counter
from datetime import datetime

import grpc
import pytest
import site_rig
from hypothesis import given
from hypothesis import strategies as st
from mpi_jobs import wait_until
from msgspec import Raw, msgpack, to_builtins
from msgspec.structs import replace
from site_rig import invitation_of
from test_sites import ROWS, both, distant, hosts, job, keys, written  # noqa: F401

import specfed_mpi
from specfed_mpi import invite
from specfed_mpi.coordinator.remote_site import RemoteSite
from specfed_mpi.coordinator.reply_checks import ReplyChecks
from specfed_mpi.errors import InputError, Malformed, Stopped
from specfed_mpi.prompts.conversations import Conversation
from specfed_mpi.protocols.types import Sampling, SamplingParams
from specfed_mpi.site import __main__ as site_command
from specfed_mpi.site.logbook import Limits, Logbook
from specfed_mpi.site.serving import Visit
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.messages import (
    Admission,
    Entry,
    Message,
    Search,
    WorkerReply,
    trimmed,
)
from specfed_mpi.transport.set_up import ReaderConfig
from specfed_mpi.transport.sites import certificates, frames
from specfed_mpi.transport.sites.cards import card_from
from specfed_mpi.transport.sites.channel import METHOD, SERVICE, Ending
from specfed_mpi.transport.sites.dialler import dial
from specfed_mpi.transport.sites.invitations import FederationFolder, Invitation, read_secret


def never(frame):
    raise AssertionError("A stranger was sent a frame.")


def without_certificate(invitation):
    """Returns gRPC's status for a caller that knows the authority, and has no key."""
    options = [("grpc.ssl_target_name_override", certificates.COORDINATOR_NAME)]
    credentials = grpc.ssl_channel_credentials(invitation.authority.encode())
    for channel in (
        grpc.secure_channel(invitation.address, credentials, options),
        grpc.insecure_channel(invitation.address),
    ):
        with channel, pytest.raises(grpc.RpcError) as refusal:
            next(channel.stream_stream(f"/{SERVICE}/{METHOD}")(iter(()), timeout=10))
        yield refusal.value.code()


def test_strangers_are_refused_and_the_job_is_undisturbed(world, zoo, hosts, keys, job, tmp_path):
    folder, north = FederationFolder(keys), invitation_of(keys, "north")
    others = site_rig.make_federation(tmp_path / "others", "north", address=north.address)
    foreign = invitation_of(others, "north")
    replaced = invitation_of(keys, "south")
    folder.invite("south", 1)
    expired, revoked, unused = (
        read_secret(folder.invite(name, days), Invitation)
        for name, days in [("old", -0.5), ("gone", 1), ("west", 1)]
    )
    folder.revoke("gone")
    heard = {}

    def knock():
        heard["no key"] = set(without_certificate(north))
        callers = {
            "foreign": replace(foreign, authority=north.authority),
            "false coordinator": foreign,
            "coordinator's key": replace(north, identity=folder.keys.identity),
            **{"expired": expired, "revoked": revoked, "replaced": replaced, "unused": unused},
        }
        heard.update({name: dial(one, never) for name, one in callers.items()})

    def in_mid_job(site, reply):
        if len(site.received) == 8:
            (thread := threading.Thread(target=knock)).start()
            thread.join()
        return reply

    with both(keys, hosts.plain, in_mid_job):
        run = world.run(**job, prompt=zoo.prompts)
    assert run.rows == world.run(**zoo.job | {"max_new_tokens": 10}).rows
    assert "again" not in run.output and heard["no key"] == {grpc.StatusCode.UNAVAILABLE}
    assert {heard[name].ending for name in ("foreign", "expired", "coordinator's key")} == {None}
    assert "not this federation's coordinator" in heard["false coordinator"].reason
    for name in ("revoked", "replaced"):
        assert heard[name].ending == Ending.BARRED and "revoked" in heard[name].reason
    assert heard["unused"] == (Ending.REFUSED, "this job does not use it")
    with pytest.raises(InputError, match="invitation of old expired"):
        expired.check_expiry()


def test_a_site_cannot_pose_as_the_coordinator(keys):
    north, south = invitation_of(keys, "north"), invitation_of(keys, "south")
    server = grpc.server(None, [])
    pair = south.identity.key.encode(), south.identity.certificate.encode()
    server.add_secure_port(north.address, grpc.ssl_server_credentials([pair]))
    server.start()
    try:
        assert "not this federation's coordinator" in dial(north, never).reason
    finally:
        server.stop(0).wait()


def test_a_revoked_site_leaves_the_running_job(world, zoo, hosts, keys, job, monkeypatch):
    monkeypatch.setattr("specfed_mpi.transport.sites.listener._CHECK_SECONDS", 0.001)

    def revoking(site, reply):
        if len(site.received) == 6:
            assert invite.main(["north", "--revoke", "--out", str(keys)]) == 0
        return reply

    with both(keys, hosts.plain, revoking) as (north, _):
        run = world.attempt(**job, prompt=zoo.prompts, batch_size=1)
        assert "revoked" in wait_until(lambda: north.error)
    assert run.code == 1 and "site:north is out: its invitation has been revoked" in run.output
    assert "site:north cannot join" in world.refusal(**job)


def test_another_release_is_refused_with_both_versions(world, hosts, keys, job, monkeypatch):
    elsewhere = type("Package", (), {"__version__": "9.9"})
    monkeypatch.setattr("specfed_mpi.transport.sites.dialler.specfed_mpi", elsewhere)
    with both(keys, hosts.plain) as (north, _):
        run = world.attempt(**job | {"timeout": 1})
    for output in (run.output, "".join(north.said)):
        assert "release 9.9" in output and f"release {specfed_mpi.__version__}" in output
    assert run.code == 1 and not north.received


def test_key_files_are_their_owners_alone(keys, capsys):
    def refusal(*arguments):
        command = invite if "--out" in arguments else site_command
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("specfed_mpi.system.signals.StopSignal.install", lambda _: None)
            assert command.main(list(map(str, arguments))) == 2
        return capsys.readouterr().err

    secrets = [path for path in keys.rglob("*.*") if b"PRIVATE KEY" in path.read_bytes()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in secrets] == [0o600] * 3
    assert "not a site's name" in refusal("../north", "--out", keys)
    assert "invited already" in refusal("north", "--out", keys)
    assert "needs --address" in refusal("north", "--out", keys / "new")
    assert "not an invitation" in refusal(keys / "coordinator.keys", "--model", "M")
    (keys / "north.invite").chmod(0o640)
    assert "chmod 600" in refusal(keys / "north.invite", "--model", "M")


def test_an_invitation_survives_mail_programs_and_cannot_name_a_path(keys):
    path, wanted = keys / "north.invite", invitation_of(keys, "north")
    text = path.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert read_secret(path, Invitation) == wanted
    own = FederationFolder(keys).keys
    authority = certificates.Identity(own.authority_key, own.authority)
    strange = replace(wanted, identity=certificates.for_site(authority, "../north", 1))
    for damaged in (text[:-9], "[" * 60_000, json.dumps(to_builtins(strange))):
        path.write_text(damaged)
        with pytest.raises(InputError, match="is damaged"):
            read_secret(path, Invitation)


def changed_reply(change):
    """Gives a tamper that applies `change` to each reply in place."""

    def tamper(site, data):
        frame = frames.SITE_FRAMES.decode(data)
        if not isinstance(frame, frames.Answer):
            return data
        replies = msgpack.decode(frame.replies, type=list[WorkerReply])
        for reply in replies:
            change(reply)
        return msgpack.encode(replace(frame, replies=Raw(msgpack.encode(replies))))

    return tamper


def first_entry(token=None, score=None):
    def change(reply):
        if data := bytearray(reply.positions):
            if token is not None:
                struct.pack_into("<H", data, 1, token)
            if score is not None:
                struct.pack_into("<f", data, 1 + 2 * data[0], score)
            reply.positions = bytes(data)

    return changed_reply(change)


def changed_part(name, change):
    return changed_reply(lambda reply: setattr(reply, name, change(getattr(reply, name))))


ABSURD = {
    "a score that is NaN": first_entry(score=math.nan),
    "a negative score": first_entry(score=-1),
    "a score that is too large": first_entry(score=math.inf),
    "a token outside the vocabulary": first_entry(token=300),
    "a buffer that is cut short": changed_part("positions", lambda data: data[:-1]),
    "more than was asked for": changed_part("positions", lambda data: data * 200),
    "a likelihood above 1": changed_part("likelihoods", lambda some: [(0.5, 0.0)] * len(some)),
    "a prompt's length beyond": changed_part("found", lambda f: [(n, (513,)) for n, _ in f]),
    "bytes that cannot be decoded": lambda site, data: data[:-1],
    "a second offer": lambda site, data: site.sent[0] if site.sent else data,
}


def test_an_absurd_reply_ends_that_sites_part(world, hosts, keys, job):
    with both(keys, hosts.reading) as (north, _):
        for fault, north.tamper in ABSURD.items():
            north.sent.clear()
            run = world.attempt(**job, prompt="shells")
            assert run.code == 1 and f"site:north is out: it sent {fault}" in run.output
            assert not run.rows
        north.tamper = ABSURD["a negative score"]
        (row,) = world.run(**job, prompt="shells", min_workers=1).rows
    assert row["took_part"] == [1] and row["token_ids"]


NUMBERS = [0, 1, -1, 2, 255, 256, 299, 300, 512, 2**16, 2**31, 2**32 - 1, 2**63, -(2**63)]
EXTREMES = [math.nan, math.inf, -math.inf, 1e-320, 0.5, None, True, "", "x", b"", b"\xff", [], {}]


def places_in(value):
    """A long list of numbers counts as a few places, so that it does not draw every change."""
    if isinstance(value, list):
        return min(sum(map(places_in, value)), 3 if set(map(type, value)) == {int} else 99) or 1
    return 6 if isinstance(value, bytes) and value else 1


def mutated(value, draw):
    """Changes one place in decoded MessagePack or JSON."""
    if isinstance(value, dict) and value:
        key = draw.choice(sorted(value))
        return value | {key: mutated(value[key], draw)}
    if isinstance(value, list) and value:
        (at,) = draw.choices(range(len(value)), list(map(places_in, value)))
        items = draw.choices([[mutated(value[at], draw)], [], [value[at]] * 2], [30, 1, 1])[0]
        return value[:at] + items + value[at + 1 :]
    if isinstance(value, bytes | str) and value and draw.random() < 0.9:
        at, noise = draw.randrange(len(value)), draw.randbytes(draw.choice([1, 1, 1, 0, 4]))
        noise = noise if isinstance(value, bytes) else noise.decode("latin-1")
        return value[:at] + noise + value[at + max(len(noise), 1) :]
    if type(value) in (int, float) and draw.random() < 0.9:
        return draw.choice([value - 1, value + 1, -value, *map(type(value), NUMBERS)])
    return draw.choice(EXTREMES)


def mutant(data, draw):
    return msgpack.encode(mutated(msgpack.decode(data), draw))


@pytest.mark.parametrize("unit", ["token", "byte"])
def test_fuzzed_frames_crash_neither_side(world, hosts, keys, job, tmp_path, monkeypatch, unit):
    """Both sides get changed copies of the frames of a real job."""
    draw, outcomes, check = random.Random(0), Counter(), ReplyChecks.check

    def check_with_mutants(self, data, message, mirror):
        for _ in range(12):
            try:
                check(self, mutant(data, draw), message, mirror)
            except Malformed as error:
                outcomes[error.fault.partition(" (")[0]] += 1
        check(self, data, message, mirror)

    monkeypatch.setattr(ReplyChecks, "check", check_with_mutants)
    job |= {"prompts": written(tmp_path / "rows.jsonl", ROWS[:-1]), "max_new_tokens": 4}
    with both(keys, hosts.reading) as (north, _), distant():
        world.run(**job, unit=unit, reach=1, weighting="fixed")
    assert len(outcomes) > 8
    crashes, refusals = [], set()
    monkeypatch.setattr("specfed_mpi.site.serving.say", lambda text: crashes.append(text))
    logbook = Logbook(tmp_path / "fuzzed.log", Limits(None, None))
    for _ in range(100):
        visit = Visit(hosts.reading[0], logbook, StopSignal())
        first = draw.choice([1, 2, 3, 3, 3, 4, 4, 5, 6, 7])
        for number, frame in enumerate(north.received[: first + 2]):
            reply = visit.answer(mutant(frame, draw) if number == first else frame)
        if isinstance(failure := frames.SITE_FRAMES.decode(reply), frames.Failure):
            refusals.add(failure.reason.partition(" (")[0])
    logbook.close()
    assert [text for text in crashes if "Traceback" in text] == [] and len(refusals) > 4


def test_replies_that_pass_the_checks_cannot_crash_or_hold_up_the_engine(
    world, hosts, keys, job, tmp_path, monkeypatch
):
    """A site lies wherever it would not be caught."""
    draw, lies = random.Random(1), []

    def checked_lie(self, data, message, mirror):
        for lie in (mutant(data, draw) for _ in range(8)):
            try:
                check(self, lie, message, mirror)
            except Malformed:
                continue
            return lies.append(lie)
        lies.append(data)

    def lying(self):
        return (reply := take_reply(self)) and type(reply)(lies[-1], 0, reply.seconds, reply.rows)

    check, take_reply = ReplyChecks.check, RemoteSite.take_reply
    monkeypatch.setattr(ReplyChecks, "check", checked_lie)
    monkeypatch.setattr(RemoteSite, "take_reply", lying)
    job |= {"prompts": written(tmp_path / "rows.jsonl", ROWS[:-1]), "reach": 1, "batch_size": 2}
    with both(keys, hosts.reading), distant():
        for unit in ("token", "byte"):
            run = world.attempt(**job | {"max_new_tokens": 5}, unit=unit, weighting="fixed")
            assert run.code == 0 or "is out: it refuses" in run.output, run.output
    assert len(set(lies)) > 50


@given(st.binary(max_size=40))
def test_noise_is_never_more_than_malformed(data):
    for decoder in (frames.SITE_FRAMES, frames.COORDINATOR_FRAMES):
        for start in (b"", b"\x93\x00", b"\x92\x03", b"\x96\x01"):
            try:
                assert frames.decode(decoder, start + data).__module__ == frames.__name__
            except Malformed as error:
                assert str(error).isprintable()


def test_a_sites_card_carries_no_code(hosts):
    card, draw, refused = hosts.plain[0].offer.model.card, random.Random(2), 0
    outline = replace(card.template, signs="#}{{ 6 * 7 }}{# think>")
    template = card_from(replace(card, template=outline), "north").tokenizer.chat_template
    assert "6 * 7" not in template and "think>" in template
    for _ in range(60):
        text = json.dumps(mutated(json.loads(card.tokenizer), draw), default=repr)
        try:
            card_from(replace(card, tokenizer=text), "north")
        except Malformed:
            refused += 1
    assert refused > 20


def admitting(prompt=(5, 6), grammar=""):
    params = SamplingParams(Sampling(), (0.0, 1.0, 0.0), grammar=grammar)
    return [Admission(None, params, prompt, [(0, 0)])]


def searching(**arguments):
    conversation = Conversation([{"role": "user", "content": "fox"}], arguments=arguments)
    prompt = json.dumps([vars(conversation), True, datetime.now().isoformat()]).encode()
    return [Search(None, 0, prompt, (5, 6))]


CHAIN = "".join(f"r{n}: r{n + 1}\n" for n in range(12_000)) + 'r12000: "a"\nstart: r0'
UNFIT = {
    "a conversation that cannot be used": Message(searches=searching(chat_template="{{ 1 }}")),
    "a token that the model lacks": Message(admitted=admitting((5, 300))),
    "a text beyond": Message(admitted=admitting(), entries=[Entry(None, 0, 0, 1, (5,) * 511)]),
    "a grammar that is too large": Message(admitted=admitting(grammar=" " * 2**20)),
    "a grammar that it cannot compile": Message(admitted=admitting(grammar=CHAIN)),
}


@pytest.mark.parametrize("fault", UNFIT)
def test_a_site_refuses_what_no_job_would_ask(hosts, tmp_path, fault):
    logbook = Logbook(tmp_path / "log", Limits(None, None))
    visit = Visit(hosts.reading[0], logbook, StopSignal())
    config = ReaderConfig(32, 0, 32, 300, end_tokens=[1])
    message = frames.Round(Raw(msgpack.encode(trimmed(UNFIT[fault]))))
    for frame in (frames.Greeting("job", "user"), frames.Start(config, 5, 32), message):
        reply = frames.SITE_FRAMES.decode(visit.answer(msgpack.encode(frame)))
    logbook.close()
    assert reply.reason.startswith(f"it refuses {fault}")


def test_a_signal_inside_a_kernel_stops_a_site_and_is_no_failure(hosts, tmp_path, monkeypatch):
    def interrupted(*_):
        stop.received = True
        raise SystemError

    logbook, stop = Logbook(tmp_path / "log", Limits(None, None)), StopSignal()
    monkeypatch.setattr(Visit, "_answer", interrupted)
    with pytest.raises(Stopped):
        Visit(hosts.reading[0], logbook, stop).answer(msgpack.encode(frames.Greeting("j", "u")))
    logbook.close()
