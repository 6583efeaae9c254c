"""`Ensemble`, with real ranks: its own, a notebook's, and mpirun's."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import nbformat
import oracle
import psutil
import pytest
from mpi_jobs import MPIRUN, Run, wait_until
from nbclient import NotebookClient

from specfed_mpi import Ensemble
from specfed_mpi.report import load_run

ENDLESS = {"samples": 4000, "max_new_tokens": 400, "logit_bias": {1: -100, 2: -100}}


def ranks_under(pid):
    children = psutil.Process(pid).children(recursive=True)
    return [c for c in children if "specfed_mpi.library.host" in c.cmdline() and not c.children()]


def are_gone(processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


def truth(zoo, prompt, index, **options):
    return oracle.generate(zoo.workers, prompt, index, **{"limit": 8, "ends": zoo.ends} | options)


def test_importing_is_instant():
    code = "import sys; from specfed_mpi import Ensemble; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "specfed_mpi.api" in modules and not {"torch", "mpi4py", "numpy"} & set(modules)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"temprature": 1}, "temperature"), ({"weights": [1]}, "2 workers"), ({"out": "x"}, "a call")],
)
def test_bad_settings_start_no_rank(keywords, message):
    with pytest.raises(ValueError, match=message):
        Ensemble(**keywords)


def check_streams_and_threads(zoo, ensemble):
    """An endless stream keeps rounds in flight while the other calls come and go."""
    endless = ensemble.stream("a", **ENDLESS | {"samples": 1})
    assert next(endless)
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(ensemble.generate, prompt, seed=3) for prompt in zoo.prompts]
        refused = pool.submit(ensemble.generate, "a", logit_bias={999: 1})
        endless.close()
        assert [call.result()[0].token_ids for call in calls] == [
            truth(zoo, prompt, 0, seed=3) for prompt in zoo.prompts
        ]
        assert "token 999" in str(refused.exception())
    options = {"seed": 4, "max_new_tokens": 40, "stop": "the"}
    pieces = list(ensemble.stream("Grüße", **options))
    assert len(pieces) > 1 and "".join(pieces) == ensemble.generate("Grüße", **options)[0].text
    with pytest.raises(RuntimeError, match="empty"):
        list(ensemble.stream(" "))
    with pytest.raises(ValueError, match="one prompt and one sample"):
        list(ensemble.stream(["a", "b"]))


def test_calls_on_one_ensemble(zoo, world, tmp_path, capsys, monkeypatch):
    turns = [{"role": "system", "content": "s"}, {"role": "user", "content": "the fox"}]
    with Ensemble(workers=zoo.workers, draft=zoo.draft, max_new_tokens=8) as ensemble:
        ranks = ranks_under(os.getpid())
        shared = {m.path for m in ranks[0].memory_maps() if m.path.startswith("/dev/shm/")}
        first = ensemble.generate(zoo.prompts, samples=2)
        rows = world.run(**zoo.job | {"max_new_tokens": 8}, samples=2).rows
        assert [{name: getattr(s, name) for name in rows[0]} for s in first] == rows

        mixed = ensemble.generate(["a", turns, {"prompt": "a", "seed": 7, "id": "x"}], top_k=9)
        assert [sample.token_ids for sample in mixed] == [
            truth(zoo, "a", 5, top_k=9),
            truth(zoo, turns, 6, top_k=9),
            truth(zoo, "a", 0, top_k=9, seed=7),
        ]
        assert mixed[2].id == "x" and ensemble.generate([]) == []
        (seeded,) = ensemble.generate("a", seed=7, max_tokens=3, weights=(0, 1), logprobs=1)
        assert seeded.token_ids == truth(zoo, "a", 0, seed=7, limit=3, weights=[0, 1])
        assert seeded.logprobs[0]["workers"] == [None, seeded.logprobs[0]["logprob"]]

        for prompts, keywords, message in [
            (["a"], {"temperature": -1}, "temperature"),
            (["a"], {"best_of": 2}, "best_of"),
            (["a"], {"workers": ["x"]}, "give it to Ensemble"),
            (["a"], {"logit_bias": {999: 1}}, "token 999"),
            (["a", {"other": 1}], {}, r"prompts\[1\]"),
            ([object()], {}, "is not text"),
        ]:
            with pytest.raises(ValueError, match=message):
                ensemble.generate(prompts, **keywords)
        capsys.readouterr()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
        threading.Timer(2.6, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            ensemble.generate("a", **ENDLESS)
        with pytest.warns(UserWarning, match="1 of 2 samples .* empty"):
            assert ensemble.generate(["a", " "])[0].token_ids == truth(zoo, "a", 8)

        pair, conversation, text = ensemble.score([("a", " the fox"), (turns, "b"), "the dog"])
        mixed, each = oracle.logprobs(zoo.workers, "a", pair.token_ids)
        chosen = range(len(mixed)), pair.token_ids
        assert [pair.logprob, *pair.worker_logprobs] == pytest.approx(
            [one[chosen].sum() for one in (mixed, *each)], abs=1e-3
        )
        assert (conversation.prompt, text.text, pair.is_greedy) == (turns, "the dog", False)
        (best,) = ensemble.score([{"prompt": "a", "c": [" the fox", "b"]}], choices_field="c")
        assert best.choice_logprobs[0] == pytest.approx(pair.logprob, abs=1e-5)

        monkeypatch.chdir(tmp_path)
        recorded = ensemble.generate(["a", "b"], out="run")
        assert [s.token_ids for s in recorded] == [truth(zoo, "a", 10), truth(zoo, "b", 11)]
        assert list(load_run("run").generations["text"]) == [sample.text for sample in recorded]
        assert ensemble.generate(["a", "b"], out="run") == recorded
        with pytest.raises(ValueError, match="holds another run"):
            ensemble.generate(["c"], out="run")
        (tmp_path / "p.txt").write_text("a\n")
        assert ensemble.generate(tmp_path / "p.txt")[0].token_ids == truth(zoo, "a", 12)
        check_streams_and_threads(zoo, ensemble)
    assert len(ranks) == 3 and wait_until(lambda: are_gone(ranks), 5)
    assert not any(map(os.path.exists, shared))
    with pytest.raises(RuntimeError, match="closed"):
        ensemble.generate("a")


@pytest.mark.slow
def test_a_notebook_sees_progress_and_outlives_a_dead_rank(zoo):
    cells = [
        f"from specfed_mpi import Ensemble\nensemble = Ensemble(workers={zoo.workers[:1]})",
        "print(ensemble.generate('a', max_new_tokens=8)[0].token_ids)",
        "import psutil, threading\n"
        "rank = [p for p in psutil.Process().children(True) if not p.children()][-1]\n"
        "threading.Timer(3, rank.kill).start()\n"
        f"ensemble.generate('a', **{ENDLESS})",
        "ensemble.generate('a')",
        "print('alive', psutil.Process().children(True))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=120, allow_errors=True).execute()
    _, tokens, killed, later, last = (cell.outputs for cell in notebook.cells)
    assert json.loads(tokens[-1].text) == oracle.generate(zoo.workers[:1], "a", 0, limit=8)
    assert "/4000 samples" in killed[0].text
    assert "A rank has died" in killed[-1].evalue and "A rank has died" in later[-1].evalue
    assert last[0].text == "alive []\n"


@pytest.mark.slow
def test_no_rank_outlives_a_killed_owner(zoo):
    """A forked child keeps the owner's socket open."""
    code = (
        "import os, sys; from specfed_mpi import Ensemble\n"
        f"ensemble = Ensemble(workers={zoo.workers[:1]})\n"
        "if not os.fork(): sys.stdin.read(); os._exit(0)\n"
        f"print(flush=True); ensemble.generate('a', **{ENDLESS})"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as owner:
        owner.stdout.readline()
        ranks = ranks_under(owner.pid)
        launchers = [parent for rank in ranks for parent in rank.parents()[:2]]
        owner.kill()
        assert wait_until(lambda: are_gone([*ranks, *launchers]), 10) and ranks


SCRIPT = """
import json, os, signal, sys, threading
from specfed_mpi import Ensemble
workers, endless, out = json.loads(sys.argv[1])
try:
    Ensemble(workers=[workers[0], "./missing"])
except ValueError as error:
    print(json.dumps(str(error)))
with Ensemble(workers=workers, max_new_tokens=8) as ensemble:
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        ensemble.generate("a", **endless)
    except KeyboardInterrupt:
        print(json.dumps(ensemble.generate("a", out=out)[0].token_ids))
    unfinished = ensemble.stream("a", **endless | {"samples": 1})
    next(unfinished)
raise SystemExit(7)
"""


@pytest.mark.slow
def test_a_script_under_mpirun_runs_on_rank_0_alone(zoo, tmp_path):
    arguments = json.dumps([zoo.workers, ENDLESS, str(tmp_path / "out")])
    command = [*MPIRUN, "-n", "3", sys.executable, "-c", SCRIPT, arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 7, result.stderr
    refusal, tokens = map(json.loads, result.stdout.splitlines()[:2])
    assert "./missing does not exist" in refusal and result.stdout.count("missing does") == 1
    assert [tokens] == [truth(zoo, "a", 0)] == Run(tmp_path / "out").tokens
