"""Writes a streamed completion as OpenAI's server-sent events."""

from typing import Any

import msgspec

from specfed_mpi.library.outputs import Done, Output, Piece
from specfed_mpi.records import openai_format
from specfed_mpi.records.openai_format import Row
from specfed_mpi.serve.reading import ApiRequest


def event(value: Any) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


class ChunkWriter:
    def __init__(self, request: ApiRequest) -> None:
        self._request, self._rows = request, list[Row]()
        self._heading = dict(request.heading)
        if request.is_chat:
            self._heading["object"] = "chat.completion.chunk"
        if request.streams_usage:
            self._heading["usage"] = None
        self._opened: set[int] = set()  # These choices have had a chunk.

    def _chunk(self, index: int, fields: Row) -> bytes:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | fields
        return event(self._heading | {"choices": [choice]})

    def _opening(self, index: int) -> bytes:
        """A chat choice's first chunk gives its role."""
        if index in self._opened or not self._request.is_chat:
            return b""
        self._opened.add(index)
        return self._chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def _piece(self, piece: Piece) -> bytes:
        delta = dict.fromkeys(openai_format.TEXT_FIELDS[piece.kind], piece.text)
        fields = {"delta": delta} if self._request.is_chat else {"text": piece.text}
        return self._chunk(piece.choice, fields)

    def _closing(self, done: Done) -> bytes:
        """A choice's last chunk has all but its text: tool calls, log-probabilities and extras."""
        self._rows.append(done.row)
        choice = openai_format.choice(done.row, done.choice, self._request.is_chat)
        if not self._request.is_chat:
            return self._chunk(done.choice, choice | {"text": ""})
        calls = enumerate(choice.pop("message").get("tool_calls", ()))
        numbered = [{"index": number} | call for number, call in calls]
        delta = {"tool_calls": numbered} if numbered else {}
        return self._chunk(done.choice, choice | {"delta": delta})

    def write(self, outputs: list[Output]) -> bytes:
        return b"".join(
            self._opening(output.choice)
            + (self._piece(output) if isinstance(output, Piece) else self._closing(output))
            for output in outputs
        )

    def end(self) -> bytes:
        totals = {"choices": [], "usage": openai_format.usage(self._rows)}
        last = event(self._heading | totals) if self._request.streams_usage else b""
        return last + b"data: [DONE]\n\n"
