"""Runs a site: `python -m specfed_mpi.site NAME.invite --model M`."""

import argparse
import sys
from contextlib import closing, suppress
from pathlib import Path

from specfed_mpi.command_line import Parser, settings_from
from specfed_mpi.errors import InputError, Stopped, exit_code_of
from specfed_mpi.settings import Settings, flag
from specfed_mpi.system.launch import large_imports, prepare_environment
from specfed_mpi.system.signals import StopSignal

# These mean what they do for a job.
_SHARED_SETTINGS = {
    "documents": "a file or a folder on this machine",
    "passage_template": r"with {passage}, {question} and maybe {source}; \n is a newline",
    "embedding_model": "search by this model's embeddings, and not by keywords",
    "encoding": "of the documents (default: utf-8)",
    "device": "auto (a GPU if there is one), cpu, cuda or cuda:N",
    "dtype": "the arithmetic, as for a job (default: auto)",
    "gpu_mode": "the GPU's kernels, as for a job (default: auto)",
    "threads": "(default: the cores that this process may use)",
    "batch_size": "the most sequences that a job may run at once (default: auto)",
    "cache_tokens": "tokens that the cache holds (default: from free memory)",
}
_LISTS = ("documents", "device", "dtype")


def _parser() -> Parser:
    parser = Parser(
        prog="python -m specfed_mpi.site",
        description="Run a worker that dials a coordinator, and stays up between its jobs.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("invitation", metavar="NAME.invite", help="the file that the coordinator sent")
    add("--model", required=True, help="a hub name, a folder, an adapter or a GGUF file")
    for name, text in _SHARED_SETTINGS.items():
        value = Settings.model_fields[name].title
        add(flag(name), metavar=value, help=text, default=argparse.SUPPRESS)
    add("--allow-pickle", action="store_true", help="load hub weights that exist only as .bin")
    add("--log", metavar="FILE", help="who asked what (default: NAME.log beside the invitation)")
    add("--prompts-per-day", metavar="N", type=int, help="refuse more (default: no limit)")
    add("--tokens-per-day", metavar="N", type=int, help="the same, for tokens that it scores")
    add("--hide-sources", action="store_true", help="do not tell the names of documents")
    return parser


def _settings(given: argparse.Namespace) -> Settings:
    """A site checks and sizes itself as a job of one worker would."""
    values = {name: value for name, value in vars(given).items() if name in _SHARED_SETTINGS}
    values |= {name: [values[name]] for name in _LISTS if name in values}
    if "passage_template" in values:
        values["passage_template"] = values["passage_template"].replace(r"\n", "\n")
    for name in ("model", "log", "invitation"):
        if getattr(given, name) == "":
            raise InputError(
                f"{'The invitation' if name == 'invitation' else flag(name)} is empty."
            )
    for name in ("prompts_per_day", "tokens_per_day"):
        if (limit := getattr(given, name)) is not None and limit < 1:
            raise InputError(f"{flag(name)} must be at least 1.")
    settings = settings_from(
        values | {"workers": [given.model], "allow_pickle": given.allow_pickle}
    )
    if given.hide_sources and not settings.documents_of(0):
        raise InputError("--hide-sources needs --documents.")
    if given.hide_sources and "{source}" in settings.passage_template:
        raise InputError("--hide-sources excludes {source}, since an answer could quote it.")
    return settings


def run(arguments: list[str], stop: StopSignal) -> None:
    settings = _settings(given := _parser().parse_args(arguments))
    from specfed_mpi.site.logbook import Limits, Logbook
    from specfed_mpi.transport.sites.invitations import Invitation, read_secret

    invitation = read_secret(path := Path(given.invitation).expanduser(), Invitation)
    invitation.check_expiry()
    log = Path(given.log).expanduser() if given.log else path.with_name(f"{invitation.name}.log")
    limits = Limits(given.prompts_per_day, given.tokens_per_day)
    with closing(Logbook(log, limits)) as logbook, suppress(Stopped), stop.interruptible():
        with large_imports():
            from specfed_mpi.site.hosting import HostedModel
            from specfed_mpi.site.serving import say, serve

        say(f"Loading {given.model}.")
        hosted = HostedModel(settings, invitation.name, given.hide_sources, say)
        serve(invitation, hosted, logbook, stop)


def main(arguments: list[str]) -> int:
    (stop := StopSignal()).install()
    prepare_environment()
    return exit_code_of(lambda: run(arguments, stop))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
