"""Reads a file as rows, each with the place that an error should name."""

import csv
import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from specfed_mpi.errors import InputError, cause_of

MAX_LINE = 16 * 2**20  # A line may have this many characters.
MAX_JSON = 256 * 2**20  # A .json file needs a limit, as it is parsed whole.
ARRAY_HINT = "If the file is one JSON array of prompts, name it .json or add --format json."
_UNREADABLE = {".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".arrow", ".zst", ".bz2", ".xz"}
_COLUMN_NAME = re.compile(r"[^\W\d][\w.-]*( [\w.-]+){0,2}")


class TypedDecimal(str):
    """Keeps a JSON number as it was typed, since 1.50 is not 1.5 to a model."""


JSON = json.JSONDecoder(parse_float=TypedDecimal, parse_constant=str)


def with_numbers(value: Any) -> Any:
    """Turns each `TypedDecimal` into a float, for values that serve as data and not as text."""
    if isinstance(value, dict):
        return {key: with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return float(value) if isinstance(value, TypedDecimal) else value


class Row(NamedTuple):
    place: str
    value: Any  # This is text, a list of messages, or a dict of columns.


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


@dataclass(frozen=True)
class InputFile:
    path: Path
    encoding: str = "utf-8"
    skip_lines: int = 0
    quoting: bool = True
    stated_format: str = "auto"
    # If a .txt file's first line has one of these lower-case names, the file may be a table.
    header_names: frozenset[str] = frozenset()
    is_wary: bool = False  # A wary reader refuses a .txt file that may be in another format.

    @property
    def format(self) -> str:
        if self.stated_format != "auto":
            return f".{self.stated_format}"
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        if suffix in _UNREADABLE:
            raise InputError(
                f"{self.path}: {suffix} files cannot be read. Export as .csv or .jsonl."
            )
        known = {".jsonl", ".json", ".csv", ".tsv", ".parquet"}
        return ".jsonl" if suffix == ".ndjson" else suffix if suffix in known else ".txt"

    def rows(self) -> Iterator[Row]:
        """Blank rows are left out."""
        return (row for row in self.all_rows() if row.value is not None)

    def all_rows(self) -> Iterator[Row]:
        """A blank line of a text file is a row whose value is None."""
        read = {
            ".txt": self._text,
            ".jsonl": self._json_lines,
            ".json": self._json,
            ".parquet": self._parquet,
        }.get(self.format, lambda: self._table(self._lines()))
        try:
            yield from read()
        except UnicodeError as error:
            raise InputError(
                f"{self.path} is not {self.encoding} text ({getattr(error, 'reason', error)}). "
                "Name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from None
        except (OSError, EOFError, zlib.error, LookupError, RecursionError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot read {self.path}: {reason}") from None

    def _open(self, mode: str, **options: Any) -> IO[Any]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, mode, **options)  # type: ignore[no-any-return]

    def _at(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self._open("rt", encoding=self.encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 2), ""), 1):
                if len(line) > MAX_LINE + 1:
                    raise InputError(
                        f"{self._at(number)} is over the limit of {MAX_LINE:,} characters."
                    )
                if "\0" in line:
                    raise InputError(
                        f"{self._at(number)} holds a NUL character, so it is not {self.encoding} "
                        "text. If it is UTF-16, add --encoding utf-16."
                    )
                if number > self.skip_lines:
                    # Files that were joined by cat can have a byte order mark on any line.
                    yield number, line.lstrip("\ufeff")

    def _is_spreadsheet(self, first: str, second: str) -> bool:
        """Spreadsheets save tab-separated tables as .txt."""
        cells = [cell.strip().strip('"').lower() for cell in re.split("[\t,;]", first)]
        are_names = all(_COLUMN_NAME.fullmatch(cell) for cell in cells if cell)
        is_header = are_names and not self.header_names.isdisjoint(cells)
        if is_header and "\t" in first:
            return True
        suspected = None
        if is_header or (are_names and 0 < first.strip().count("\t") == second.count("\t")):
            suspected = "tsv" if "\t" in first or len(cells) == 1 else "csv"
        elif re.fullmatch(r'\s*\{\s*"[^"]+"\s*:.*\}\s*', first):
            suspected = "jsonl"
        if suspected and second and self.is_wary:
            raise InputError(
                f"{self.path} starts with {first.strip()[:60]!r}, which looks like a .{suspected} "
                f"file. If it is one, add --format {suspected}. If each line is a prompt, add "
                "--format txt."
            )
        return False

    def _text(self) -> Iterator[Row]:
        lines = self._lines()
        top = list(islice(lines, 8))
        first, second, *_ = [*(line for _, line in top if line.strip()), "", ""]
        if self.stated_format == "auto" and self._is_spreadsheet(first, second):
            yield from self._table(chain(top, lines))
            return
        for number, line in chain(top, lines):
            yield Row(self._at(number), line.removesuffix("\n") if line.strip() else None)

    def _json_lines(self) -> Iterator[Row]:
        for number, line in self._lines():
            if line.strip():
                try:
                    value = JSON.decode(line)
                except ValueError as error:
                    is_array = line.lstrip().startswith("[")
                    raise InputError(
                        f"{self._at(number)} is not JSON ({getattr(error, 'msg', error)}). "
                        "A .jsonl file has one value on each line"
                        + (f". {ARRAY_HINT}" if is_array else "; --skip-lines skips a title.")
                    ) from None
                yield Row(self._at(number), "" if value is None else value)

    def _json(self) -> Iterator[Row]:
        with self._open("rt", encoding=self.encoding) as file:
            text = file.read(MAX_JSON + 1)
        if len(text) > MAX_JSON:
            raise InputError(
                f"{self.path} is over the limit of {MAX_JSON:,} characters. Use .jsonl."
            )
        body = text.lstrip("\ufeff").split("\n", self.skip_lines)[-1]
        try:
            items = JSON.decode(body)
        except json.JSONDecodeError as error:
            hint = " If it has a value on each line, name it .jsonl." * (error.msg == "Extra data")
            place = self._at(error.lineno + self.skip_lines)
            raise InputError(f"{place} is not JSON ({error.msg}).{hint}") from None
        if not isinstance(items, list):
            raise InputError(f"{self.path} must hold a JSON array of strings or objects.")
        for number, item in enumerate(items, 1):
            yield Row(f"{self.path}, item {number}", "" if item is None else item)

    def _parquet(self) -> Iterator[Row]:
        import pyarrow.parquet

        from specfed_mpi.prompts.arrow import arrow_rows

        with self._open("rb") as file:
            try:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
                yield from arrow_rows(str(self.path), batches)
            except pyarrow.ArrowException as error:
                raise InputError(f"Cannot read {self.path}: {cause_of(error)}") from None

    def _delimiter(self, header: str) -> str:
        outside_quotes = "".join(header.split('"')[::2])
        found = [mark for mark in "\t;," if mark in outside_quotes]
        return max(found, key=outside_quotes.count, default="\t" if self.format == ".tsv" else ",")

    def _records(self, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
        """Yields the first line's number and the cells of each record that is not blank."""
        start, header = next(((n, line) for n, line in lines if line.strip()), (0, ""))
        # Excel may name the separator in a first line such as "sep=;".
        if header.lower().startswith("sep=") and len(header.rstrip("\n")) == 5:
            start, delimiter, first = start + 1, header[4], []
        else:
            delimiter, first = self._delimiter(header), [header]
        csv.field_size_limit(MAX_LINE)
        reader = csv.reader(
            chain(first, (line for _, line in lines)),
            delimiter=delimiter,
            strict=True,
            # A header typed as "a, b" shows that the space belongs to the separator.
            skipinitialspace=0 < header.count(delimiter) == header.count(delimiter + " "),
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
        )
        line = start
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = start + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{self._at(line)} has a broken quotation ({error}). If quotation marks are "
                "ordinary text in this file, add --quoting off."
            ) from None

    def _table(self, lines: Iterator[tuple[int, str]]) -> Iterator[Row]:
        records = self._records(lines)
        header_line, header = next(records, (0, []))
        names = [name.strip() for name in header]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"{self._at(header_line)} names the column '{repeated[0]}' twice.")
        # An unnamed first column is a data frame's index; unnamed last ones are padding.
        width = max((number for number, name in enumerate(names, 1) if name), default=0)
        for line, cells in records:
            if any(map(str.strip, cells[width:])):
                raise InputError(
                    f"{self._at(line)} has more cells than the header on line {header_line} "
                    f"({', '.join(names[:width])[:80]!r}). Quote cells that hold the separator. "
                    f"If line {header_line} is a title, add --skip-lines {header_line}."
                )
            cells += [""] * (width - len(cells))
            row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Row(self._at(line), row)
