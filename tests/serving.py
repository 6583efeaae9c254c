"""Runs the OpenAI server for tests: in this process, or as the command that a user types."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from unittest import mock

import httpx
import openai
from mpi_jobs import MPIRUN, LocalRanks, flags, kill_tree
from prometheus_client.parser import text_string_to_metric_families

from specfed_mpi.serve.options import parse
from specfed_mpi.serve.server import Server


class Served:
    """A server's address, with OpenAI's client and a plain one."""

    def __init__(self, url, key=None):
        self.url, self.key = url, key or "none"
        # Both skip the certificates, which are slow to load.
        self.http = httpx.Client(base_url=url.removesuffix("/v1"), verify=False, timeout=60)
        plain = openai.DefaultHttpxClient(verify=False)
        self.client = openai.OpenAI(
            base_url=url, api_key=self.key, max_retries=0, timeout=60, http_client=plain
        )

    def chat(self, prompt, **options):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.client.chat.completions.create(model="ensemble", messages=messages, **options)

    def metric(self, name, **labels):
        text = self.http.get("/metrics", headers={"Authorization": f"Bearer {self.key}"}).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return sum(s.value for s in samples if s.name == name and s.labels == labels)


@contextmanager
def in_process(key=None, **options):
    with mock.patch("specfed_mpi.serve.server.start_ranks", LocalRanks):
        server = Server(*parse(flags(port=0, **options)), key)
    served = Served(server.url, key)
    served.server, served.error = server, None

    def run():
        try:
            server.run()
        except Exception as error:
            served.error = error

    served.thread = threading.Thread(target=run)
    served.thread.start()
    try:
        yield served
    finally:
        server.http.should_exit = True
        served.thread.join()


@contextmanager
def command(ranks=None, **options):
    """Yields the process. With no `ranks` there is no mpirun."""
    launcher = [*MPIRUN, "-n", str(ranks)] if ranks else []
    process = subprocess.Popen(
        [*launcher, sys.executable, "-m", "specfed_mpi.serve", *flags(port=0, **options)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={name: value for name, value in os.environ.items() if name != "SPECFED_API_KEY"},
    )
    try:
        yield process
    finally:
        kill_tree(process)


def when_ready(process):
    lines = []
    for line in process.stdout:
        if line.startswith("Serving"):
            return Served(line.split()[-1])
        lines.append(line)
    raise AssertionError("".join(lines))
