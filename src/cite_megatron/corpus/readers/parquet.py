"""Reads the rows of a Parquet file."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from cite_megatron.corpus.batches import Batch
from cite_megatron.corpus.readers.cells import BadValue
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading
from cite_megatron.corpus.readers.sources.layouts import find_layout, unknown_columns, warn_of_unused_names
from cite_megatron.errors import InputError
from cite_megatron.tables.delimited import are_plain_ids
from cite_megatron.tables.parquet import BoundedFile
from cite_megatron.tables.streams import Stream

_PYTHON_ROWS, _BULK_ROWS = 1024, 1 << 20


def recognises(head: bytes) -> bool:
    return head.startswith(b"PAR1")


def read(stream: Stream, reading: Reading) -> Iterator[Batch]:
    with stream.path.open("rb") as stored:
        if not recognises(stored.read(4)):
            raise InputError(
                f"{stream.name}: Parquet cannot be read inside an archive or gzip; unpack it first"
            )
    try:
        yield from _batches(stream, reading)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{stream.name}: cannot be read as Parquet ({cause}); write it again") from None


def _batches(stream: Stream, reading: Reading) -> Iterator[Batch]:
    file = BoundedFile(stream)
    layout = find_layout(Columns(file.names, reading.options, nested=True))
    if layout is None:
        raise unknown_columns(stream.name, file.names, reading.options)
    warn_of_unused_names(stream.name, file.names, layout, reading.options)
    done = 0
    for rows in file.batches(set(layout.columns.values()), _BULK_ROWS if layout.bulk else _PYTHON_ROWS):
        if layout.bulk and not reading.options.id_prefix and (ids := _plain_ids(rows, layout)):
            yield layout.bulk(ids)
        else:
            for number, row in enumerate(_python_rows(rows), done + 1):
                try:
                    if row is None:
                        raise BadValue("text that is not UTF-8; write the file again")
                    reading.add_row(layout, {field: row[column] for field, column in layout.columns.items()})
                except BadValue as error:
                    reading.bad_value(f"{stream.name}, row {number}", error, layout)
            yield from reading.take(only_if_full=True)
        done += len(rows)


def _plain_ids(rows: pa.RecordBatch, layout: Layout) -> list[pa.Array] | None:
    columns = [rows[column] for column in layout.columns.values()]
    try:
        whole = [ids.cast(pa.int64()) if pa.types.is_floating(ids.type) else ids for ids in columns]
        strings = [ids.cast(pa.string()) for ids in whole]
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return strings if all(map(are_plain_ids, strings)) else None


def _python_rows(rows: pa.RecordBatch) -> Iterator[dict[str, Any] | None]:
    """None for a row that cannot be decoded."""
    for start in range(0, len(rows), _PYTHON_ROWS):
        piece = rows.slice(start, _PYTHON_ROWS)
        try:
            yield from piece.to_pylist(maps_as_pydicts="lossy")
        except UnicodeDecodeError:
            for at in range(len(piece)):
                yield from _python_rows(piece.slice(at, 1)) if len(piece) > 1 else [None]
