"""Hosts for a coordinator and its sites: the network namespaces that slow_link.sh makes."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from common import HERE, new_out

from specfed_mpi.system.launch import prepare_environment

ADDRESS = "10.77.0.1:7443"
_forking = multiprocessing.get_context("fork")


def import_for_forks():
    """A process that is forked after this starts in a tenth of the time."""
    prepare_environment()
    for name in ("engine.deployment", "job.job", "coordinator.roster", "site.serving"):
        import_module(f"specfed_mpi.{name}")
    import_module("transformers.models.llama.modeling_llama")


class Network:
    """Host 0 is the coordinator's, and the others are a round trip of `trip` away from it."""

    def __init__(self, trip, sites):
        self.folder, self._processes = new_out(), []
        self.names = [f"s{number}" for number in range(1, sites + 1)]
        holder = ["sh", "-c", 'echo "$PMI_RANK $$"; exec sleep infinity']
        self._script = subprocess.Popen(
            [HERE / "slow_link.sh", trip, str(sites), *holder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        self._holders = dict(
            map(int, self._script.stdout.readline().split()) for _ in range(sites + 1)
        )
        self.keys = self.invite("keys", *self.names)
        self.job = {"workers": [f"site:{name}" for name in self.names], "federation": self.keys}

    def invite(self, folder, *arguments):
        from specfed_mpi import invite

        with redirect_stdout(None):
            out = str(self.folder / folder)
            assert invite.main([*arguments, "--address", ADDRESS, "--out", out]) == 0
        return out

    def fork(self, host, function, *arguments):
        """Runs a function in a new process on a host, and returns it with the path of its `log`."""
        log, holder = self.folder / f"{len(self._processes)}.log", self._holders[host]

        def run():
            os.setns(os.open(f"/proc/{holder}/ns/net", os.O_RDONLY))
            os.sched_setaffinity(0, os.sched_getaffinity(holder))
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
            sys.exit(function(*arguments))

        log.touch()
        self._processes.append(process := _forking.Process(target=run))
        process.start()
        process.log = log
        return process

    def start_site(self, host, model, *flags, invitation=None):
        from specfed_mpi.site.__main__ import main

        invitation = invitation or f"{self.keys}/s{host}.invite"
        return self.fork(host, main, [invitation, "--model", model, *flags])

    def command(self, host, *words):
        subprocess.run(
            ["nsenter", "-n", "-t", str(self._holders[host]), *words],
            check=True,
            capture_output=True,
        )

    def traffic(self, host):
        """Returns the bytes that a host has sent and received, with every header."""
        counters = (
            Path(f"/proc/{self._holders[host]}/net/dev").read_text().split("eth0:")[1].split()
        )
        return int(counters[8]), int(counters[0])

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        for pid in self._holders.values():
            os.kill(pid, 15)
        self._script.communicate()
