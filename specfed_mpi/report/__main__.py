"""`python -m specfed_mpi.report RUN [RUN …]`"""

import signal
import sys
import warnings
from pathlib import Path

from specfed_mpi.command_line import Parser
from specfed_mpi.errors import InputError, exit_code_of
from specfed_mpi.report.grading import METRICS
from specfed_mpi.report.page import write_page
from specfed_mpi.report.runs import load_runs
from specfed_mpi.report.sections import build_report


def main() -> None:
    parser = Parser(
        prog="python -m specfed_mpi.report",
        description="Print tables for finished or running runs, and write a page with figures.",
    )
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="the others are compared with the first"
    )
    parser.add_argument("--metric", nargs="+", choices=METRICS, help="default: by the references")
    parser.add_argument(
        "--by",
        metavar="COLUMN",
        nargs="+",
        action="extend",
        default=[],
        help="also give the results for each value of this column of the output or the input",
    )
    parser.add_argument("--input", metavar="FILE", help="for --by: where the input file now is")
    parser.add_argument(
        "--out", type=Path, help="default: RUN/report, or ./report for several runs"
    )
    arguments = parser.parse_args()
    if arguments.input and not arguments.by:
        raise InputError("--input is read only for --by. Name a column with --by.")
    runs = load_runs(arguments.runs)
    report = build_report(runs, arguments.metric, arguments.by, arguments.input)
    warnings.filterwarnings("ignore", "Glyph .* missing from font")
    out = arguments.out or (runs[0].folder if len(arguments.runs) == 1 else Path()) / "report"
    # The page comes first, since a reader such as `head` can end the command while it prints.
    try:
        page = write_page(report, out)
    finally:
        print(report.text())
    print(f"\nPage: {page}")


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A closed pipe ends the command quietly.
    sys.exit(exit_code_of(main))
