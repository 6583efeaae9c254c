"""`python -m specfed_mpi.report RUN [RUN …]`"""

import sys
import warnings
from pathlib import Path

from specfed_mpi.command_line import Parser
from specfed_mpi.errors import InputError, exit_code_of
from specfed_mpi.report import audit_table, load_runs, quality_table, speed_table, worker_table
from specfed_mpi.report.page import formatted, write_page
from specfed_mpi.report.quality import METRICS
from specfed_mpi.report.tables import settings_table


def main() -> None:
    parser = Parser(
        prog="python -m specfed_mpi.report",
        description="Print tables for finished or running runs, and write a page with figures.",
    )
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="the first is the baseline for quality"
    )
    parser.add_argument(
        "--metric", nargs="+", choices=METRICS, help="default: number for GSM8K, else chrf and bleu"
    )
    parser.add_argument(
        "--out", type=Path, help="default: RUN/report, or ./report for several runs"
    )
    arguments = parser.parse_args()
    runs = load_runs(arguments.runs)
    tables = {
        "Differences": settings_table(runs),
        "Speed": speed_table(runs),
        "Quality": quality_table(runs, arguments.metric and list(dict.fromkeys(arguments.metric))),
        "Workers": worker_table(runs),
        "Audit": audit_table(runs),
    }
    if arguments.metric and tables["Quality"].empty:
        raise InputError("--metric needs a run made with --references or --reference-field.")
    for title, table in tables.items():
        if not table.empty:
            shown = formatted(table).T if title in ("Differences", "Speed") else formatted(table)
            print(f"{title}\n{shown.to_string()}\n")
    warnings.filterwarnings("ignore", "Glyph .* missing from font")
    out = arguments.out or (runs[0].folder if len(runs) == 1 else Path()) / "report"
    print(f"Page: {write_page(runs, tables, out)}")


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
