"""Sites give the tokens that ranks give, whatever their links do, and keep what is theirs."""

import json
import random
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import document_oracle
import numpy as np
import oracle
import pytest
import serving
import site_rig
import tiny
from bench import DISTANT, SteadyCost
from mpi_jobs import ROOT, LocalRanks, Run, kill_tree, wait_until
from site_rig import Cut, Site, invitation_of, running
from test_docs import snippets

from specfed_mpi import Ensemble
from specfed_mpi.drafting.costs import Forecast
from specfed_mpi.errors import JobEnd

NAMES = ["north", "south"]
PASSAGES = [
    {"fox.txt": "Zorbly fox keeps quillvex pebbles.", "sea.md": "Wexfrum sea has shells."},
    {"den.txt": "Plimzo fox sleeps under jarnok bushes.", "dog.txt": "Vornish dog barks at dusk."},
]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
PREFILL = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "the "}]
ROWS = [
    {"prompt": "the fox", "n": 2},
    {"prompt": "she sells", "logprobs": 2, "temperature": 0.7, "top_p": 0.9},
    {"prompt": "Grüße", "combine": "product", "weights": [3, -1], "top_k": 5},
    {"prompt": "a", "combine": "product", "logprobs": 1, "max_tokens": 4},
    {"prompt": "the dog", "weights": [0, 1], "repetition_penalty": 1.3},
    {"messages": PREFILL},
    {"prompt": "an object", "json_schema": SCHEMA},
    {"prompt": "digits", "regex": "[0-9]{3}-[a-c]+", "temperature": 1.5},
    {"prompt": "pick", "one_of": ["the fox", "the dog", "sea"]},
    {"prompt": "z" * 600},
]


@pytest.fixture(scope="module")
def hosts(zoo, tmp_path_factory):
    """Each site's model, without documents and with them."""
    folder = tmp_path_factory.mktemp("sites")
    for name, files in zip(NAMES, PASSAGES, strict=True):
        (folder / name).mkdir()
        for file, text in files.items():
            (folder / name / file).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        pairs = list(zip(zoo.workers, NAMES, strict=True))
        return SimpleNamespace(
            plain=[site_rig.host(*pair) for pair in pairs],
            reading=[site_rig.host(m, name, documents=[str(folder / name)]) for m, name in pairs],
        )


@pytest.fixture
def keys(tmp_path):
    return site_rig.make_federation(tmp_path / "keys", *NAMES)


@pytest.fixture
def job(keys):
    workers = [f"site:{name}" for name in NAMES]
    return {"workers": workers, "federation": keys, "ranks": 1, "max_new_tokens": 10, "timeout": 20}


def both(keys, hosted, *tampers, **options):
    sites = zip(NAMES, hosted, [*tampers, None, None], strict=False)
    return running(
        *(
            Site(invitation_of(keys, name), one, keys.parent / f"{name}.log", tamper, **options)
            for name, one, tamper in sites
        )
    )


def written(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def cutting(seed, chance=0.2):
    """Cuts the link at random, but only once the site has been restored and has got further."""
    draw, state = random.Random(seed), SimpleNamespace(since=0)

    def tamper(site, reply):
        state.since += 1
        if state.since > 5 and draw.random() < chance:
            state.since, tamper.cuts = 0, tamper.cuts + 1
            raise Cut
        return reply

    tamper.cuts = 0
    return tamper


@contextmanager
def distant():
    """Makes the coordinator plan as it would for a round trip of 100 ms."""

    def start(self, workers, turns):
        original(self, [SteadyCost(0.02, 0.002) for _ in workers], turns)
        self.link = SteadyCost(*DISTANT[0])

    original = Forecast.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Forecast, "__init__", start)
        yield


def assert_same(rows, wanted):
    """An error names its worker, and a logarithm's last digits depend on the batch."""

    def plain(value):
        if isinstance(value, dict):
            return {key: key == "error" or plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(plain, value))
        return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value

    assert [row | ({"error": True} if "error" in row else {}) for row in rows] == plain(wanted)


@pytest.mark.parametrize("unit", ["token", "byte"])
def test_cut_links_change_no_row(world, zoo, hosts, keys, job, tmp_path, unit):
    options = {"prompts": written(tmp_path / "rows.jsonl", ROWS), "unit": unit, "reach": 1}
    wanted = world.run(workers=zoo.workers, max_new_tokens=10, **options)
    assert ["error" in row for row in wanted.rows] == [False] * 10 + [True]
    cuts = cutting(1), cutting(2)
    with both(keys, hosts.plain, *cuts):
        run = world.run(**job, **options, batch_size=4)
    assert_same(run.rows, wanted.rows)
    assert min(tamper.cuts for tamper in cuts) > 2 and "site:north has joined again" in run.output


