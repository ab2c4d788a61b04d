"""Reads a user's table with its cells as typed, and writes one that a spreadsheet shows as text."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TextIO

from cite_megatron.errors import InputError, SettingsError
from cite_megatron.folders.files import atomic_file
from cite_megatron.progress import printable
from cite_megatron.tables.delimited import Table, is_text
from cite_megatron.tables.rows import IsHeader, Row, format_of, stream_rows
from cite_megatron.tables.streams import Stream, open_streams

P_LINKED = "p_linked"
_FORMULA = re.compile(r'[\s"]*[=+@-]')
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")

Rows = list[tuple[str, list[str]]]  # where each stands, for messages, and its cells


def read_table(file: Path, is_header: IsHeader, wanted: str) -> tuple[list[str], Rows]:
    """The header, or nothing if no row is one, and the rows. `wanted` names the columns for a message."""
    if not file.is_file():
        raise InputError(f"{file}: no such file; give a table with {wanted}")
    with closing(open_streams(file)) as streams:
        tables = [_read(stream, is_header) for stream in streams]
    if len(tables) != 1:
        raise InputError(f"{file}: holds {len(tables)} files; give one table")
    header, rows = tables[0]
    for place, cells in [(f"{file}, header", header), *rows]:
        if not all(map(is_text, cells)):
            raise InputError(f"{place}: holds a NUL or half of a character; fix it")
    return header, rows


def first_cells(header: list[str], rows: Rows) -> str:
    """What a table has in place of the wanted columns, for a message."""
    return printable(", ".join(header or (rows[0][1] if rows else ()))[:200]) or "none"


def write_table(file: Path, rows: Iterable[Sequence[str]]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(new_file(file)) as partial, partial.open("w", encoding="utf-8", newline="") as stream:
        _write(stream, rows, delimiter="\t" if file.suffix.lower() == ".tsv" else ",")


def print_table(rows: Iterable[Sequence[str]]) -> None:
    _write(sys.stdout, ([*map(printable, cells)] for cells in rows), lineterminator="\n")


def _write(stream: TextIO, rows: Iterable[Sequence[str]], **dialect: Any) -> None:
    def shown(cell: str) -> str:
        return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell.strip()) else cell

    plain, quoting = csv.writer(stream, **dialect), csv.writer(stream, quoting=csv.QUOTE_ALL, **dialect)
    for cells in rows:
        # A spreadsheet may also split at a semicolon, unless that stands within quotes.
        writer = quoting if any(";" in cell for cell in cells) else plain
        writer.writerow(map(shown, cells))


def new_file(file: Path) -> Path:
    """A lone file carries no record of whose it is, so none is ever replaced."""
    if os.path.lexists(file):
        raise InputError(f"{file}: exists already; remove it, or give another output")
    if file.suffix.lower() not in (".csv", ".tsv"):
        raise SettingsError(f"{file}: the output is a table of text; give a name that ends in .csv or .tsv")
    return file


def _read(stream: Stream, is_header: IsHeader) -> tuple[list[str], Rows]:
    if format_of(stream) != "delimited":
        return _from_records(list(stream_rows(stream)))
    content = stream.file.read()

    def read(**options: Any) -> Table:
        return Table(io.BytesIO(content), stream.name, is_header, **options)

    table = read(spelling=str.strip)
    if table.header is None:
        # Only a bare list is of any use without a header. Of anything else, a message shows the start.
        start = table.first_rows()
        found = start if any(any(cells[1:]) for _, cells in start) else table.rows()
        return [], [(table.place(line), cells) for line, cells in found]
    # The spaces round a cell are the user's too. They are kept wherever that reads the row in the same way.
    untrimmed = read(trim=False, spelling=str, on_fault=lambda place, cause: None)
    as_typed = dict(untrimmed.rows())

    def with_spaces(cells: list[str], typed: list[str] | None) -> list[str]:
        return typed if typed and [cell.strip() for cell in typed] == cells else cells

    rows = [(table.place(line), with_spaces(cells, as_typed.get(line))) for line, cells in table.rows()]
    return with_spaces(table.header, untrimmed.header), rows


def _from_records(records: list[Row]) -> tuple[list[str], Rows]:
    def cell(value: Any) -> str:
        if isinstance(value, list | dict | bool):
            return json.dumps(value, default=str, ensure_ascii=False)
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        return "" if value is None else str(value)

    header = list(dict.fromkeys(key for _, record in records for key in record))
    return header, [(place, [cell(record.get(key)) for key in header]) for place, record in records]
