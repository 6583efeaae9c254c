"""`python -m specfed_mpi.report RUN [RUN …]`"""

import sys
import warnings
from pathlib import Path

from specfed_mpi import report
from specfed_mpi.command_line import Parser
from specfed_mpi.errors import InputError, exit_code_of, printable
from specfed_mpi.report.grading import METRICS
from specfed_mpi.report.page import formatted, signatures, write_page
from specfed_mpi.report.tables import settings_table
from specfed_mpi.report.verdict import verdict


def main() -> None:
    parser = Parser(
        prog="python -m specfed_mpi.report",
        description="Print tables for finished or running runs, and write a page with figures.",
    )
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="the first is the baseline for quality"
    )
    parser.add_argument("--metric", nargs="+", choices=METRICS, help="default: by the references")
    parser.add_argument(
        "--out", type=Path, help="default: RUN/report, or ./report for several runs"
    )
    arguments = parser.parse_args()
    runs = report.load_runs(arguments.runs)
    metrics = arguments.metric and list(dict.fromkeys(arguments.metric))
    tables = {
        "Likelihood": report.likelihood_table(runs),
        "Weights": report.weights_table(runs),
        "Quality": report.quality_table(runs, metrics),
        "Agreement": report.agreement_table(runs),
        "Differences": settings_table(runs),
        "Speed": report.speed_table(runs),
        "Workers": report.worker_table(runs),
        "Audit": report.audit_table(runs),
    }
    if metrics and tables["Quality"].empty:
        raise InputError("--metric needs a run made with --references or --reference-field.")
    if sentence := verdict(runs, tables["Quality"], tables["Likelihood"]):
        print(printable(sentence), end="\n\n")
    for title, table in tables.items():
        if not table.empty:
            notes = signatures(table) if title == "Quality" else []
            print(title, formatted(title, table).to_string(), *notes, "", sep="\n")
    warnings.filterwarnings("ignore", "Glyph .* missing from font")
    out = arguments.out or (runs[0].folder if len(arguments.runs) == 1 else Path()) / "report"
    print(f"Page: {write_page(runs, tables, sentence, out)}")


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