def test_a_rank_and_a_site_on_a_slow_link_give_the_oracles_tokens(world, zoo, hosts, keys, job):
    job |= {"workers": [zoo.workers[0], "site:south"], "ranks": 2, "max_new_tokens": 20}
    site = Site(invitation_of(keys, "south"), hosts.plain[1], keys / "log", cutting(3, 0.1))
    with running(site), distant():
        run = world.run(**job, prompt=zoo.prompts[:3], batch_size=1)
    for index, prompt in enumerate(zoo.prompts[:3]):
        wanted = oracle.generate(zoo.workers, prompt, index, limit=20, ends=zoo.ends)
        assert run.tokens[index] == wanted
    assert any(message.writings for message in site.messages)


@pytest.mark.parametrize("unit", ["token", "byte"])
def test_scoring_at_sites(world, zoo, hosts, keys, job, tmp_path, unit):
    rows = [{"prompt": prompt, "text": "the lazy dog sells shells"} for prompt in zoo.prompts]
    options = {"prompts": written(tmp_path / "rows.jsonl", rows), "reference_field": "text"}
    options |= {"score": True, "unit": unit, "logprobs": 3, "batch_size": 1, "max_new_tokens": None}
    if unit == "token":  # The two templates put different white space before a reply.
        options |= {"chat": "off"}
    with both(keys, hosts.plain, cutting(4, 0.5), cutting(5, 0.5)):
        run = world.run(**job | options)
    assert_same(run.rows, world.run(workers=zoo.workers, **options).rows)
    assert all("logprob" in row for row in run.rows)


def test_documents_stay_at_their_sites(world, zoo, hosts, keys, job):
    sources = {"fox": ["fox.txt", "den.txt"], "shells": ["sea.md", None], "dog": [None, "dog.txt"]}
    with both(keys, hosts.reading, cutting(6, 0.1)) as sites, distant():
        run = world.run(**job, prompt=list(sources), weights=[3, 1], batch_size=1)
    for row in run.rows:
        question, names = row["prompt"], sources[row["prompt"]]
        passages = [files.get(name) for files, name in zip(PASSAGES, names, strict=True)]
        prompts = [document_oracle.prompt_of(question, passage) for passage in passages]
        shares = document_oracle.weights(zoo.workers, prompts, question, [3, 1])
        assert row["weights"] == pytest.approx(shares, abs=1e-4)
        assert row["token_ids"] == document_oracle.generate(
            zoo.workers, prompts, shares, row["index"], limit=10, ends=zoo.ends
        )
    assert {np.count_nonzero(row["weights"]) for row in run.rows} == {1, 2}
    recorded = b"".join(path.read_bytes() for path in run.folder.iterdir()) + run.output.encode()
    for secret in (b"PRIVATE KEY", b"quillvex", b"jarnok", b"add_generation_prompt", b"/zoo"):
        assert secret not in recorded + b"".join(frame for site in sites for frame in site.sent)
    for site, other, files in zip(sites, NAMES[::-1], PASSAGES[::-1], strict=True):
        for secret in (other, *files):
            assert secret.encode() not in b"".join(site.received)
    first = next(line for line in sites[1].log if line.get("source") == "den.txt")
    assert first["messages"] == [{"role": "user", "content": "fox"}] and "@" in first["user"]
    assert first["passage"] == PASSAGES[1]["den.txt"]


@pytest.mark.parametrize("unit", ["token", "byte"])
def test_no_site_is_sent_another_workers_guess(world, zoo, hosts, keys, job, monkeypatch, unit):
    def guesses(**options):
        with both(keys, hosts.plain) as sites:
            world.run(**job, prompt="fox", unit=unit, samples=2, batch_size=1, **options)
        entries = [entry for site in sites for one in site.messages for entry in one.entries]
        return sum(len(entry.symbols) - entry.committed for entry in entries)

    monkeypatch.setattr("specfed_mpi.drafting.guesser.ngram_guess", lambda *_: None)
    assert guesses(reach=1) == guesses(gamma=2) == 0
    with distant():
        assert guesses() == 0
    assert guesses(draft=zoo.draft, gamma=2) > 0


def test_an_owners_limits_and_hidden_sources(world, hosts, keys, job, monkeypatch):
    monkeypatch.setattr(hosts.reading[0], "hides_sources", True)
    job |= {"prompt": ["shells", "fox", "dog"], "batch_size": 1}
    with both(keys, hosts.reading, limits=(2, None)):
        allowed, refused = world.run(**job, limit=2), world.attempt(**job)
    assert allowed.rows[0]["sources"] == [{"worker": 0, "name": "(hidden)"}]
    assert refused.code == 1 and "limit of 2 prompts for today" in refused.output
    # The log carries the day's count over a restart.
    with both(keys, hosts.reading, limits=(2, None)):
        assert "limit of 2 prompts" in world.attempt(**job | {"prompt": "owl"}).output
    with both(keys, hosts.reading, limits=(None, 1000)) as (north, _):
        assert "limit of 1,000 tokens" in world.attempt(**job, samples=60).output
    assert 900 < sum(line.get("tokens", 0) for line in north.log) <= 1000


