"""What sites cost, in network namespaces: python benchmarks/sites.py DATA [CASE …]

It needs root. The cases are ranks, documents, two_workers, traffic and scaling.
"""

import json
import multiprocessing
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from unittest import mock

from common import MEDIUM, RELEASE, SMALL, new_out, released, summary_of
from network import Network, import_for_forks
from paired import Entrant, compare, translations
from toys import toy_model

PAIR = [SMALL, MEDIUM]
FLOAT32 = ["--dtype", "float32"]
WARM_UP = [{"prompt": "Name five rivers.", "max_tokens": 24}]


def _answer_calls(settings, pipe):
    from specfed_mpi import Ensemble

    with Ensemble(**settings) as ensemble:
        while rows := pipe.recv():
            began, samples = time.perf_counter(), ensemble.generate(rows)
            pipe.send((time.perf_counter() - began, [sample.token_ids for sample in samples]))


class Sites:
    """An entrant whose workers are sites. Each of `sites` has a model and the site's flags."""

    def __init__(self, trip, sites, **settings):
        self._network = network = Network(trip, len(sites))
        for host, site in enumerate(sites, 1):
            network.start_site(host, *site)
        self._pipe, far_end = multiprocessing.Pipe()
        self._coordinator = network.fork(0, _answer_calls, network.job | settings, far_end)
        far_end.close()

    def generate(self, rows):
        self._pipe.send(rows)
        return self._pipe.recv()

    def close(self):
        if self._coordinator.is_alive():
            self._pipe.send(None)
            self._coordinator.join(10)
        self._network.close()


def contest(makers, cases):
    """The entrants stay loaded, and take turns on each call. See paired.py."""
    with ExitStack() as stack:
        loaded = {name: stack.enter_context(closing(make())) for name, make in makers.items()}
        for entrant in loaded.values():
            entrant.generate(WARM_UP)
        for title, calls in cases.items():
            compare(title, loaded, calls)


def ranks(data):
    batched = [row | {"max_tokens": 16} for row in translations(data, 96)]
    contest(
        {
            "sites": lambda: Sites("0ms", [[model] for model in PAIR]),
            "ranks": lambda: Entrant({"workers": PAIR}, trip="0ms"),
        },
        {
            "One sequence": [[row] for row in translations(data, 38)[32:]],
            "A batch of 32": [batched[start::3] for start in range(3)],
        },
    )


def documents(data):
    """XQuAD's paragraphs are dealt to four sites, which share the machine's cores."""
    paragraphs = list(map(json.loads, Path(data, "xquad_en.jsonl").read_text().splitlines()))
    folder, sites = new_out(), []
    for number in range(4):
        rows = (json.dumps({"id": one["id"], "text": one["text"]}) for one in paragraphs[number::4])
        (path := folder / f"{number}.jsonl").write_text("\n".join(rows))
        sites.append([SMALL, "--documents", str(path), "--dtype", "int8"])
    questions = [one["questions"][0]["question"] for one in paragraphs]
    short = [{"prompt": text, "temperature": 0, "max_tokens": 16} for text in questions[:64]]
    endless = {"seed": 1, "max_tokens": 128, "logit_bias": {"2": -100}}
    long = [[{"prompt": f"{text} Explain at length."} | endless] for text in questions[64::30]]
    contest(
        {"100 ms": lambda: Sites("100ms", sites), "an open link": lambda: Sites("0ms", sites)},
        {"One answer of 128 tokens at a time": long, "64 questions": [short]},
    )


def two_workers(data):
    """The coordinator's draft gets one thread, since the sites are at work on the same cores."""
    calls = [[row] for row in translations(data, 6)]
    for draft in ("none", SMALL):

        def ours(dtype, draft=draft):
            sites = [[model, "--dtype", dtype] for model in PAIR]
            return Sites("100ms", sites, draft=draft, threads=1)

        theirs = {"workers": PAIR, "draft": draft, "dtype": "float32"}
        contest(
            {
                "sites in float32": partial(ours, "float32"),
                RELEASE: partial(Entrant, theirs, trip="100ms", code=released()),
                "sites in the default arithmetic": partial(ours, "auto"),
            },
            {f"One sequence at 100 ms, with the draft {draft}": calls},
        )


def run_job(network, *flags, main=None):
    """Returns the job's folder, and what it printed."""
    from specfed_mpi import run

    out, job = new_out(), network.job
    given = ["--federation", job["federation"], "--workers", *job["workers"], "--out", str(out)]
    (process := network.fork(0, main or run.main, [*given, *flags])).join()
    assert process.exitcode == 0, process.log.read_text()
    return out, process.log.read_text()


def traffic(data):
    (prompts := new_out() / "rows.json").write_text(json.dumps(translations(data, 32)))
    with closing(Network("0ms", 2)) as network:
        for host, model in enumerate(PAIR, 1):
            network.start_site(host, model, *FLOAT32)
        run_job(network, "--prompt", "Hello", "--max-new-tokens", "1")
        print(f"The first job, with the tokenizers: {network.traffic(0)[1]:,} bytes")
        before = network.traffic(0)
        out, _ = run_job(network, "--prompts", str(prompts), "--batch-size", "32")
        positions = summary_of(out)["scored_positions"]
        down, up = ((b - a) / positions for a, b in zip(before, network.traffic(0), strict=True))
    print(f"Bytes per position and worker: {up:.1f} from the sites, and {down:.1f} to them")


def _main_with_processor_time(arguments):
    """Prints the processor time of all the coordinator's threads for each step."""
    from specfed_mpi import run
    from specfed_mpi.engine.engine import Engine

    def timed_step(engine):
        times.append(time.process_time())
        return step(engine)

    step, times = Engine.step, []
    with mock.patch.object(Engine, "step", timed_step):
        code = run.main(arguments)
    print((times[-1] - times[10]) / (len(times) - 11), flush=True)
    return code


def scaling(data):
    models = [toy_model(nudge) for nudge in range(4)]
    flags = ["--prompt", "the fox", "--samples", "8", "--gamma", "0", "--max-new-tokens", "150"]
    flags += ["--logit-bias", '{"1": -100}', "--batch-size", "8"]
    for count in (2, 8, 32):
        with closing(Network("0ms", count)) as network:
            for host in range(1, count + 1):
                network.start_site(host, models[host % 4], "--cache-tokens", "4096", *FLOAT32)
            _, output = run_job(network, *flags, main=_main_with_processor_time)
        each = 1000 * float(output.split()[-1])
        print(f"{count:2} sites: {each:.2f} ms a round, {each / count:.2f} a site", flush=True)


if __name__ == "__main__":
    import_for_forks()
    cases = {case.__name__: case for case in (ranks, documents, two_workers, traffic, scaling)}
    for name in sys.argv[2:] or cases:
        cases[name](sys.argv[1])
