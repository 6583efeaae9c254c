"""Reads a Word file: its body, tables, text boxes, notes, comments, headers and footers."""

from pathlib import Path
from typing import Any

import docx
from docx.oxml.ns import qn
from docx.oxml.parser import parse_xml
from lxml.etree import QName

from specfed_mpi.documents.faults import Unusable
from specfed_mpi.documents.readers.layout import SUPERSCRIPT, TextLayout

_SIDE_PARTS = ("footnotes", "endnotes", "comments", "header", "footer")
# These hold formatting, text that a tracked change removed, and a second copy of each text box.
_NOT_TEXT = {"pPr", "del", "moveFrom", "Fallback"}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "noBreakHyphen": "-"}


def _is_superscript(run: Any) -> bool:
    if run is None or run.find("{*}t") is None:
        return False
    alignment = run.find("{*}rPr/{*}vertAlign")
    return alignment is not None and alignment.get(qn("w:val")) == "superscript"


def _write(element: Any, layout: TextLayout) -> None:
    """Walks the XML, because python-docx's `text` leaves out insertions, fields and text boxes."""
    tag = QName(element).localname
    if tag in _NOT_TEXT:
        return
    if tag == "altChunk":
        raise Unusable("Holds another file that Word has not merged yet. Save it again in Word.")
    if tag == "t" or tag in _CHARACTERS:
        layout.write(_CHARACTERS.get(tag, element.text or ""))
    elif tag == "sym":
        layout.write(chr(int(element.get(qn("w:char")), 16)))
    elif tag == "r" and _is_superscript(element) and not _is_superscript(element.getprevious()):
        layout.write(SUPERSCRIPT)
    elif tag in ("br", "cr"):
        layout.end_line()
    elif tag == "tr":
        layout.start_row()
    elif tag == "tc":
        layout.start_cell()
    elif tag == "p":
        layout.end_paragraph()
        if element.find("{*}pPr/{*}numPr") is not None:
            layout.start_item()
    for child in element.iterchildren("{*}*"):
        _write(child, layout)
    if tag == "tr":
        layout.end_row()
    elif tag == "p":
        layout.end_paragraph()


def read_text(path: Path, encoding: str) -> str:
    document, layout = docx.Document(str(path)), TextLayout()
    _write(document.element, layout)
    for kind in _SIDE_PARTS:
        for relation in document.part.rels.values():
            if relation.reltype.endswith(f"/{kind}"):
                _write(parse_xml(relation.target_part.blob), layout)
    return layout.text()
