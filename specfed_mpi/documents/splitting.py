"""Splits a text into passages, at the ends of paragraphs or sentences."""

import re
from collections.abc import Iterator

from semantic_text_splitter import TextSplitter

# Sizes are in bytes of UTF-8, which follow a model's token count across scripts far better than
# characters or words do. 600 bytes are about 100 English words, or 200 Chinese characters.
ENOUGH_BYTES = 600
MAX_BYTES = 1600
_WINDOW = 4 * MAX_BYTES  # characters
_LONGEST_HEADING = 100  # characters
_LINE_BREAKS = re.compile(r"(\n\s*)")
_FINISHED_LINE = re.compile(r"[.!?|\u3002\uff01\uff1f\u0964\u061f][\"'”“\u2019»«)\]」』*_]*$")
_NEW_BLOCK = re.compile(r"[-*+•|]\s|#+\s|\d+[.)]\s")


def _size(text: str) -> int:
    return len(text.encode())


_SPLITTER = TextSplitter.from_callback(_size, (ENOUGH_BYTES, MAX_BYTES))


def _without_weak_breaks(text: str) -> str:
    """Returns a text of the same length, with spaces for the line breaks that end no passage.

    The splitter prefers any line break to a sentence's end. But PDFs and wrapped text break lines
    inside sentences, and a heading belongs with the text below it.
    """
    parts = _LINE_BREAKS.split(text)
    for index in range(1, len(parts), 2):
        line, gap, next_line = parts[index - 1 : index + 2]
        ends_paragraph = gap.count("\n") > 1 and len(line) > _LONGEST_HEADING
        is_finished = _FINISHED_LINE.search(line.rstrip()[-8:]) or _NEW_BLOCK.match(next_line)
        is_weak = line.startswith("#") or not (ends_paragraph or is_finished)
        # The splitter would also rank three line breaks above two.
        parts[index] = ("" if is_weak else "\n\n"[: gap.count("\n")]).ljust(len(gap))
    return "".join(parts)


def _chunks(text: str) -> Iterator[tuple[int, str]]:
    """Yields each chunk with its offset.

    The splitter takes quadratic time on text without sentences, so it sees a window at a time.
    """
    offset = 0
    while offset < len(text):
        next_offset = offset + _WINDOW
        for start, chunk in _SPLITTER.chunk_indices(text[offset:next_offset]):
            if next_offset < len(text) and start + MAX_BYTES >= _WINDOW:
                next_offset = offset + start  # The window's end may have cut this chunk short.
                break
            yield offset + start, chunk
        offset = next_offset


def split_passages(text: str) -> list[str]:
    """Returns slices of the text, which leave out only the white space between them."""
    text = text.strip()
    if _size(text) <= MAX_BYTES:
        return [text] if text else []
    spans: list[tuple[int, int]] = []
    # The splitter keeps a paragraph whole only if a break follows it, so the last one gets a break.
    for start, chunk in _chunks(_without_weak_breaks(text) + "\n\n"):
        end = start + len(chunk)
        if spans:
            # A scrap is of no use alone, so it joins the passage before it where both fit.
            previous_start, previous_end = spans[-1]
            smaller = min(_size(chunk), _size(text[previous_start:previous_end]))
            if smaller < ENOUGH_BYTES // 2 and _size(text[previous_start:end]) <= MAX_BYTES:
                start = spans.pop()[0]
        spans.append((start, end))
    return [text[start:end] for start, end in spans]
