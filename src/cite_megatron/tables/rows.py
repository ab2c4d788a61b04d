"""Any table or JSON file as rows, each with its place. The format and the compression are told by content."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from cite_megatron.errors import InputError
from cite_megatron.tables.delimited import Table
from cite_megatron.tables.json_values import json_place, json_values
from cite_megatron.tables.parquet import parquet_rows
from cite_megatron.tables.streams import Stream, open_streams

Row = tuple[str, dict[str, Any]]  # where it stands, for messages, and its values by name
IsHeader = Callable[[list[str]], bool]


def rows(path: Path, is_header: IsHeader = any, only: str | None = None) -> Iterator[Row]:
    """The rows of a file, or of each file in an archive, under the names that the file gives its columns.

    In delimited text, the header is the first row that `is_header` accepts, or else the first of all, so
    that the caller can say which columns it found. Of Parquet, the column `only` alone is read if it exists.
    """
    with closing(open_streams(path)) as streams:
        for stream in streams:
            yield from stream_rows(stream, is_header, only)


def stream_rows(stream: Stream, is_header: IsHeader = any, only: str | None = None) -> Iterator[Row]:
    if (format := format_of(stream)) == "parquet":
        return parquet_rows(stream, only)
    return _json_rows(stream) if format == "json" else _delimited_rows(stream, is_header)


def format_of(stream: Stream) -> Literal["parquet", "json", "delimited"]:
    if stream.head.startswith(b"PAR1"):
        return "parquet"
    return "json" if stream.start.startswith((b"{", b"[")) else "delimited"


def _json_rows(stream: Stream) -> Iterator[Row]:
    for line, number, value in json_values(stream):
        place = json_place(stream, line, number)
        if not isinstance(value, dict):
            raise InputError(f"{place}: is not a JSON object; give one object for each row")
        yield place, value


def _delimited_rows(stream: Stream, is_header: IsHeader) -> Iterator[Row]:
    table = Table(stream.file, stream.name, is_header, spelling=str.strip)
    if table.header is None and (first := table.first_rows()):
        table.start_at(first[0][0] + 1, first[0][1])
    header = table.header or []
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{stream.name}: two columns are named {twice[0][:60]!r}; rename one")
    for line, cells in table.rows():
        yield table.place(line), dict(zip(header, cells, strict=True))
