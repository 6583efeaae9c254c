"""Reads command-line flags and TOML files into Settings."""

import argparse
import difflib
import re
import tomllib
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, NoReturn, get_origin

from pydantic import ValidationError

from specfed_mpi.errors import InputError
from specfed_mpi.grammars import GBNF_ROOT, LARK_START
from specfed_mpi.settings import (
    CONSTRAINTS,
    PER_WORKER_SETTINGS,
    Settings,
    first_problem,
    flag,
    group_of,
)

# A flag from one of these groups replaces the config file's choice for the whole group.
_ALTERNATIVES = [
    ({"prompts", "prompt"}, {"dataset", "subset", "split"}),
    ({"prompts", "prompt", "dataset"}, {"prompts", "prompt", "dataset"}),
    ({"template", "template_file"}, {"template", "template_file"}),
    ({"weights", "router"}, {"weights", "router"}),
    (set(CONSTRAINTS), set(CONSTRAINTS)),
]
# These settings name a file, unless their value is already what such a file holds.
_CONTENT = {"json_schema": r"\A\s*\{", "grammar": f"(?m){LARK_START}|{GBNF_ROOT}"}
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def _is_list(name: str) -> bool:
    is_list = get_origin(Settings.model_fields[name].annotation) is list
    return is_list or name in (*PER_WORKER_SETTINGS, "one_of")


def build_parser(program: str, description: str, without: Container[str] = ()) -> Parser:
    """The settings in `without` get no flag."""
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
        if name in without:
            continue
        title = group_of(name)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        text = field.description or ""
        shape: dict[str, Any] = {"metavar": field.title}
        if field.annotation is bool:
            shape = {"action": "store_true"}
        elif _is_list(name):
            # Repeating a flag overrides it, as job scripts need, except where texts add up.
            shape |= {"nargs": "+", "action": "extend" if name in ("prompt", "stop") else "store"}
        elif field.default not in (None, "", {}) and "(default" not in text:
            text += f" (default: {field.default})"
        groups[title].add_argument(flag(name), help=text.replace("%", "%%"), **shape)
    return parser


def _suggestion(word: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(names), n=1)
    return f"Did you mean {close[0]}?" if close else "See --help."


def _read_config(path: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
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
        values[name] = _listed(name, value)
    for stop in values.get("stop", []):
        # The pattern lets a LaTeX command such as \times through.
        if found := re.search(r"\\[nt](?![a-z])", str(stop)):
            raise InputError(
                f"{path}: the stop string '{stop}' holds a backslash. For the character that "
                f"{found[0]} stands for, use double quotes. For a backslash, use the --stop flag."
            )
    return values


def _listed(name: str, value: Any) -> Any:
    return [value] if _is_list(name) and isinstance(value, str | int | float) else value


def _file_content(name: str, value: Any) -> Any:
    """A run records the content, so that a change to the file cannot pass for a resumed run."""
    if name not in _CONTENT or not isinstance(value, str) or re.search(_CONTENT[name], value):
        return value
    try:
        content = Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"{flag(name)} {value:.200}: {error}") from None
    if not re.search(_CONTENT[name], content):
        wanted = "a rule named start or root" if name == "grammar" else "a JSON object"
        raise InputError(f"{flag(name)} {value}: the file should hold {wanted}.")
    return content


def overridden(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Overrides `values` with the `config` file that `given` names, and then with `given`."""
    given = dict(given)
    for name in given.keys() - {"config", *Settings.model_fields}:
        raise InputError(f"'{name}' is not a setting. {_suggestion(name, Settings.model_fields)}")
    if config := given.pop("config", None):
        values = overridden(values, _read_config(config))
    for names, replaced in _ALTERNATIVES:
        if names & given.keys():
            values = {name: value for name, value in values.items() if name not in replaced}
    return values | {name: _listed(name, _file_content(name, v)) for name, v in given.items()}


def settings_from(values: dict[str, Any]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        if isinstance(cause := error.errors()[0].get("ctx", {}).get("error"), InputError):
            raise cause from None
        name, problem = first_problem(error)
        raise InputError(f"{flag(name)} {problem}") from None


def _unescaped(text: str) -> str:
    """Expands backslash escapes, since a shell has no easy way to type a newline or a tab."""
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)


def parse_flags(parser: Parser, arguments: list[str]) -> dict[str, Any]:
    parsed, unknown = parser.parse_known_args(arguments)
    if unknown:
        hint = _suggestion(unknown[0], re.findall(r"^  (--[\w-]+)", parser.format_help(), re.M))
        raise InputError(f"'{unknown[0]}' is not a flag. {hint}")
    flags = vars(parsed)
    if "stop" in flags:
        flags["stop"] = list(map(_unescaped, flags["stop"]))
    if "passage_template" in flags:
        flags["passage_template"] = _unescaped(flags["passage_template"])
    return flags


def parse_settings(parser: Parser, arguments: list[str]) -> Settings:
    return settings_from(overridden({}, parse_flags(parser, arguments)))
