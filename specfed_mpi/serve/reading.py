"""Turns the body of a request into prompts, by the code that reads a row of a batch file."""

import time
import uuid
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.files import Row
from specfed_mpi.prompts.layout import CHAT_URL, COMPLETION_URL, Layout
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.prompts.selection import read_templates
from specfed_mpi.records import openai_format
from specfed_mpi.serve.errors import ApiError
from specfed_mpi.serve.options import Options
from specfed_mpi.settings import Settings

# Every stop string is looked for after every token, at the cost of the whole batch.
MOST_STOPS, LONGEST_STOP = 64, 1024
DEEPEST_JSON = 64


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Envelope(msgspec.Struct):
    """These fields of a body are the server's business, and a batch file ignores them."""

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class ApiRequest(NamedTuple):
    heading: dict[str, Any]  # These fields name the completion.
    is_chat: bool
    prompts: list[Prompt]
    samples: int  # This counts those of all the prompts.
    streams: bool
    streams_usage: bool


def _check_depth(body: Any) -> None:
    """The code that handles a body later is recursive."""
    level = [body]
    for _ in range(DEEPEST_JSON + 1):
        groups = (
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        )
        if not (level := [value for group in groups for value in group]):
            return
    raise RecursionError


def _decoded(data: bytes) -> tuple[dict[str, Any], _Envelope]:
    try:
        _check_depth(body := msgspec.json.decode(data))
        return body, msgspec.convert(body, _Envelope)
    except RecursionError:
        raise ApiError(400, f"The request is nested over {DEEPEST_JSON} levels deep.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, f"The request is not a valid JSON object: {error}") from None


def _each_prompt(body: dict[str, Any], is_chat: bool) -> list[dict[str, Any]]:
    """Gives a body for each prompt, since a request for completions may list several.

    Only the first keeps the settings, so that a large schema is read once.
    """
    key, other = ("messages", "prompt") if is_chat else ("prompt", "messages")
    if not (value := body.get(key)) or not isinstance(value, list if is_chat else list | str):
        wanted = "a list of messages" if is_chat else "a text, token ids, or a list of those"
        raise ApiError(400, f"The request needs {key}: {wanted}.", param=key)
    if other in body:
        raise ApiError(400, f"This endpoint takes {key}, and not {other}.", param=other)
    if is_chat or isinstance(value, str) or not all(isinstance(v, str | list) for v in value):
        return [body]
    first, *others = ({"prompt": [one]} for one in value)
    return [body | first, *others]


class RequestReader:
    def __init__(self, settings: Settings, options: Options) -> None:
        self._settings, self._options = settings, options
        self._layout = Layout(settings, read_templates(settings))

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self._options.name):
            message = f"The model {name!r:.200} does not exist. This server has {served!r}."
            raise ApiError(404, message, "model_not_found", "model")

    def _prompt(self, body: dict[str, Any], url: str, completion_id: str) -> Prompt:
        row = Row("The request", {"custom_id": completion_id, "url": url, "body": body})
        try:
            prompt = self._layout.prompt(0, row)
        except InputError as error:
            raise ApiError(400, str(error)) from None
        if "router" in prompt.settings:
            message = "A request cannot name a file. Start the server with --router."
            raise ApiError(400, message, param="router")
        stops = prompt.settings.get("stop", [])
        if len(stops) > MOST_STOPS or any(len(stop) > LONGEST_STOP for stop in stops):
            message = f"A request may have {MOST_STOPS} stop strings of {LONGEST_STOP} characters."
            raise ApiError(400, message, param="stop")
        return prompt

    def read(self, data: bytes, is_chat: bool) -> ApiRequest:
        body, envelope = _decoded(data)
        self.check_model(envelope.model)
        heading = openai_format.heading(uuid.uuid4().hex, time.time(), self._options.name, is_chat)
        url, bodies = CHAT_URL if is_chat else COMPLETION_URL, _each_prompt(body, is_chat)
        first = self._prompt(bodies[0], url, heading["id"])
        if (samples := len(bodies) * first.count_samples(self._settings)) > self._options.max_queue:
            message = f"The request asks for {samples} samples, and the limit is "
            raise ApiError(400, f"{message}{self._options.max_queue}.", param="n")
        others = (self._prompt(other, url, heading["id"]) for other in bodies[1:])
        prompts = [
            first,
            *(replace(p, settings=first.settings, request=first.request) for p in others),
        ]
        wants_usage = bool(envelope.stream_options and envelope.stream_options.include_usage)
        return ApiRequest(heading, is_chat, prompts, samples, bool(envelope.stream), wants_usage)
