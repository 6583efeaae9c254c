"""Finds a request's reply format, and writes the one grammar that its whole output must follow.

Reasoning, tool calls and the answer are all parts of that grammar. So nothing has to notice where
the reasoning ends, and a draft may run across that place.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.grammars.lark import Lark, check, either, literal, matching, symbols
from specfed_mpi.grammars.lexicon import ByteLexicon, Lexicon
from specfed_mpi.models.card import Card
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.text.decoding import Decoder
from specfed_mpi.prompts.conversations import Conversation
from specfed_mpi.replies.arguments import Arguments
from specfed_mpi.replies.formats import (
    CallFormat,
    CallSyntax,
    ReplyFormat,
    call_format,
    think_marks,
)
from specfed_mpi.settings import CONSTRAINTS, Settings

RowSettings = dict[str, Any]  # These are one prompt's values of `REQUEST_SETTINGS`.
_TAIL_TOKENS = 24  # A mark and the white space after it take fewer tokens than this.


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    """Takes OpenAI's wrapper off a tool, if it has one."""
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise InputError("A tool has no name.")
    if not isinstance(function.get("parameters") or {}, dict):
        raise InputError(f"The parameters of the tool '{function['name']}' are no JSON schema.")
    return function


def has_answer_constraint(row: RowSettings) -> bool:
    return any(row[name] is not None for name in CONSTRAINTS)


