"""Runs many jobs in one MPI world, since starting ranks costs far more than a tiny job.

Rank 0 reads a JSON request a line from one named pipe, and writes each outcome to another.
"""

import contextlib
import io
import json
import sys
import traceback

from specfed_mpi.command_line import build_parser, parse_settings
from specfed_mpi.errors import JobEnd
from specfed_mpi.run import prepare_environment
from specfed_mpi.signals import StopSignal
from specfed_mpi.transport.link import Link
from specfed_mpi.worker import serve


def run(request, link):
    from unittest import mock

    from specfed_mpi.server.job import run_job

    output, code = io.TextIOWrapper(io.BytesIO()), 0
    with contextlib.redirect_stdout(output), contextlib.ExitStack() as patches:
        for target, source in request["patches"].items():
            patches.enter_context(mock.patch(target, eval(source)))
        try:
            run_job(parse_settings(build_parser("", ""), request["arguments"]), link, StopSignal())
        except JobEnd as error:
            code = error.exit_code
            print(error)
        except Exception:
            code = -1
            print(traceback.format_exc())
    output.seek(0)
    return {"code": code, "output": output.read()}


if __name__ == "__main__":
    prepare_environment()
    link = Link(300)
    if link.rank:
        serve(link, StopSignal())
    else:
        with open(sys.argv[1]) as requests, open(sys.argv[2], "w") as outcomes:
            for line in requests:
                print(json.dumps(run(json.loads(line), link)), file=outcomes, flush=True)
    link.close()
