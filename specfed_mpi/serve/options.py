"""Reads the server's command line: its own flags, and those of the job that apply to it."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from specfed_mpi.command_line import build_parser, overridden, parse_flags
from specfed_mpi.errors import InputError
from specfed_mpi.settings import Positive, Settings, first_problem, flag, group_of

API_KEY_VARIABLE = "SPECFED_API_KEY"  # A flag would show the key in every user's list of processes.
_ABOUT_WORDING = {
    "template", "template_file", "system", "encoding", "chat", "chat_template_kwargs", "tools",
    "heal",
}  # fmt: skip
# These settings are about input files or scoring, and a server has neither.
_OF_THE_JOB_ONLY = {
    name for name in Settings.model_fields if group_of(name) in ("prompts", "scoring")
} - _ABOUT_WORDING


class Options(BaseModel):
    host: Annotated[str, Field(min_length=1)] = Field(
        "127.0.0.1",
        title="ADDRESS",
        description=f"to listen on; any but loopback needs a key in {API_KEY_VARIABLE}",
    )
    port: Annotated[int, Field(ge=0, lt=2**16)] = Field(
        8000, title="N", description="0 takes any free port"
    )
    name: Annotated[str, Field(min_length=1)] = Field(
        "ensemble", title="NAME", description="the model's name in requests"
    )
    max_queue: Positive = Field(
        1024, title="N", description="the most samples that may be running or waiting"
    )
    max_request_bytes: Positive = Field(2**20, title="N", description="the largest request")


def api_key() -> str | None:
    return os.environ.get(API_KEY_VARIABLE) or None


def parse(arguments: list[str]) -> tuple[Options, dict[str, Any]]:
    """Returns the server's options, and the values that were given for `Settings`."""
    parser = build_parser(
        "python -m specfed_mpi.serve",
        "Serve an ensemble of LLMs through OpenAI's API, under mpirun or on its own.",
        without=_OF_THE_JOB_ONLY,
    )
    group = parser.add_argument_group("server")
    for name, field in Options.model_fields.items():
        text = f"{field.description} (default: {field.default})"
        group.add_argument(flag(name), metavar=field.title, help=text)
    flags = parse_flags(parser, arguments)
    try:
        options = Options(**{name: flags.pop(name) for name in flags.keys() & Options.model_fields})
    except ValidationError as error:
        name, problem = first_problem(error)
        raise InputError(f"{flag(name)} {problem}") from None
    given = overridden({}, flags)
    for name in sorted(given.keys() & _OF_THE_JOB_ONLY):
        raise InputError(f"The config file sets {flag(name)[2:]}, which a server does not use.")
    return options, given
