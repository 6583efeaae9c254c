"""Lists how model families mark reasoning and write tool calls, and tells which a model uses."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class ThinkMarks(NamedTuple):
    """A model's reasoning stands between two marks, at the start of its reply."""

    sign: str  # A chat template that holds this text uses these marks.
    open: str
    close: str
    other_close: str = "(?!)"  # This expression also ends the reasoning of a free reply.


THINK_MARKS = (
    ThinkMarks("think>", "<think>", "</think>"),
    ThinkMarks("[THINK]", "[THINK]", "[/THINK]"),
    ThinkMarks("<channel|>", "<|channel>thought\n", "<channel|>"),
    ThinkMarks(
        "<|channel|>analysis",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        r"<\|end\|><\|start\|>assistant(?= to=|<\|channel\|>commentary)",
    ),
)


class CallSyntax(NamedTuple):
    """Calls are written as: opener, lead, call, (joint, call)*, closer.

    A call is `head` with the tool's name in place of NAME, then its arguments, then `tail`.
    """

    opener: str
    head: str
    tail: str
    joint: str | None  # This is None if a reply holds at most one call.
    lead: str = ""  # This is an expression in Lark.
    closer: str = ""
    arguments: Literal["json", "xml", "gemma"] = "json"


@dataclass(frozen=True)
class CallFormat:
    name: str
    field: dict[str, Any]  # This is `tool_calls` in a response template of transformers.
    syntax: CallSyntax | None = None  # Without this, calls can be read but not enforced.
    signs: tuple[str, ...] = ()  # A chat template that holds all of these uses this format.


_NAMED = {"repeats": True, "transform": {"name": "{name}", "arguments": "{content}"}}
_GAP = r"\s{0,8}"  # White space before a call is no part of the content.
# A mark inside a JSON string closes nothing. The rest of its line then has an unpaired quote.
_OUTSIDE_STRING = r'(?=(?:[^"\\\n]|\\.|"(?:[^"\\\n]|\\.)*+")*+(?:\n|\Z))'
_XML_PARAMETER = (
    r"<parameter=(?P<key>[^>\n]+)>"
    r"(?:\n(?P<value>[\[{\"][^\n]*)\n|\n?(?P<value>.*?)\n?)</parameter>"  # JSON is on one line.
)
_XML_CLOSE = r"(?<=(?:</parameter>|<function=[^>\n]+>)\s*)</function>\s*</tool_call>"
_JSON_HEAD = '{"name": "NAME", "arguments": '

# The first format whose signs are found is the model's.
CALL_FORMATS = (
    CallFormat(
        "Qwen's XML",
        _NAMED
        | {
            "open_pattern": _GAP + r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": _XML_CLOSE,
            "content": "xml-inline",
            "content_args": {"tag_pattern": _XML_PARAMETER},
        },
        CallSyntax(
            "<tool_call>",
            "\n<function=NAME>\n",
            "</function>\n</tool_call>",
            "\n<tool_call>",
            arguments="xml",
        ),
        ("<tool_call>", "<function="),
    ),
    CallFormat(
        "Hermes",
        {
            "open_pattern": _GAP + "<tool_call>",
            "close_pattern": r"(?<=\})\s*</tool_call>" + _OUTSIDE_STRING,
            "content": "json",
            "repeats": True,
        },
        CallSyntax("<tool_call>", "\n" + _JSON_HEAD, "}\n</tool_call>", "\n<tool_call>"),
        ("<tool_call>", '"arguments'),
    ),
    CallFormat(
        "Mistral's [ARGS]",
        _NAMED
        | {
            "open_pattern": _GAP + r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?<=\})(?=\s*\[TOOL_CALLS\])" + _OUTSIDE_STRING,
            "content": "json",
        },
        CallSyntax("[TOOL_CALLS]", "NAME[ARGS]", "", "[TOOL_CALLS]"),
        ("[TOOL_CALLS]", "[ARGS]"),
    ),
    CallFormat(
        "Mistral's list",
        {"open_pattern": _GAP + r"\[TOOL_CALLS\]", "content": "json"},
        CallSyntax("[TOOL_CALLS]", _JSON_HEAD, "}", ", ", lead='" "? "["', closer="]"),
        ("[TOOL_CALLS]",),
    ),
    CallFormat(
        "Gemma 4",
        _NAMED
        | {
            "open_pattern": _GAP + r"<\|tool_call>call:(?P<name>[^{\s]+)",
            "close_pattern": r"(?<=\})\s*<tool_call\|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        CallSyntax("<|tool_call>", "call:NAME", "<tool_call|>", "<|tool_call>", arguments="gemma"),
        ("<|tool_call>",),
    ),
    CallFormat(
        "Llama 3",
        {
            "open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")',
            "content": "json",
        },
        CallSyntax("", '{"name": "NAME", "parameters": ', "}", None, lead='"<|python_tag|>"?'),
        ("<|start_header_id|>", '"parameters'),
    ),
)


def signs_in(template: str) -> str:
    """Returns a text that shows the same formats as a chat template, and nothing else of it."""
    signs = [marks.sign for marks in THINK_MARKS] + [s for one in CALL_FORMATS for s in one.signs]
    return " ".join(sign for sign in dict.fromkeys(signs) if sign in template)


def _shipped_field(tokenizer: Any, *names: str) -> dict[str, Any]:
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    return next((fields[name] for name in names if name in fields), {})


def think_marks(tokenizer: Any) -> ThinkMarks | None:
    template = str(tokenizer.chat_template or "")
    if known := next((marks for marks in THINK_MARKS if marks.sign in template), None):
        return known
    field = _shipped_field(tokenizer, "reasoning_content", "thinking", "reasoning")
    are_literal = all(isinstance(field.get(end), str) for end in ("open", "close"))
    return ThinkMarks("", field["open"], field["close"]) if are_literal else None


def call_format(tokenizer: Any) -> CallFormat | None:
    """A format that is not listed here can still be read, if the tokenizer describes it."""
    template = str(tokenizer.chat_template or "")
    for known in CALL_FORMATS:
        if all(sign in template for sign in known.signs):
            return known
    field = _shipped_field(tokenizer, "tool_calls")
    has_opener = "open" in field or "open_pattern" in field
    return CallFormat("its tokenizer's", field) if has_opener else None


class ReplyFormat(NamedTuple):
    """Says how to read the replies to one request."""

    marks: ThinkMarks | None = None  # This is None if no reasoning can come.
    is_thinking: bool = False  # The prompt has already opened the reasoning.
    calls: CallFormat | None = None  # This is None if the request has no tools.
    tools: tuple[dict[str, Any], ...] = ()  # Each has a `name`, and maybe `parameters`.
    call_seed: str = ""  # The ids of calls are made from this.
    is_json: bool = False  # The content is constrained to be JSON.
