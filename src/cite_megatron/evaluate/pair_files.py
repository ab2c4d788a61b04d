"""Reads a user's table of pairs, and writes it back with a column added."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cite_megatron.errors import InputError
from cite_megatron.evaluate.task_files import read_json_records
from cite_megatron.folders.files import atomic_file
from cite_megatron.tables.delimited import Table, column_name, is_text
from cite_megatron.tables.streams import Stream, open_streams

P_LINKED = "p_linked"
_PAIR = ("first", "second")
_FORMULA = re.compile(r'[\s"]*[=+@-]')
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")

_Rows = list[tuple[str, list[str]]]  # where each stands, for messages, and its cells


@dataclass(frozen=True)
class PairTable:
    header: list[str]
    rows: _Rows

    @classmethod
    def read(cls, file: Path) -> "PairTable":
        if not file.is_file():
            raise InputError(f"{file}: no such file; give a table with the columns first and second")
        with closing(open_streams(file)) as streams:
            tables = [_read(stream) for stream in streams]
        if len(tables) != 1:
            raise InputError(f"{file}: holds {len(tables)} files; give one table")
        table = cls(*tables[0])
        names = list(map(column_name, table.header))
        if any(names.count(name) != 1 for name in _PAIR):
            found = ", ".join(table.header)[:200] or "none"
            raise InputError(f"{file}: needs the columns first and second, each once; it has {found}")
        if column_name(P_LINKED) in names:
            raise InputError(f"{file}: has a column {P_LINKED} already; rename or remove it")
        if not table.rows:
            raise InputError(f"{file}: has no pairs below its header")
        for place, pair in table.pairs():
            for name, cell in zip(_PAIR, pair, strict=True):
                if not cell:
                    raise InputError(f"{place}: {name} is empty; fill it in, or remove the row")
        for place, cells in [(f"{file}, header", table.header), *table.rows]:
            if not all(map(is_text, cells)):
                raise InputError(f"{place}: holds a NUL or half of a character; fix it")
        return table

    def pairs(self) -> Iterator[tuple[str, list[str]]]:
        places = [list(map(column_name, self.header)).index(name) for name in _PAIR]
        return ((place, [cells[at].strip() for at in places]) for place, cells in self.rows)

    def write(self, file: Path, chances: Sequence[float]) -> None:
        def shown(cells: list[str]) -> list[str]:
            return [
                f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell.strip()) else cell
                for cell in cells
            ]

        with atomic_file(file) as partial, partial.open("w", encoding="utf-8", newline="") as stream:
            delimiter = "\t" if file.suffix.lower() == ".tsv" else ","
            plain = csv.writer(stream, delimiter=delimiter)
            quoting = csv.writer(stream, delimiter=delimiter, quoting=csv.QUOTE_ALL)
            rows = [self.header, *(cells for _, cells in self.rows)]
            for cells, added in zip(rows, [P_LINKED, *chances], strict=True):
                # A spreadsheet may also split at a semicolon, unless that stands within quotes.
                writer = quoting if any(";" in cell for cell in cells) else plain
                writer.writerow([*shown(cells), added])


def _read(stream: Stream) -> tuple[list[str], _Rows]:
    if stream.head.startswith(b"PAR1"):
        try:
            records = pq.read_table(io.BytesIO(stream.file.read())).to_pylist()
        except (pa.ArrowException, OSError, UnicodeDecodeError):
            raise InputError(f"{stream.name}: damaged or cut Parquet; write it again") from None
        return _from_records([(f"{stream.name}, row {at}", each) for at, each in enumerate(records, 1)])
    if stream.start.startswith((b"{", b"[")):
        return _from_records(list(read_json_records(stream.path)))
    content = stream.file.read()

    def read(**options: Any) -> Table:
        return Table(io.BytesIO(content), stream.name, _is_header, **options)

    table = read(spelling=str.strip)
    if table.header is None:
        return next((cells for _, cells in table.first_rows()), []), []
    # The spaces round a cell are the user's too. They are kept wherever that reads the row in the same way.
    untrimmed = read(trim=False, spelling=str, on_fault=lambda place, cause: None)
    as_typed = dict(untrimmed.rows())

    def with_spaces(cells: list[str], typed: list[str] | None) -> list[str]:
        return typed if typed and [cell.strip() for cell in typed] == cells else cells

    rows = [(table.place(line), with_spaces(cells, as_typed.get(line))) for line, cells in table.rows()]
    return with_spaces(table.header, untrimmed.header), rows


def _is_header(names: list[str]) -> bool:
    return set(_PAIR) <= set(map(column_name, names))


def _from_records(records: list[tuple[str, Any]]) -> tuple[list[str], _Rows]:
    def cell(value: Any) -> str:
        if isinstance(value, list | dict | bool):
            return json.dumps(value, default=str, ensure_ascii=False)
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        return "" if value is None else str(value)

    for place, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{place}: is not an object with first and second")
    header = list(dict.fromkeys(key for _, record in records for key in record))
    return header, [(place, [cell(record.get(key)) for key in header]) for place, record in records]
