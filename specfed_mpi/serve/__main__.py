"""`python -m specfed_mpi.serve`: OpenAI's API for an ensemble, under mpirun or on its own."""

import gc
import signal
import sys
from typing import Any

from specfed_mpi.errors import InputError, Stopped, exit_code_of
from specfed_mpi.system.launch import launched_ranks, launcher_rank


def _on_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _stop_loading(*_: object) -> None:
    _on_signals(signal.SIG_IGN)
    raise Stopped("Stopped by a signal while the models were loading.")


def main() -> None:
    # A launcher signals every rank, and the workers must outlast rank 0's running requests.
    _on_signals(signal.SIG_IGN if launcher_rank() else _stop_loading)
    if launched_ranks() > 1:
        from specfed_mpi.library.launched import server_link

        gc.set_threshold(100_000)  # A full collection walks all of torch, and stalls every request.
        server_link()  # The workers stay in here.
    from specfed_mpi.serve.options import api_key, parse

    options, given = parse(sys.argv[1:])
    try:
        from specfed_mpi.serve.server import Server
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}. In the checkout, run: pip install '.[serve]'"
        ) from None
    print("Loading the models; any that are new are downloaded first.", flush=True)
    server = Server(options, given, api_key())
    _on_signals(server.http.handle_exit)
    print(f"Serving the model {options.name!r} at {server.url}", flush=True)
    server.run()


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
