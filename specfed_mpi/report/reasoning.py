"""Separates a model's answer from the reasoning before it, which is never graded."""

import re
from collections.abc import Iterable
from typing import Any

_OPEN, _CLOSE = "<think>", "</think>"
# The special tokens between reasoning and answer in other formats, as in Mistral's and gpt-oss's.
_CLOSING_MARKS = re.compile(r"^\s*(?:\[/THINK\]|<\|end\|>.*?<\|message\|>|<channel\|>)", re.S)


def without_reasoning(text: str) -> str:
    """Returns what follows the last `</think>`. A block that never closes holds no answer."""
    return text.rpartition(_CLOSE)[2].partition(_OPEN)[0]


def _prompt_opens_reasoning(row: dict[str, Any]) -> bool:
    """A prefill, or the end of a raw prompt, can leave a block open for the model to continue."""
    if isinstance(prompt := row.get("prompt", ""), str):
        return prompt.rstrip().endswith(_OPEN)
    last = prompt[-1]
    return last["role"] == "assistant" and _OPEN in last["content"].rpartition(_CLOSE)[2]


def template_opens_reasoning(rows: Iterable[dict[str, Any]]) -> bool:
    """An output that closes a block which nothing else opened shows that the chat template did."""
    return any(
        _CLOSE in row["text"] and _OPEN not in row["text"] and not _prompt_opens_reasoning(row)
        for row in rows
    )


def final_answer(row: dict[str, Any], is_opened_by_template: bool) -> str:
    """Returns the part of a row's text that is graded."""
    text: str = row["text"]
    if _CLOSE in text:
        return without_reasoning(text)
    if reasoning := row.get("reasoning"):
        return _CLOSING_MARKS.sub("", text.partition(reasoning)[2])
    was_cut_in_block = is_opened_by_template and row["finish_reason"] == "length"
    return "" if was_cut_in_block or _prompt_opens_reasoning(row) else without_reasoning(text)
