"""Tables and figures from finished or running runs. Imports neither MPI nor torch."""

try:
    from specfed_mpi.report import figures
    from specfed_mpi.report.quality import quality_table
    from specfed_mpi.report.runs import Run, load_run, load_runs
    from specfed_mpi.report.tables import audit_table, speed_table, worker_table
except ModuleNotFoundError as error:
    raise SystemExit(
        f"error: reports need {error.name}. In the checkout, run: pip install '.[report]'"
    ) from error

__all__ = [
    "Run",
    "audit_table",
    "figures",
    "load_run",
    "load_runs",
    "quality_table",
    "speed_table",
    "worker_table",
]
