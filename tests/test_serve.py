"""The OpenAI server, through OpenAI's own client and against the batch job."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import oracle
import psutil
import pytest
import serving
import site_rig
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi_jobs import ROOT, LocalRanks, Run, wait_until
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from specfed_mpi import report
from specfed_mpi.engine.engine import Engine
from specfed_mpi.errors import InputError
from specfed_mpi.prompts.row_settings import UNSUPPORTED
from specfed_mpi.serve.access import bound_socket
from specfed_mpi.serve.options import parse
from specfed_mpi.settings import REQUEST_SETTINGS, SPELLINGS

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "the fox"}], "max_tokens": 3}
ENDLESS = {"max_tokens": 450, "logit_bias": {"1": -100, "2": -100}}
IDLE_SECONDS = 10**6


@pytest.fixture(scope="class")
def served(zoo):
    options = {"workers": zoo.workers, "draft": zoo.draft, "max_new_tokens": 8}
    with serving.in_process(**options, max_queue=20, max_request_bytes=100_000) as served:
        yield served
    assert not served.error


@pytest.fixture
def engines(monkeypatch):
    """Slows the engine, so that an endless request outlasts a test. Gives the engines that ran."""
    seen, step = set(), Engine.step

    def slow_step(engine):
        seen.add(engine)
        time.sleep(0.02)
        return step(engine)

    monkeypatch.setattr(Engine, "step", slow_step)
    return seen


def error_of(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["message"]


def without_logprobs(value):
    """Takes the log-probabilities out of a reply, since their last digits vary with the batch."""
    numbers = []
    return json.loads(
        json.dumps(value), parse_float=lambda text: numbers.append(float(text))
    ), numbers


class TestRequests:
    def test_clients_at_once_get_what_a_batch_file_gets(self, served, world, zoo, tmp_path):
        chats = [
            {"messages": [{"role": "user", "content": prompt}], "seed": n, "n": 1 + n % 2}
            for n, prompt in enumerate(zoo.prompts)
        ]
        chats[0] |= {"logprobs": True, "top_logprobs": 3, "stop": "e", "max_tokens": 30}
        chats[1] |= {"weights": [0, 1], "top_k": 5}
        requests = [(CHAT, body) for body in chats]
        requests += [(TEXT, {"prompt": p, "seed": 1, "logprobs": 2}) for p in ("the ", [0, 70])]
        lines = (json.dumps({"custom_id": "a", "url": u, "body": b}) for u, b in requests)
        (tmp_path / "p.jsonl").write_text("\n".join(lines))
        run = world.run(workers=zoo.workers, prompts=tmp_path / "p.jsonl", max_new_tokens=8)
        with ThreadPoolExecutor(len(requests)) as pool:
            replies = list(pool.map(lambda r: served.http.post(r[0], json=r[1]).json(), requests))
        batch = map(json.loads, (run.folder / "batch_output.jsonl").read_text().splitlines())
        for (url, _), reply, line in zip(requests, replies, batch, strict=True):
            (ChatCompletion if url == CHAT else Completion).model_validate(reply, strict=True)
            (ours, numbers), (theirs, wanted) = (
                without_logprobs([body["choices"], body["usage"]])
                for body in (reply, line["response"]["body"])
            )
            assert ours == theirs and numbers == pytest.approx(wanted, abs=1e-3)
        assert replies[1]["choices"][0]["weights"] == [0, 1]
        tokens = oracle.generate(zoo.workers, zoo.prompts[2], 0, limit=8, seed=2, ends=zoo.ends)
        text = tiny.byte_tokenizer().decode(tokens, skip_special_tokens=True)
        assert replies[2]["choices"][0]["message"]["content"] == text

    def test_a_stream_joins_to_the_whole_reply(self, served):
        options = {"seed": 5, "n": 3, "max_tokens": 30, "stop": "the", "logprobs": True}
        whole = served.chat("Grüße", **options)
        body = {"messages": [{"role": "user", "content": "Grüße"}], "model": "ensemble"} | options
        body["stream_options"] = {"include_usage": True}
        with served.client.chat.completions.stream(**body) as stream:
            for _ in stream:
                pass
            joined = stream.current_completion_snapshot
        for one, other in zip(whole.choices, joined.choices, strict=True):
            assert (one.message.content, one.finish_reason) == (
                other.message.content,
                other.finish_reason,
            )
            assert [e.bytes for e in one.logprobs.content] == [
                e.bytes for e in other.logprobs.content
            ]
        assert whole.usage == joined.usage
        *events, end, _ = served.http.post(CHAT, json=body | {"stream": True}).text.split("\n\n")
        assert end == "data: [DONE]" and len(events) > 10
        for event in events:
            ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True)

    @pytest.mark.filterwarnings("ignore:deprecated")
    def test_several_prompts_in_one_request_for_completions(self, served):
        def create(prompt, **options):
            return served.client.completions.create(
                model="ensemble", prompt=prompt, seed=3, n=2, **options
            )

        both, each = create(["a", "the fox"]), [create("a"), create("the fox")]
        texts = [choice.text for one in each for choice in one.choices]
        assert [(choice.index, choice.text) for choice in both.choices] == list(enumerate(texts))
        assert both.usage.total_tokens == sum(one.usage.total_tokens for one in each)
        pieces = [chunk.choices[0] for chunk in create(["a", "the fox"], stream=True)]
        assert ["".join(p.text for p in pieces if p.index == n) for n in range(4)] == texts

    def test_requests_without_a_seed_draw_afresh_and_are_counted(self, served):
        names = [("requests", {"status": "200"}), ("tokens", {"kind": "completion"})]
        before = [served.metric(f"specfed_{name}_total", **labels) for name, labels in names]
        replies = [served.chat("a") for _ in range(3)]
        assert len({reply.choices[0].message.content for reply in replies}) == 3
        after = [served.metric(f"specfed_{name}_total", **labels) for name, labels in names]
        written = sum(reply.usage.completion_tokens for reply in replies)
        assert after == [before[0] + 3, before[1] + written]
        assert [model.id for model in served.client.models.list()] == ["ensemble"]
        assert served.http.get("/health").json() == {"status": "ok"}

    def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(self, served, engines):
        def has_open(samples):
            return wait_until(lambda: served.metric("specfed_open_samples") == samples, 5)

        stream = served.chat("a", n=2, stream=True, **ENDLESS)
        assert served.chat("a").choices and has_open(2)  # This one has joined the batch and left.
        with socket.create_connection(served.server._socket.getsockname()) as waiting:
            body = json.dumps(HELLO | ENDLESS | {"n": 18})
            head = (
                f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
            )
            waiting.sendall(f"POST {CHAT} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            assert has_open(20)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                served.chat("a")
        assert has_open(2) and served.chat("a").choices
        stream.close()
        assert has_open(0) and wait_until(lambda: all(engine.is_idle for engine in engines), 2)
        assert served.metric("specfed_requests_total", status="499") == 2

    @pytest.mark.parametrize(
        ("place", "fault"),
        [
            ("worker.responder.Responder.respond", KeyError("secret")),
            ("worker.responder.Responder.respond", InputError("secret")),
            ("job.rows.RowMaker.generated", KeyError("secret")),
        ],
    )
    def test_a_fault_fails_the_running_requests_and_no_later_one(
        self, served, engines, place, fault
    ):
        stream = served.chat("a", stream=True, **ENDLESS)
        with mock.patch(f"specfed_mpi.{place}", side_effect=fault):
            status, message = error_of(served.http.post(CHAT, json=HELLO))
            assert status == 500 and "secret" not in message
            with pytest.raises(openai.APIError, match="log has the cause"):
                list(stream)
        assert served.chat("a").choices

    @pytest.mark.parametrize(
        ("body", "status", "cause"),
        [
            (HELLO | {"model": "gpt"}, 404, "has 'ensemble'"),
            (HELLO | {"temperature": -1}, 400, "temperature"),
            (HELLO | {"temprature": 1}, 400, "temprature"),
            (HELLO | {"stream": "yes"}, 400, "stream"),
            (HELLO | {"logit_bias": {"999": 1}}, 400, "token 999"),
            (HELLO | {"n": 21}, 400, "limit is 20"),
            (HELLO | {"stop": list(map(str, range(65)))}, 400, "64 stop strings"),
            (HELLO | {"prompt": "a"}, 400, "not prompt"),
            (HELLO | {"router": "/etc/hostname"}, 400, "cannot name a file"),
            (HELLO | {"extra_body": {"Router": "/etc/hostname"}}, 400, "cannot name a file"),
            (HELLO | {"template_file": "/etc/hostname"}, 400, "not supported"),
            (HELLO | {"chat_template_kwargs": {"chat_template": "x"}}, 400, "not an argument"),
            (HELLO | {"user": "x" * 100_000}, 413, "100000 bytes"),
            (
                {"messages": [{"role": "user", "content": "x" * 600}], "stream": True},
                400,
                "context",
            ),
            (
                {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
                400,
                "only text",
            ),
            ({"messages": [{"role": "user", "content": " "}]}, 400, "empty"),
            ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "JSON"),
            ({"messages": "a"}, 400, "a list of messages"),
            ([HELLO], 400, "object"),
            ("{", 400, "JSON"),
            ('{"messages": ' + "[" * 70 + "]" * 70 + "}", 400, "nested"),
            ("[" * 50_000, 400, "nested"),
        ],
        ids=lambda value: str(value)[-30:],
    )
    def test_bad_input_gets_openais_error(self, served, body, status, cause):
        content = body if isinstance(body, str) else json.dumps(body)
        headers = {"Content-Type": "application/json"}
        found, message = error_of(served.http.post(CHAT, content=content, headers=headers))
        assert found == status and cause in message

    scalars = st.none() | st.booleans() | st.integers() | st.floats(-2, 2) | st.text(max_size=3)
    keys = st.sampled_from(["role", "content", "type", "function", "name", "text", "tool_calls"])
    values = st.recursive(
        scalars | st.sampled_from(["user", "assistant", "tool", "function"]),
        lambda inner, keys=keys: st.lists(inner, max_size=2) | st.dictionaries(keys, inner),
        max_leaves=5,
    )
    fields = sorted({*REQUEST_SETTINGS, *SPELLINGS, *UNSUPPORTED, "stream_options", "body"})

    @settings(max_examples=120)
    @given(st.sampled_from(fields), values, st.sampled_from(["field", "message", "prompt"]), keys)
    def test_no_value_is_a_fault_of_the_server(self, served, field, value, where, key):
        url, body = {
            "field": (CHAT, HELLO | {field: value} | {"max_tokens": 1}),
            "message": (CHAT, {"messages": [HELLO["messages"][0] | {key: value}], "max_tokens": 1}),
            "prompt": (TEXT, {"prompt": value, "max_tokens": 1}),
        }[where]
        assert served.http.post(url, json=body).status_code in (200, 400)

    def test_a_web_page_cannot_call_it(self, served):
        for headers in [
            {"Origin": "http://localhost:3000"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Host": "rebound.example:8000"},
            {"Host": "127.0.0.1.rebound.example"},
        ]:
            assert error_of(served.http.post(CHAT, json=HELLO, headers=headers))[0] == 403
            assert error_of(served.http.get("/v1/models", headers=headers))[0] == 403
        form = served.http.post(
            CHAT, content=json.dumps(HELLO), headers={"Content-Type": "text/plain"}
        )
        preflight = served.http.options(CHAT, headers={"Origin": "http://page.example"})
        assert [error_of(response)[0] for response in (form, preflight)] == [415, 405]
        assert not any(name.startswith("access-control") for name in preflight.headers)
        assert served.http.get("/v1/models", headers={"Host": "[::1]:9"}).status_code == 200
        assert error_of(served.http.get("/docs"))[0] == 404


def test_what_is_refused_before_the_models_load(tmp_path):
    with pytest.raises(InputError, match="SPECFED_API_KEY"):
        bound_socket("0.0.0.0", 0, None)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        bound_socket(*taken.getsockname(), None)
    (tmp_path / "c.toml").write_text("limit = 3")
    for arguments, cause in [
        (["--port", "70000"], "--port 70000"),
        (["--prot", "1"], "--port"),
        (["--score"], "not a flag"),
        (["--config", str(tmp_path / "c.toml")], "sets limit"),
    ]:
        with pytest.raises(InputError, match=cause):
            parse(arguments)


def test_a_key_sources_and_a_folder_that_grows_over_restarts(world, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = tiny.save(tmp_path / "long", tiny.build(max_position_embeddings=2048))
    options = {"workers": [model], "documents": ROOT / "examples/documents/south"}
    options |= {"out": tmp_path / "out", "max_new_tokens": 5}
    question = "How deep is the well?"
    with serving.in_process("sesame", **options) as served:
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": b"Bearer \xe9"}):
            assert error_of(served.http.post(CHAT, json=HELLO, headers=headers))[0] == 401
        assert [served.http.get(path).status_code for path in ("/metrics", "/health")] == [401, 200]
        first = served.chat(question, n=2, extra_headers={"Host": "node7:8000"})
        assert first.choices[0].sources == [{"worker": 0, "name": "water.md"}]
    with (
        serving.in_process(**options) as served,
        mock.patch("specfed_mpi.job.recorder.time") as clock,
    ):
        clock.perf_counter = lambda: time.perf_counter() + IDLE_SECONDS
        *_, last = served.chat(question, stream=True)
        assert last.choices[0].sources == first.choices[0].sources
    run = Run(tmp_path / "out")
    assert [(row["index"], row["request"]["custom_id"]) for row in run.rows] == [
        (0, first.id),
        (0, first.id),
        (1, last.id),
    ]
    assert [row["text"] for row in run.rows[:2]] == [c.message.content for c in first.choices]
    assert run.table("rounds")["committed_tokens"].sum() == run.summary["generated_tokens"] == 15
    assert run.summary["generation_seconds"] < IDLE_SECONDS
    assert len(report.load_run(run.folder).generations) == 3
    assert "holds another run" in world.refusal(**options)
    with pytest.raises(InputError, match="--seed was 0"), serving.in_process(**options, seed=1):
        pass

    def disk_is_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("specfed_mpi.records.generations.GenerationLog.append", disk_is_full)
    with serving.in_process(**options) as served:
        with pytest.raises(openai.InternalServerError, match="cannot go on"):
            served.chat(question)
        served.thread.join(10)
        assert "No space left" in str(served.error)


def test_news_of_a_site_goes_to_the_log_and_its_absence_is_no_bad_request(
    zoo, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(serving, "LocalRanks", lambda given: LocalRanks(given, 2))
    keys, is_away = site_rig.make_federation(tmp_path / "keys", "north"), False

    def away(_, reply):
        if is_away:
            raise site_rig.Cut
        return reply

    invitation = site_rig.invitation_of(keys, "north")
    site = site_rig.Site(invitation, site_rig.host(zoo.workers[1], "north"), tmp_path / "log", away)
    options = {"workers": [zoo.workers[0], "site:north"], "federation": keys, "timeout": 1}
    with site_rig.running(site), serving.in_process(**options, min_workers=1) as served:
        assert served.chat("a", max_tokens=3).choices[0].took_part == [0, 1]
        is_away = True
        assert served.chat("a", max_tokens=3).choices[0].took_part == [0]
        assert "site:north is out" in capsys.readouterr().err
        assert error_of(served.http.post(CHAT, json=HELLO | {"weights": [0, 1]}))[0] == 500
        assert "A site is absent" in capsys.readouterr().err


@pytest.mark.parametrize(("timeout", "interrupts"), [(1, 1), (300, 2)])
def test_a_request_that_outlasts_the_stop_gets_an_error(zoo, engines, timeout, interrupts):
    with serving.in_process(workers=zoo.workers[:1], timeout=timeout, gamma=0) as served:
        stream = served.chat("a", stream=True, **ENDLESS)
        for _ in range(interrupts):
            served.server.http.handle_exit(signal.SIGINT, None)
        with pytest.raises(openai.APIError, match="was stopped"):
            list(stream)
    assert not served.error


@pytest.mark.slow
def test_a_signal_lets_requests_finish_and_a_dead_rank_ends_the_server(zoo, tmp_path):
    options = {"workers": zoo.workers[:1], "batch_size": 1, "gamma": 0}
    with (
        serving.command(2, **options, out=tmp_path / "out") as launched,
        serving.command(**options) as alone,
    ):
        stream = serving.when_ready(launched).chat("a", n=2, stream=True, **ENDLESS)
        launched.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 2
        assert launched.wait(30) == 0, launched.stdout.read()
        assert Run(tmp_path / "out").summary["generated_tokens"] == 900

        stream = serving.when_ready(alone).chat("a", n=20, stream=True, **ENDLESS)
        descendants = psutil.Process(alone.pid).children(recursive=True)
        [p for p in descendants if "specfed_mpi.library.host" in p.cmdline()][-1].kill()
        with pytest.raises(openai.APIError, match="A rank has died"):
            list(stream)
        assert alone.wait(30) == 1 and "A rank has died" in alone.stdout.read()
