"""Runs many jobs in one MPI world, since starting ranks costs far more than a tiny job.

Rank 0 reads a JSON request a line from one named pipe, and writes each outcome to another.
"""

import contextlib
import io
import json
import sys
import traceback
from unittest import mock

from specfed_mpi.command_line import build_parser, parse_settings
from specfed_mpi.errors import JobEnd
from specfed_mpi.job.job import run_job
from specfed_mpi.system.launch import prepare_environment
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.mpi import MpiLink
from specfed_mpi.worker.host import serve


def run(arguments, link, patches=None):
    output, code = io.StringIO(), 0
    with contextlib.redirect_stdout(output), contextlib.ExitStack() as patched:
        for target, replacement in (patches or {}).items():
            patched.enter_context(mock.patch(target, replacement))
        try:
            run_job(parse_settings(build_parser("", ""), arguments), link, StopSignal(), arguments)
        except JobEnd as error:
            code = error.exit_code
            print(error)
        except Exception:
            code = -1
            print(traceback.format_exc())
    return {"code": code, "output": output.getvalue()}


if __name__ == "__main__":
    prepare_environment()
    link = MpiLink(300)
    if link.rank:
        serve(link, StopSignal())
    else:
        with open(sys.argv[1]) as requests, open(sys.argv[2], "w") as outcomes:
            for line in requests:
                print(json.dumps(run(json.loads(line), link)), file=outcomes, flush=True)
    link.close()
