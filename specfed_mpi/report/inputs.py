"""Reads a column of the input that a run was made from."""

from pathlib import Path
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.report.runs import Run
from specfed_mpi.settings import Settings


def input_column(run: Run, column: str, path: str | None = None) -> dict[int, Any]:
    """Returns the column's value by the prompt's index. `path` says where a moved file now is.

    The input must still give the run's digest, or its rows might belong to other prompts.
    """
    recorded = run.settings | {"shard": None}
    if path:
        recorded |= {"prompts": path, "prompt": [], "dataset": None}
    problem = f"The rows of {run.folder} have no column '{column}', and"
    if not (source := recorded["prompts"] or recorded["dataset"]):
        raise InputError(f"{problem} the run names no input file. Name one with --input.")
    if recorded["prompts"] and not Path(source).expanduser().is_file():
        raise InputError(f"{problem} its input {source} is not there. Name it with --input.")

    def selection(**changes: Any) -> Selection:
        # The settings were validated when the job began. None of them counts as typed again.
        settings = Settings.model_construct(set(), **recorded | changes)
        return Selection(settings, first_index=run.manifest["first_index"])

    prompts, wanted = selection(), run.manifest["prompts"]
    if prompts.total != wanted["count"] or prompts.digest(prompts.total) != wanted["digest"]:
        raise InputError(
            f"{problem} {source} does not hold the prompts and references that the run was made "
            "from. Name the original file with --input."
        )
    # Read as the id, the column gets the job's own rules for formats, names and blank rows.
    return {prompt.index: prompt.id for prompt in selection(id_field=column)}
