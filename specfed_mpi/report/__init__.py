"""Tables and figures from finished or running runs. Imports neither MPI nor torch."""

try:
    from specfed_mpi.report import figures
    from specfed_mpi.report.grading import sample_scores
    from specfed_mpi.report.likelihood import likelihood_table, weights_table
    from specfed_mpi.report.quality import quality_table
    from specfed_mpi.report.runs import Run, load_run, load_runs
    from specfed_mpi.report.tables import agreement_table, audit_table, speed_table, worker_table
except ModuleNotFoundError as error:
    raise SystemExit(
        f"error: reports need {error.name}. In the checkout, run: pip install '.[report]'"
    ) from error

__all__ = [
    "Run",
    "agreement_table",
    "audit_table",
    "figures",
    "likelihood_table",
    "load_run",
    "load_runs",
    "quality_table",
    "sample_scores",
    "speed_table",
    "weights_table",
    "worker_table",
]
