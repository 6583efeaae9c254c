"""Writes paragraphs, lists and tables as plain text, in the way that Markdown does."""

SUPERSCRIPT = "^"  # Without a mark, ten to the sixth power would read as 106.


class TextLayout:
    """Holds each break back until text follows it, so that empty elements leave no trace."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._break = ""
        self._marker = ""  # what starts the next item or cell
        self._is_in_row = False
        self._row_has_text = False

    def _trim_spaces(self) -> None:
        while self._pieces and not self._pieces[-1].strip(" "):
            self._pieces.pop()
        if self._pieces:
            self._pieces[-1] = self._pieces[-1].rstrip(" ")

    def write(self, text: str) -> None:
        if self._break or self._marker:
            if not text.strip():
                return
            self._trim_spaces()
            text = self._break + self._marker + text.lstrip(" ")
            self._break = self._marker = ""
        self._pieces.append(text)
        self._row_has_text = self._is_in_row

    def end_line(self) -> None:
        self._break = self._break or (" " if self._is_in_row else "\n")

    def end_paragraph(self) -> None:
        if self._is_in_row or self._marker:
            self.end_line()
        else:
            self._break = "\n\n"

    def start_item(self) -> None:
        self.end_line()
        if not self._is_in_row:
            self._marker = "- "

    def start_row(self) -> None:
        self.end_row()
        self.end_line()
        self._is_in_row = True

    def start_cell(self) -> None:
        self.end_line()
        self._marker += "| "

    def end_row(self) -> None:
        if self._row_has_text:
            self._trim_spaces()
            self._pieces.append(f" {self._marker}|")
            self._break = "\n"
        self._marker = ""
        self._is_in_row = self._row_has_text = False

    def text(self) -> str:
        return "".join(self._pieces).strip()
