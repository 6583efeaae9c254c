"""A seeded campaign of kills, stops and signals: python tests/faults.py TRIALS [SEED]"""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import h5py
import psutil
import tiny
from mpi_jobs import Run, World, finish, flags, kill_tree, ranks_of, start, wait_until

FAULTS = {
    "KILL": [signal.SIGKILL],
    "STOP": [signal.SIGSTOP],
    "TERM twice": [signal.SIGTERM, signal.SIGTERM],
    "USR1": [signal.SIGUSR1],
    "INT": [signal.SIGINT],
}
TIMEOUT = 5


def _strike(arguments, out, fault, rank, delay, during_start):
    """One attempt, and whether the fault reached it before it ended."""
    before, struck = len(Run(out).rows), False
    process = start(3, arguments)
    try:
        wait_until(lambda: len(ranks_of(process)) == 3)
        ranks = ranks_of(process)
        if during_start:
            time.sleep(0.3 + 5 * delay)
        else:
            wait_until(lambda: len(Run(out).rows) > before or process.poll() is not None)
            time.sleep(delay / 4)
        with suppress(psutil.NoSuchProcess):
            for number in FAULTS[fault]:
                ranks[rank].send_signal(number)
                struck = True
        run = finish(process, out, seconds=TIMEOUT + 40)
    finally:
        kill_tree(process)
    wait_until(lambda: not any(r.is_running() and r.status() != "zombie" for r in ranks), 10)
    return run, struck


def campaign(models, folder, trials, seed, samples, share_during_start=0.25):
    """Strikes one run again and again, and starts another whenever it completes."""
    draw, tally = random.Random(seed), Counter()
    job = models | {"samples": samples, "max_new_tokens": 24, "timeout": TIMEOUT}
    whole = World(folder).run(**job)
    wanted = {(row["index"], row["sample"]): row for row in whole.rows}
    out, kept = folder / "struck-0", set()

    def check_finished():
        assert (out / "generations.jsonl").read_bytes() == (
            whole.folder / "generations.jsonl"
        ).read_bytes()
        table = Run(out).table("sequences")
        assert max(Counter(zip(table["index"], table["sample"], strict=True)).values()) == 1
        tally["runs completed"] += 1

    for trial in range(trials):
        fault, rank = list(FAULTS)[trial % len(FAULTS)], draw.randrange(3)
        during_start = draw.random() < share_during_start
        arguments = flags(**job, out=out, gamma=draw.randrange(5), batch_size=draw.randint(1, 3))
        run, struck = _strike(arguments, out, fault, rank, draw.random(), during_start)
        keys = [(row["index"], row["sample"]) for row in run.rows]
        assert len(keys) == len(set(keys)) and kept <= set(keys), "a generation was doubled or lost"
        assert run.rows == [wanted[key] for key in keys]
        kept = set(keys)
        for path in out.rglob("*.h5"):
            with h5py.File(path) as file:
                assert all(len(column[:]) for table in file.values() for column in table.values())
        tally[
            f"{fault}, {'while starting' if during_start else 'while generating'}: exit {run.code}"
        ] += struck
        if (out / "summary.json").exists():
            check_finished()
            out, kept = folder / f"struck-{trial + 1}", set()
        elif fault in ("KILL", "STOP"):
            assert run.code not in (0, 75), run.output
            assert fault == "KILL" or during_start or f"rank {rank} on" in run.output, run.output
        else:
            assert run.code == 75 and run.output.count("Stopped by a signal") == 1, run.output
    run = finish(start(3, flags(**job, out=out)), out)
    assert run.code == 0, run.output
    check_finished()
    return tally


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        draft, *workers = (tiny.save(Path(scratch, str(n)), tiny.build(nudge=n)) for n in range(3))
        trials, seed = map(int, [*sys.argv[1:], 0][:2])
        tally = campaign(
            {"workers": workers, "draft": draft}, Path(scratch), trials, seed, samples=20
        )
    for outcome, count in sorted(tally.items()):
        print(f"{count:4} {outcome}")
