"""The one reader of delimited text, as people save it.

It accepts UTF-8 with or without a byte-order mark, any line ending, commas, tabs, semicolons, bars or spaces
between cells, a title above the header, and empty rows. What could be read in two ways, such as a stray quote
or a row of another width, is an error that names the line.
"""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cite_megatron.errors import InputError

MAX_ROW_CHARACTERS = 32 << 20
MAX_ROW_LINES = 200_000

# Is told the place and the cause of a bad row. If it returns, the row is left out.
OnFault = Callable[[str, str], None]

_DELIMITERS = "\t,;| "
_HEAD_LINES = 50  # the header must be among these
_HEAD_CHARACTERS = 1 << 20
_HEADER_CELLS = 1 << 14  # as many as a spreadsheet has
_BLOCK_CHARACTERS = 16 << 20
_PLAIN_ID = r"^(\d+|[A-Za-z][!-~]*\d[!-~]*|10\.\d+/[!-~]+)$"
_QUOTING = 'put a cell that holds a quote in quotes, and double the quote ("")'

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


def column_name(cell: str) -> str:
    """The form in which names are compared: `Publication Year` and `publication_year` are one name."""
    return re.sub(r"[\W_]+", "", cell.lower())


def refuse(place: str, cause: str) -> None:
    raise InputError(f"{place}: {cause}")


def decoded(stream: IO[bytes]) -> io.TextIOWrapper:
    """Bad bytes are let through the decoder, which reads ahead, so that their line can be named."""
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape", newline="")


def is_text(text: str) -> bool:
    """False for what is left of binary data or of another encoding: NULs and lone surrogates."""
    return "\0" not in text and (text.isascii() or not re.search("[\ud800-\udfff]", text))


def are_plain_ids(column: pa.Array) -> bool:
    """Whether each cell is one id, with no space in it and nothing that a spreadsheet may have done to it."""
    return not (
        pc.ascii_is_decimal(column).false_count and pc.match_substring_regex(column, _PLAIN_ID).false_count
    )


def line_fault(line: str) -> str | None:
    if len(line) > MAX_ROW_CHARACTERS:
        return f"longer than {MAX_ROW_CHARACTERS:,} characters; check the file's format"
    if not is_text(line):
        return "not UTF-8 text, or a NUL; save the file as UTF-8 (in Excel, 'CSV UTF-8')"
    return None


class Lines:
    """The lines of a text, with their endings. `number` is that of the last one given.

    Of a line that is too long, just enough is given for `line_fault` to see that.
    """

    def __init__(self, stream: IO[bytes]):
        self.text, self.number = decoded(stream), 0
        self.ahead: deque[str] = deque()  # taken from `text`, and not yet given
        self._cut = False

    def __iter__(self) -> Iterator[str]:
        while line := self.ahead.popleft() if self.ahead else self.next_line():
            self.number += 1
            yield line

    def next_line(self) -> str:
        while True:
            line, is_rest = self.text.readline(MAX_ROW_CHARACTERS + 1), self._cut
            self._cut = len(line) > MAX_ROW_CHARACTERS and line[-1] not in "\r\n"
            if not is_rest:
                return line

    def put_back(self, lines: Sequence[str]) -> None:
        self.ahead.extendleft(reversed(lines))
        self.number -= len(lines)


class _BadRow(Exception):
    def __init__(self, cause: str, line: int | None = None):
        self.cause, self.line = cause, line