def leaving_after(frames):
    def tamper(site, reply):
        if len(site.received) > frames:
            site.leave()
            raise Cut
        return reply

    return tamper


def test_a_site_that_stays_away_stops_the_job_until_it_is_back(world, zoo, hosts, keys, job):
    job |= {"prompt": zoo.prompts, "batch_size": 1, "gamma": 0}
    with both(keys, hosts.plain, None, leaving_after(25)):
        stopped = world.attempt(**job | {"timeout": 1})
    assert stopped.code == 1 and 0 < len(stopped.rows) < len(zoo.prompts)
    assert "site:south is out: it has not answered for 1 s" in stopped.output
    with both(keys, [hosts.plain[0]] * 2):
        assert "revision of the worker site:south" in world.refusal(**job, out=stopped.folder)
    with both(keys, hosts.plain):
        resumed = world.run(**job, out=stopped.folder)
    assert resumed.rows == world.run(**zoo.job | {"max_new_tokens": 10}).rows


def test_with_min_workers_each_row_says_who_took_part(world, zoo, hosts, keys, job, monkeypatch):
    monkeypatch.setattr("specfed_mpi.coordinator.roster._FIRST_NOTE_SECONDS", 0.1)
    job |= {"prompt": zoo.prompts, "batch_size": 2, "samples": 2, "min_workers": 1, "timeout": 1}
    with both(keys, hosts.plain, leaving_after(20)):
        run = world.run(**job, gamma=0)
    assert re.search(r"Waiting at \S+ for site:north \(not connected\)", run.output)
    assert {tuple(row["took_part"]) for row in run.rows} == {(0, 1), (1,)} and len(run.rows) == 10
    for row in run.rows:
        present, place = [zoo.workers[w] for w in row["took_part"]], (row["index"], row["sample"])
        wanted = oracle.generate(present, row["prompt"], *place, limit=10, ends=zoo.ends)
        assert row["token_ids"] == wanted
    with both(keys, hosts.plain[:1]):
        alone = world.run(**job)
        assert "fewer than --min-workers 2" in world.attempt(**job | {"min_workers": 2}).output
    assert {tuple(row["took_part"]) for row in alone.rows} == {(0,)}


def test_the_library_and_the_server_outlive_a_lost_site(zoo, hosts, keys, job, monkeypatch):
    given = {"workers": job["workers"], "federation": str(keys), "timeout": 1}
    monkeypatch.setattr("specfed_mpi.api.start_ranks", lambda given: LocalRanks(given, 1))
    monkeypatch.setattr(serving, "LocalRanks", lambda given: LocalRanks(given, 1))
    wanted, is_away = oracle.generate(zoo.workers, "the fox", 0, limit=8, ends=zoo.ends), False

    def away(site, reply):
        if is_away:
            raise Cut
        return reply

    with both(keys, hosts.plain, away):
        with Ensemble(**given) as ensemble:
            is_away = True
            with pytest.raises(JobEnd, match="site:north is out"):
                ensemble.generate("the fox", seed=0)
            is_away = False
            (sample,) = ensemble.generate("the fox", seed=0, max_new_tokens=8)
        assert sample.token_ids == wanted
        with serving.in_process(**given) as served:
            assert served.chat("the fox", seed=0, max_tokens=8).choices[0].message.content == (
                sample.text
            )


@pytest.mark.slow
def test_the_commands_in_the_docs_give_an_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    model = tiny.save(tmp_path / "model", tiny.build(max_position_embeddings=2048))
    page = "".join(snippets("docs/sites.md", "sh")).replace("\\\n", "")
    page = re.sub(r"HuggingFaceTB/\S+", model, page)
    lines = page.replace("hub.example.org:7443", site_rig.free_address()).splitlines()
    assert len(lines) < 10
    sites, options = [], {"cwd": tmp_path, "stdin": subprocess.DEVNULL, "text": True}
    try:
        for words in map(shlex.split, lines):
            if words[0] == "pip":
                continue
            if words[0] == "scp":  # Here the site's machine is this one.
                words = ["cp", words[1], "."]
            command = [sys.executable if word == "python" else word for word in words]
            if "specfed_mpi.site" in words:
                sites.append(subprocess.Popen(command, stderr=subprocess.PIPE, **options))
            else:
                subprocess.run(command, check=True, timeout=180, **options)
        (row,) = Run(tmp_path / "answer").rows
        assert row["token_ids"] and row["sources"]
        wait_until(lambda: '"left"' in (tmp_path / "north.log").read_text())
        for site in sites:
            assert site.poll() is None
            site.terminate()
            assert "Working on job" in site.communicate(timeout=30)[1] and site.returncode == 0
    finally:
        for site in sites:
            kill_tree(site)
