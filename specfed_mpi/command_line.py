"""Flags and TOML files in, Settings out."""

import argparse
import difflib
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn, cast, get_origin

from pydantic import ValidationError

from specfed_mpi.errors import InputError
from specfed_mpi.settings import Settings, flag

# A flag from one of these groups replaces the config file's choice for the whole group.
_ALTERNATIVES = [
    ({"prompts", "prompt"}, {"dataset", "subset", "split"}),
    ({"prompts", "prompt", "dataset"}, {"prompts", "prompt", "dataset"}),
    ({"template", "template_file"}, {"template", "template_file"}),
]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def _is_list(name: str) -> bool:
    return get_origin(Settings.model_fields[name].annotation) is list


def build_parser(program: str, description: str) -> Parser:
    parser = Parser(
        prog=program,
        usage="%(prog)s [--config FILE.toml] [flags]",
        description=description,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="TOML with these names; flags override it")
    groups: dict[str, Any] = {}
    for name, field in Settings.model_fields.items():
        title = cast(dict[str, str], field.json_schema_extra)["group"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        text = field.description or ""
        shape: dict[str, Any] = {"metavar": field.title}
        if field.annotation is bool:
            shape = {"action": "store_true"}
        elif _is_list(name):
            # Repeating a flag overrides it, as job scripts need, except where texts add up.
            shape |= {"nargs": "+", "action": "extend" if name in ("prompt", "stop") else "store"}
        elif field.default not in (None, ""):
            text += f" (default: {field.default})"
        groups[title].add_argument(flag(name), help=text.replace("%", "%%"), **shape)
    return parser


def _suggestion(word: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(names), n=1)
    return f"Did you mean {close[0]}?" if close else "See --help."


def _read_config(path: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"--config {path}: {error}") from None
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in Settings.model_fields:
            keys = (flag(known)[2:] for known in Settings.model_fields)
            raise InputError(f"{path}: the key '{key}' is unknown. {_suggestion(key, keys)}")
        if name in values:
            raise InputError(f"{path}: the key '{key}' is set twice.")
        values[name] = [value] if _is_list(name) and not isinstance(value, list) else value
    return values


def parse_settings(parser: Parser, arguments: list[str]) -> Settings:
    parsed, unknown = parser.parse_known_args(arguments)
    if unknown:
        hint = _suggestion(unknown[0], map(flag, Settings.model_fields))
        raise InputError(f"'{unknown[0]}' is not a flag. {hint}")
    flags = vars(parsed)
    config = _read_config(flags.pop("config")) if "config" in flags else {}
    for given, replaced in _ALTERNATIVES:
        if given & flags.keys():
            config = {name: value for name, value in config.items() if name not in replaced}
    try:
        return Settings(**config | flags)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{flag(str(problem['loc'][0]))} {problem['input']}: "
            f"{problem['msg'].replace('Input should', 'should')}."
        ) from None
