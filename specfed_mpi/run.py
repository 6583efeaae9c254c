"""The job's entry: `mpirun -n 3 python -m specfed_mpi.run`."""

import gc
import sys
import time
import traceback
from typing import TYPE_CHECKING

from specfed_mpi.errors import InputError, JobEnd, Stopped, printable
from specfed_mpi.system.launch import launched_ranks, launcher_rank, prepare_environment
from specfed_mpi.system.signals import StopSignal

if TYPE_CHECKING:
    from specfed_mpi.settings import Settings


def _show(error: JobEnd) -> None:
    prefix = "" if isinstance(error, Stopped) else "error: "
    print(printable(f"{prefix}{error}"), file=sys.stderr, flush=True)


def _run_without_mpi(
    settings: Settings, refusal: InputError | None, stop: StopSignal, command: list[str]
) -> int:
    """A job of sites alone has one process."""
    from specfed_mpi.job.job import run_job
    from specfed_mpi.transport.local import LocalLink
    from specfed_mpi.worker.host import WorkerHost

    try:
        if refusal:
            raise refusal
        run_job(settings, LocalLink(1, WorkerHost), stop, command)
    except JobEnd as error:
        _show(error)
        return error.exit_code
    stop.ignore()
    return 0


def main(arguments: list[str]) -> int:
    stop = StopSignal()
    stop.install()
    prepare_environment()
    gc.set_threshold(100_000)  # libraries go on importing as they are used
    # Imports are late so that signals are handled from the start, and --help needs no MPI or torch.
    from specfed_mpi.command_line import build_parser, parse_settings
    from specfed_mpi.settings import Settings

    if launcher_rank() and {"-h", "--help"} & set(arguments):
        return 0
    parser = build_parser(
        "mpirun -n 3 python -m specfed_mpi.run",
        "Generate text from an ensemble of LLMs. Rank 0 drafts and verifies; "
        "each other rank hosts one model.",
    )
    settings, refusal = Settings(), None
    try:
        settings = parse_settings(parser, arguments)
    except InputError as error:
        refusal = error  # only rank 0's verdict counts: a config file may exist on its host alone

    command = ["-m", "specfed_mpi.run", *arguments]
    if launched_ranks() == 1 and (refusal or len(settings.sites) == len(settings.workers)):
        return _run_without_mpi(settings, refusal, stop, command)

    from specfed_mpi.transport.mpi import MpiLink

    try:
        link = MpiLink(settings.timeout, stop.wake)
    except InputError as error:
        if launcher_rank() == 0:
            print(f"error: {error}", file=sys.stderr)
        else:
            time.sleep(1)  # lets rank 0 speak before the launcher kills it
        return error.exit_code
    stop.install()  # MPICH takes USR1 for itself as it starts
    exit_code = 0
    try:
        if link.rank:
            from specfed_mpi.worker.host import serve

            serve(link, stop)
        elif refusal:
            raise refusal
        else:
            from specfed_mpi.job.job import run_job

            run_job(settings, link, stop, command)
    except JobEnd as error:
        exit_code = error.exit_code
        if link.size > 1 or launcher_rank() == 0:
            _show(error)
    except Exception:
        link.abort(f"rank {link.rank} on {link.host} failed:\n{traceback.format_exc()}")
    link.close()
    stop.ignore()
    if exit_code:
        # At the first non-zero exit srun kills the other ranks, and then reports that signal.
        # So only rank 0 carries the job's code, and it leaves last.
        time.sleep(1)
    return exit_code


if __name__ == "__main__":
    # Never os._exit: MPICH signs off from its launcher in an exit handler.
    # Nor gc.freeze: Triton would then list its objects as leaks.
    sys.exit(main(sys.argv[1:]))
