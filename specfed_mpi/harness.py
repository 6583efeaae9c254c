"""`python -m specfed_mpi.harness`: lm-evaluation-harness, with its own flags, on an ensemble."""

import sys

from specfed_mpi.errors import InputError, exit_code_of
from specfed_mpi.system.launch import launched_ranks

# The harness's own defaults are its hf backend, one sequence at a time, on a GPU.
_DEFAULTS = ["--model", "specfed", "--batch_size", "auto", "--device", "auto"]


def main() -> None:
    if launched_ranks() > 1:
        from specfed_mpi.library.launched import server_link

        server_link()  # the workers stay in here, and never load the harness
    try:
        from lm_eval.__main__ import cli_evaluate
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}. In the checkout, run: pip install '.[harness]'"
        ) from None
    from specfed_mpi.library.harness_model import HarnessModel  # noqa: F401  (registers itself)

    arguments = sys.argv[1:]
    if arguments[:1] not in (["ls"], ["validate"]):
        sys.argv[1:] = ["run", *_DEFAULTS, *arguments[arguments[:1] == ["run"] :]]
    cli_evaluate()


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
