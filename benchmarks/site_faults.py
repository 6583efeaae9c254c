"""Strikes a job of sites, in network namespaces: python benchmarks/site_faults.py TRIALS [SEED]

It needs root. It fails if a sample is lost, doubled or changed, or if anything hangs. With the seed
0, which is the default, parties that have no right to join first try to, and one cut is so long
that both sides give the connection up.
"""

import json
import os
import random
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

from common import new_out
from network import ADDRESS, Network, import_for_forks
from sites import FLOAT32
from toys import toy_model

FAULTS = ("cut", "reset", "stall", "kill")
PATIENCE_SECONDS, LONG_CUT_SECONDS = 90, 30
ROWS = [
    {"prompt": "the fox"},
    {"prompt": "she sells sea shells", "logprobs": 2},
    {"prompt": "a dog", "weights": [0, 1]},
    {"prompt": "digits", "regex": "[0-9a-f]{12}"},
    {"prompt": "the shore", "combine": "product"},
]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"Hung while waiting for {what}."
        time.sleep(0.02)


def dial_without_invitation(authority):
    """Tries TLS with no certificate, and then no TLS."""
    import grpc

    from specfed_mpi.transport.sites.certificates import COORDINATOR_NAME
    from specfed_mpi.transport.sites.channel import METHOD, SERVICE

    name = [("grpc.ssl_target_name_override", COORDINATOR_NAME)]
    secure = grpc.secure_channel(ADDRESS, grpc.ssl_channel_credentials(authority.encode()), name)
    for channel in (secure, grpc.insecure_channel(ADDRESS)):
        call = channel.stream_stream(f"/{SERVICE}/{METHOD}")(iter(()), timeout=10)
        assert call.code() == grpc.StatusCode.UNAVAILABLE
        assert "Connection refused" not in call.details(), "No job was listening."


class Campaign:
    def __init__(self, network, seed):
        self.network, self.draw, folder = network, random.Random(seed), network.folder
        self.models = {host: toy_model(host) for host in (1, 2)}
        (prompts := folder / "rows.json").write_text(json.dumps(ROWS))
        self.flags = ["--prompts", str(prompts), "--samples", "6", "--max-new-tokens", "24"]
        self.flags += ["--federation", network.keys, "--workers", *network.job["workers"]]
        self.out, self.processes = new_out(), {}
        for host in (1, 2, 0):
            self.start(host, batch_size=32)
        self.wanted = self.finish()
        self.out = new_out()
        self.start(0)

    def start(self, host, batch_size=None):
        from specfed_mpi import run

        if host:
            self.processes[host] = self.network.start_site(host, self.models[host], *FLOAT32)
        else:
            size = batch_size or self.draw.choice([1, 1, 2, 5])
            own = ["--out", str(self.out), "--batch-size", str(size), "--timeout", "60"]
            self.processes[0] = self.network.fork(0, run.main, [*self.flags, *own])

    def lines(self):
        path = self.out / "generations.jsonl"
        return path.read_bytes().split(b"\n")[:-1] if path.exists() else []

    def finish(self):
        (coordinator := self.processes[0]).join(PATIENCE_SECONDS)
        assert coordinator.exitcode == 0, coordinator.log.read_text()
        return self.lines()

    def await_progress(self):
        """Returns once a job is running, and has finished another sample."""
        before, coordinator = self.lines(), self.processes[0]
        wait_until(lambda: len(self.lines()) > len(before) or not coordinator.is_alive(), "a row")
        lines = self.lines()
        assert set(before) <= set(lines) <= set(self.wanted) and len(set(lines)) == len(lines)
        if not coordinator.is_alive() or len(lines) > len(self.wanted) - 5:
            assert self.finish() == self.wanted
            self.out = new_out()
            self.start(0)
            self.await_progress()

    def strike(self, fault, host, seconds):
        process = self.processes[host]
        if fault == "cut":
            self.network.command(host, "ip", "link", "set", "eth0", "down")
            time.sleep(seconds)
            self.network.command(host, "ip", "link", "set", "eth0", "up")
        elif fault == "reset":
            self.network.command(host, "ss", "--kill", "--tcp", "state", "established")
        elif fault == "stall":
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(process.pid, signal.SIGCONT)
        else:
            process.kill()
            process.join()
            self.start(host)

    def meet_strangers(self):
        """Each dials from host 3, and must be told why it gets no work."""
        from specfed_mpi.transport.sites.invitations import FederationFolder

        network, folder = self.network, FederationFolder(Path(self.network.keys))
        foreign = Path(network.invite("foreign", "s1"), "s1.invite")
        forged = json.loads(foreign.read_text()) | {"authority": folder.keys.authority}
        (path := foreign.with_name("forged.invite")).write_text(json.dumps(forged))
        path.chmod(0o600)
        revoked = folder.invite("gone", 1).rename(foreign.with_name("gone.invite"))
        folder.revoke("gone")
        self.await_progress()
        (caller := network.fork(3, dial_without_invitation, folder.keys.authority)).join()
        assert caller.exitcode == 0, caller.log.read_text()
        print("Refused: a caller with no invitation", flush=True)
        for invitation, reason in {
            foreign: "not this federation's coordinator",
            path: "failed to connect",
            revoked: "revoked",
            folder.invite("old", -0.5): "expired",
        }.items():
            self.await_progress()
            site = network.start_site(3, self.models[1], invitation=str(invitation))
            wait_until(
                lambda s=site, r=reason: self.await_progress() or r in s.log.read_text(), reason
            )
            site.kill()
            assert "Working" not in site.log.read_text()
            assert "again" not in self.processes[0].log.read_text()
            print(f"Refused: {site.log.read_text().splitlines()[-1]}", flush=True)


def main(trials, seed=0):
    import_for_forks()
    with closing(Network("20ms", 3)) as network:
        network.job["workers"].pop()
        campaign = Campaign(network, seed)
        if not seed:
            campaign.meet_strangers()
            campaign.await_progress()
            campaign.strike("cut", 1, LONG_CUT_SECONDS)
        for trial in range(1, trials + 1):
            campaign.await_progress()
            time.sleep(campaign.draw.uniform(0, 0.1))
            fault, host = campaign.draw.choice(FAULTS), campaign.draw.choice([0, 0, 1, 2])
            campaign.strike(fault, host, campaign.draw.uniform(0.1, 2))
            print(f"{trial}: {fault} at {'a site' if host else 'the coordinator'}", flush=True)
        assert campaign.finish() == campaign.wanted
    print("Every run has the rows of the undisturbed one.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
