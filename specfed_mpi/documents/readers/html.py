"""Reads the text of a web page, with its paragraphs, lists and table rows."""

import codecs
import re
from html.parser import HTMLParser
from pathlib import Path

from specfed_mpi.documents.faults import Unusable
from specfed_mpi.documents.readers import plain
from specfed_mpi.documents.readers.layout import SUPERSCRIPT, TextLayout

_CODE_TAGS = {"script", "style", "template"}
_BLOCK_TAGS = re.compile(
    "address|article|aside|blockquote|caption|dd|details|div|dl|dt|fieldset|figcaption|figure|"
    "footer|form|h[1-6]|header|hr|legend|main|nav|ol|option|p|pre|section|summary|table|title|ul"
)
_DECLARED_ENCODING = re.compile(rb"<(?:meta[^>]*charset|\?xml[^>]*encoding)\s*=\W*([\w-]+)", re.I)
_DECLARATION_BYTES = 4096
# Browsers read an unknown <![...]> as a comment, but some versions of Python's parser raise.
_MARKED_SECTION = re.compile(r"<!\[(?!CDATA\[)")
# Browsers read pages with these labels in a wider encoding, and pages rely on that.
_WIDER_ENCODINGS = {"iso-8859-1": "cp1252", "us-ascii": "cp1252", "gb2312": "gb18030"}


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.layout = TextLayout()
        self._open_code_tags = 0
        self._is_preformatted = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _CODE_TAGS:
            self._open_code_tags += 1
        elif self._open_code_tags:
            return
        elif tag == "br":
            self.layout.end_line()
        elif tag == "sup":
            self.layout.write(SUPERSCRIPT)
        elif tag == "li":
            self.layout.start_item()
        elif tag == "tr":
            self.layout.start_row()
        elif tag in ("td", "th"):
            self.layout.start_cell()
        elif tag == "img" and (description := dict(attrs).get("alt")):
            self.handle_data(f" {description} ")
        elif _BLOCK_TAGS.fullmatch(tag):
            self.layout.end_paragraph()
            self._is_preformatted |= tag == "pre"

    def handle_endtag(self, tag: str) -> None:
        if tag in _CODE_TAGS:
            self._open_code_tags = max(0, self._open_code_tags - 1)
        elif tag in ("tr", "table"):  # A table's last row need not be closed.
            self.layout.end_row()
        if _BLOCK_TAGS.fullmatch(tag):
            self.layout.end_paragraph()
            self._is_preformatted &= tag != "pre"

    def unknown_decl(self, data: str) -> None:
        self.handle_data(data.removeprefix("CDATA["))

    def handle_data(self, data: str) -> None:
        if not self._open_code_tags:
            self.layout.write(data if self._is_preformatted else re.sub(r"[ \t\n\f]+", " ", data))


def read_text(path: Path, encoding: str) -> str:
    with path.open("rb") as file:
        start = file.read(_DECLARATION_BYTES)
    declared = _DECLARED_ENCODING.search(start)
    if start.startswith(codecs.BOM_UTF8):  # As in a browser, the mark outranks the declaration.
        encoding = "utf-8"
    elif declared:
        label = declared[1].decode().lower()
        encoding = _WIDER_ENCODINGS.get(label, label)
    try:
        source = plain.read_text(path, encoding)
    except Unusable, LookupError:
        if declared:  # The declared name is part of the file, so the message leaves it out.
            raise Unusable("Is not in the encoding that it declares. Mend its charset.") from None
        raise
    page = _Page()
    page.feed(_MARKED_SECTION.sub("<!", source))
    page.close()
    return page.layout.text()