class Table:
    """`is_header` is asked about the first rows, as `spelling` writes them; rows above it are skipped.

    `header` holds the names of the row that it accepted, or is None, and then every row is data.
    """

    def __init__(
        self,
        stream: IO[bytes],
        name: str,
        is_header: Callable[[list[str]], bool] | None = None,
        trim: bool = True,
        *,
        spelling: Callable[[str], str] = column_name,
        on_fault: OnFault = refuse,
    ):
        self.name = name
        self.header: list[str] | None = None
        self._trim, self._spelling, self._on_fault = trim, spelling, on_fault
        self._lines = Lines(stream)
        head: list[str] = []
        for line in self._lines:
            head.append(line)
            if len(head) == _HEAD_LINES or sum(map(len, head)) > _HEAD_CHARACTERS:
                break
        self._head = [line[:_HEAD_CHARACTERS] for line in head]
        if is_header and (found := self._find_header(is_header)):
            above, self._delimiter, self.header = found
        else:
            for number, line in enumerate(head, 1):
                if cause := line_fault(line):
                    refuse(self.place(number), cause)
            self._delimiter = max(_DELIMITERS, key=self._evenness)
            # Excel's hint of the delimiter is no row.
            above = int(bool(head and re.fullmatch(r"sep=.\s*", head[0])))
        self._lines.put_back(head[above:])

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def first_rows(self) -> list[tuple[int, list[str]]]:
        """The rows among which the header was sought, read leniently, each with its last line."""
        rows = ((line, [cell.strip() for cell in cells]) for line, cells in self._split(self._delimiter))
        return [(line, cells) for line, cells in rows if any(cells) and line > self._lines.number]

    def start_at(self, line: int, header: list[str]) -> None:
        """Gives a header to a table that has none, and skips the rows above this line of `first_rows`."""
        self.header = header
        while self._lines.number < line - 1:
            next(iter(self._lines))

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with its line number. Under a header, rows are as wide as it is."""
        taken: list[str] = []  # the lines of the row that is being read
        reader = self._reader(self._checked_lines(taken), self._delimiter, strict=True)
        read_twice_until = 0
        while True:
            taken.clear()
            try:
                cells = [cell.strip() for cell in next(reader)] if self._trim else next(reader)
                if not any(cells) or self._repeats_header(cells):
                    continue
                self._check_text(taken)
                if len(taken) > 1 and self._are_rows(taken):
                    raise _BadRow(f"a quote joins {len(taken)} lines that each look like a row; {_QUOTING}")
                cells = self._fitted(cells)
            except StopIteration:
                return
            except csv.Error as error:
                fault = _BadRow(f"{error}; {_QUOTING}".replace("\t", "tab"))
            except _BadRow as error:
                fault = error
            else:
                yield self._lines.number - len(taken) + 1, cells
                continue
            line = self._lines.number - len(taken) + 1
            # A stray quote costs its own line only. No line is read a third time, so the work stays linear.
            if _QUOTING in fault.cause and line > read_twice_until:
                read_twice_until = self._lines.number if len(taken) > 1 else read_twice_until
                self._lines.put_back(taken[1:])
            elif len(taken) > 1:
                fault.cause += f" (the row runs from line {line} to line {self._lines.number})"
            self._on_fault(self.place(fault.line or line), fault.cause)
            reader = self._reader(self._checked_lines(taken), self._delimiter, strict=True)

    def plain_ids(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        """The columns at these positions in batches, many times faster than `rows`. Needs a header.

        It stops at the first block with a quote, or a cell there that is no plain id. `rows` gives the rest.
        """
        lines = self._lines
        while block := "".join(lines.ahead) + lines.text.read(_BLOCK_CHARACTERS) + lines.next_line():
            lines.ahead.clear()
            columns = self._plain_columns(block, positions)
            if columns is None:
                lines.ahead.extend(io.StringIO(block, newline=""))
                return
            lines.number += len(columns[0])
            yield columns

    def _checked_lines(self, taken: list[str]) -> Iterator[str]:
        characters = 0
        for line in self._lines:
            characters = characters + len(line) if taken else len(line)
            taken.append(line)
            if len(line) > MAX_ROW_CHARACTERS:
                self._check_text(taken)
            if characters > MAX_ROW_CHARACTERS or len(taken) > MAX_ROW_LINES:
                raise csv.Error(
                    f"the row is longer than {MAX_ROW_CHARACTERS:,} characters or {MAX_ROW_LINES:,} lines"
                )
            yield line

    def _check_text(self, taken: list[str]) -> None:
        for number, line in enumerate(taken, self._lines.number - len(taken) + 1):
            if cause := line_fault(line):
                raise _BadRow(cause, number)

    def _reader(self, lines: Iterator[str], delimiter: str, strict: bool) -> Any:
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=self._trim, strict=strict)

    def _split(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader = self._reader(iter(self._head), delimiter, strict=False)
        with suppress(csv.Error):
            for cells in reader:
                yield reader.line_num, cells

    def _find_header(self, is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]] | None:
        """The header's line, the delimiter and the names."""
        # Words in a title or an abstract may look like a header between spaces, so spaces come last.
        for delimiters in (_DELIMITERS.strip(" "), " "):
            found = [
                (line, delimiter, names)
                for delimiter in delimiters
                if delimiter != " " or self._evenness(" ")
                for line, cells in self._split(delimiter)
                if len(cells) <= _HEADER_CELLS and is_header(names := self._names(cells, delimiter))
            ]
            if found:
                return min(found, key=lambda each: (each[0], -len(each[2])))
        return None

    def _names(self, cells: list[str], delimiter: str) -> list[str]:
        commented = delimiter == " " and cells[:1] == ["#"]  # as in "# from to"
        return [self._spelling(cell) for cell in cells[commented:]]

    def _evenness(self, delimiter: str) -> float:
        """The share of rows that this delimiter cuts to one width above 1. Spaces must cut them all so."""
        rows = [cells for _, cells in self._split(delimiter) if any(cells) and cells[0][:1] != "#"]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        return share if delimiter != " " or share == 1 else 0

    def _repeats_header(self, cells: list[str]) -> bool:
        """As it does where files were joined end to end."""
        if self.header is None or cells[0].isdigit() or len(cells) != len(self.header):
            return False
        return all(self._spelling(cell) == name for cell, name in zip(cells, self.header, strict=True))

    def _are_rows(self, lines: list[str]) -> bool:
        """Whether the lines of one quoted row would each be a whole row, if the quotes were only text."""
        rows = [line.split(self._delimiter) for line in lines if line.strip()]
        width = len(self.header or rows[0])
        if width < 2 or len(rows) < 2:
            return False
        if self._delimiter == "\t":
            return all(len(cells) == width and cells[0].strip() for cells in (rows[0], rows[-1]))
        # Prose has commas too, but it has spaces before the first one or after it.
        return all(len(cells) == width for cells in rows) and all(
            re.fullmatch(r"\S+", cells[0]) and not cells[1].startswith(" ") for cells in rows[1:]
        )

    def _fitted(self, cells: list[str]) -> list[str]:
        if self.header is None or len(cells) == len(self.header):
            return cells
        width = len(self.header)
        if any(cells[width:]) or any(self.header[len(cells) :]):
            raise _BadRow(
                f"the header has {width} cells and this row {len(cells)}; remove the line if it is not data, "
                "or put quotes round cells that hold a separator or a line break"
            )
        return (cells + [""] * width)[:width]

    def _plain_columns(self, block: str, positions: Sequence[int]) -> list[pa.Array] | None:
        """The block's columns, or None unless every line is a full row with plain ids in them."""
        assert self.header is not None
        if '"' in block or not is_text(block) or len(block) > MAX_ROW_CHARACTERS or block[0] == "\ufeff":
            return None
        names, content = [str(at) for at in range(len(self.header))], block.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter, quote_char=False, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        columns = [table.column(at).combine_chunks() for at in positions]
        return columns if all(map(are_plain_ids, columns)) else None


def spreadsheet_text(cell: str) -> str:
    """Marks what a spreadsheet would run as a formula, also after a semicolon, which may separate cells."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", cell)
