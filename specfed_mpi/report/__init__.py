"""Tables and figures from finished or running runs. The package imports neither MPI nor torch."""

try:
    from specfed_mpi.report import figures
    from specfed_mpi.report.breakdown import breakdown_table, split_runs
    from specfed_mpi.report.grading import sample_scores
    from specfed_mpi.report.likelihood import likelihood_table, weights_table
    from specfed_mpi.report.quality import quality_table
    from specfed_mpi.report.readable import readable
    from specfed_mpi.report.runs import Run, load_run, load_runs
    from specfed_mpi.report.shares import agreement_table, share_table
    from specfed_mpi.report.tables import audit_table, speed_table, worker_table
except ModuleNotFoundError as error:
    raise SystemExit(
        f"error: reports, and fitting a router, need {error.name}. "
        "In the checkout, run: pip install '.[report]'"
    ) from error

__all__ = [
    "Run",
    "agreement_table",
    "audit_table",
    "breakdown_table",
    "figures",
    "likelihood_table",
    "load_run",
    "load_runs",
    "quality_table",
    "readable",
    "sample_scores",
    "share_table",
    "speed_table",
    "split_runs",
    "weights_table",
    "worker_table",
]
