"""`python -m specfed_mpi.download`: fetches what a job needs, so that it can run offline."""

import os
import sys

from specfed_mpi.command_line import build_parser, parse_settings
from specfed_mpi.errors import exit_code_of
from specfed_mpi.job.resuming import model_specs, precedent_of
from specfed_mpi.models.checkpoints.architecture import read_config
from specfed_mpi.models.checkpoints.files import locate, reading


def main() -> None:
    parser = build_parser(
        "python -m specfed_mpi.download",
        "Download the models and the data set of a run. Takes the run's own flags.",
    )
    settings = parse_settings(parser, sys.argv[1:])
    for spec in model_specs(settings, precedent_of(settings)):
        if (name := spec.name) == "none":
            continue
        if os.path.isabs(name) and not os.path.exists(name):
            print(f"Skipped {name}: a folder that is not on this host")
            continue
        with reading(name, "files"):
            files = locate(name, spec.revision)
            # A missing library is named here, where there is a network to install it from.
            read_config(name, files.root)
            for part in filter(None, (files, files.base)):
                part.fetch_weights(settings.allow_pickle)
        print(f"Ready: {name}")
    if settings.embedding_model:
        from specfed_mpi.documents.embeddings import EmbeddingSearch

        EmbeddingSearch(settings.embedding_model)
        print(f"Ready: {settings.embedding_model}")
    if settings.dataset:
        from specfed_mpi.prompts.data_sets import data_set_rows

        next(data_set_rows(settings.dataset, settings), None)
        print(f"Ready: {settings.dataset}")


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
