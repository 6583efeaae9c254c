"""Reads the text of a PDF, and refuses one that has scanned pages."""

import re
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

import pypdfium2
from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE, FPDF_PAGEOBJ_PATH

from specfed_mpi.documents.faults import Unusable

_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe.
_LINE_END_HYPHENS = re.compile("[\x02\ufffe]")  # PDFium's marks for a word that a line end divides
_MOST_PATHS_ON_A_BLANK_PAGE = 20  # rules and backgrounds; letters drawn as shapes are far more
_MOST_LETTERS_IN_A_STAMP = 8  # such as "Page 3 of 12", added to a scan


def _is_scanned(page: Any, text: str) -> bool:
    if len(text) > 100 or sum(map(str.isalpha, text)) > _MOST_LETTERS_IN_A_STAMP:
        return False
    images = list(page.get_objects([FPDF_PAGEOBJ_IMAGE]))
    if not text:
        paths = list(page.get_objects([FPDF_PAGEOBJ_PATH]))
        return bool(images) or len(paths) > _MOST_PATHS_ON_A_BLANK_PAGE
    bounds = (image.get_bounds() for image in images)
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    has_page_number = any(map(str.isdigit, text))
    return has_page_number and bool(covered > page.get_width() * page.get_height() / 2)


def read_text(path: Path, encoding: str) -> str:
    texts, scanned = [], []
    with _PDFIUM_LOCK, closing(pypdfium2.PdfDocument(path)) as document:
        for number, page in enumerate(document, 1):
            with closing(page):
                texts.append(page.get_textpage().get_text_range().strip())
                if _is_scanned(page, texts[-1]):
                    scanned.append(number)
    if scanned:
        pages = f"page{'s' * (len(scanned) > 1)} {', '.join(map(str, scanned))}"
        raise Unusable(
            "Has pages that are pictures without text, as in a scan. Add the text with an OCR "
            "program such as OCRmyPDF, or remove those pages.",
            "every page" if len(scanned) == len(texts) else pages,
        )
    # A sentence may run on from one page to the next, so a page's end is only a line's end.
    return _LINE_END_HYPHENS.sub("", "\n".join(texts).replace("\r\n", "\n"))