class Constraints:
    def __init__(self, settings: Settings, cards: dict[int, Card], lexicon: Lexicon) -> None:
        self._settings, self._lexicon = settings, lexicon
        self._marks = cache(lambda worker: think_marks(cards[worker].tokenizer))
        self._calls = cache(lambda worker: call_format(cards[worker].tokenizer))
        self._decoder = cache(lambda worker: Decoder(cards[worker].tokenizer))

    def _shared_call_format(self, workers: list[int]) -> CallFormat | None:
        formats = {worker: self._calls(worker) for worker in sorted(workers)}
        if any(one != formats[workers[0]] for one in formats.values()):
            each = (
                f"{self._settings.worker_name(worker)}: {one.name if one else 'unknown'}"
                for worker, one in formats.items()
            )
            raise InputError(
                f"The workers write tool calls in different formats ({'; '.join(each)}), so their "
                "calls would be garbled. Give weight only to workers that share a format."
            )
        return formats[workers[0]]

    def reply_format(
        self,
        row: RowSettings,
        workers: list[int],
        conversation: Conversation,
        is_chat: bool,
        prompt: Sequence[int],
    ) -> ReplyFormat:
        """The heaviest worker comes first in `workers`. The conversation and tokens are its own."""
        reply = ReplyFormat(is_json=row["json_schema"] is not None)
        if marks := next(filter(None, map(self._marks, workers)), None):
            tail = self._decoder(workers[0])(list(prompt[-_TAIL_TOKENS:])).rstrip()
            is_thinking = tail.endswith(marks.open.rstrip())
            if conversation.has_prefill:
                prefill = conversation.messages[-1]["content"]
                is_thinking = marks.open in prefill.rpartition(marks.close)[2]
            is_fresh = is_chat and not (conversation.has_prefill or tail.endswith(marks.close))
            if is_thinking or is_fresh:
                reply = reply._replace(marks=marks, is_thinking=is_thinking)
        if conversation.tools and is_chat:
            reply = reply._replace(
                calls=self._shared_call_format(workers),
                tools=tuple(map(_function, conversation.tools)),
                call_seed=repr(conversation.messages),
            )
        return reply

    def choices(self, row: RowSettings, prefix: str) -> dict[str, Tokens]:
        """Gives each choice its usual symbols. `prefix` is the text that they must start with."""
        found = {}
        for choice in row["one_of"] or ():
            split, start = self._lexicon.split, prefix.encode()
            path = split(start + choice.encode())
            if path and not self._lexicon.spellings()[path[0]].startswith(start):
                path = split(start) + split(choice.encode())
            if not path:
                raise InputError(f"The workers' tokenizer cannot spell the choice {choice!r:.80}.")
            found[choice] = tuple(path)
        return found

    def _answer(self, lark: Lark, row: RowSettings, choices: dict[str, Tokens]) -> str | None:
        if row["json_schema"] is not None:
            return lark.json(row["json_schema"])
        if row["regex"] is not None:
            return matching(row["regex"])
        if row["grammar"] is not None:
            return lark.grammar(row["grammar"])
        if isinstance(self._lexicon, ByteLexicon):
            return either(map(literal, choices)) if choices else None
        # Each choice is split into tokens in one way only, so that it has one probability.
        return either(map(symbols, choices.values())) if choices else None

    def _with_calls(
        self, lark: Lark, row: RowSettings, reply: ReplyFormat, answer: str | None
    ) -> str | None:
        """Returns what may follow the reasoning, or None if anything may."""
        choice, is_single = row["tool_choice"], row["parallel_tool_calls"] == "off"
        is_needed, tools = choice not in ("auto", "none"), list(reply.tools)
        if is_needed and not tools:
            raise InputError(f"tool_choice is '{choice}', but the chat has no tools.")
        is_strict = any(tool.get("strict") for tool in tools)
        if not (tools and (is_needed or is_single or is_strict or answer)):
            return answer
        if not (syntax := reply.calls and reply.calls.syntax):
            raise InputError(
                "The workers write tool calls in a format that cannot be enforced. So with tools, "
                "leave out tool_choice, parallel_tool_calls, strict and any constraint."
            )
        if is_needed and choice != "required":
            tools, is_single = [tool for tool in tools if tool["name"] == choice], True
            if not tools:
                raise InputError(f"tool_choice names '{choice}', which is not among the tools.")
        calls = _calls(lark, syntax, tools, is_single)
        opened = f"{syntax.opener and lark.mark(syntax.opener)} {calls}"
        if is_needed or answer:
            return opened if is_needed else either([opened, str(answer)])
        if not syntax.opener:  # Only a reply that starts with a brace is a call.
            return either([calls, r"/([^{<](?s:.*))?/"])
        return either([f"{lark.text_through(syntax.opener)} {calls}", "/(?s:.*)/"])

    def grammar(
        self, row: RowSettings, reply: ReplyFormat, healed: str, reply_space: Callable[[], str]
    ) -> tuple[str, str, dict[str, Tokens]]:
        """Returns the grammar or "", the text that is to be healed, and any choices' symbols.

        `reply_space` gives the white space that the chat templates put before a reply.
        """
        is_answer_first = has_answer_constraint(row) and not (reply.marks or reply.tools)
        healed = healed or (reply_space() if is_answer_first else "")
        lark, choices = Lark(), self.choices(row, healed if is_answer_first else "")
        if not (body := self._with_calls(lark, row, reply, self._answer(lark, row, choices))):
            return "", healed, {}
        if not self._settings.is_exact:
            raise InputError(
                f"Constrained output needs --protocol exact, not {self._settings.protocol}."
            )
        start = "" if choices and is_answer_first else literal(healed)
        if marks := reply.marks:
            thought = rf"{lark.text_through(marks.close)} /\n{{1,2}}/?"
            if not reply.is_thinking:
                thought = f"({lark.mark(marks.open)} {thought})?"
            start += f" {thought}"
        check(self._lexicon, grammar := lark.finished(f"{start} {body}"))
        return grammar, healed, choices


def _calls(lark: Lark, syntax: CallSyntax, tools: list[dict[str, Any]], is_single: bool) -> str:
    """Matches what follows the opener."""
    each = []
    for tool in tools:
        arguments = getattr(Arguments(lark, tool.get("parameters") or {}), syntax.arguments)()
        head = literal(syntax.head.replace("NAME", tool["name"]))
        each.append(f"{head} {arguments} {literal(syntax.tail)}")
    call = lark.rule(either(each))
    more = "" if is_single or syntax.joint is None else f"({literal(syntax.joint)} {call})*"
    return f"{syntax.lead} {call} {more} {literal(syntax.closer)}"
