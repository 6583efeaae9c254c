"""`python -m specfed_mpi.router RUN --out FILE`"""

import signal
import sys
from pathlib import Path

from specfed_mpi.command_line import Parser
from specfed_mpi.errors import exit_code_of, printable
from specfed_mpi.report import load_run
from specfed_mpi.router.assessment import assessment
from specfed_mpi.router.file import check_destination, write_router
from specfed_mpi.router.fitting import fit_router
from specfed_mpi.router.training_data import training_data


def main() -> None:
    parser = Parser(
        prog="python -m specfed_mpi.router",
        description="Fit a router, which chooses the workers' weights from a prompt's text.",
    )
    parser.add_argument("run", metavar="RUN", help="a run made with --score and references")
    parser.add_argument(
        "--out", metavar="FILE", type=Path, required=True, help="the router, for --router FILE"
    )
    arguments = parser.parse_args()
    run, out = load_run(arguments.run), arguments.out.expanduser()
    scored = training_data(run)
    check_destination(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    fitted = fit_router(scored, run.settings["workers"])
    write_router(fitted.router, out)
    print(printable(assessment(scored, fitted, run.worker_names)))
    if left_out := run.manifest["prompts"]["count"] - len(scored.prompts):
        print(f"{left_out:,} of the input's prompts have no scores in this run, and were not used.")
    print(f"\nRouter: {out}")


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A closed pipe ends the command quietly.
    sys.exit(exit_code_of(main))
