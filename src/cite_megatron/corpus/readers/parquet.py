"""Reads the rows of a Parquet file."""

from collections.abc import Iterator

import pyarrow as pa

from cite_megatron.corpus.batches import Batch
from cite_megatron.corpus.readers.cells import BadValue
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading
from cite_megatron.corpus.readers.sources.layouts import find_layout, unknown_columns, warn_of_unused_names
from cite_megatron.tables.delimited import are_plain_ids
from cite_megatron.tables.parquet import NOT_UTF8, PYTHON_ROWS, BoundedFile, open_parquet, python_rows
from cite_megatron.tables.streams import Stream

_BULK_ROWS = 1 << 20


def recognises(head: bytes) -> bool:
    return head.startswith(b"PAR1")


def read(stream: Stream, reading: Reading) -> Iterator[Batch]:
    with open_parquet(stream) as file:
        yield from _batches(file, stream, reading)


def _batches(file: BoundedFile, stream: Stream, reading: Reading) -> Iterator[Batch]:
    layout = find_layout(Columns(file.names, reading.options, nested=True))
    if layout is None:
        raise unknown_columns(stream.name, file.names, reading.options)
    warn_of_unused_names(stream.name, file.names, layout, reading.options)
    done = 0
    for rows in file.batches(set(layout.columns.values()), _BULK_ROWS if layout.bulk else PYTHON_ROWS):
        if layout.bulk and not reading.options.id_prefix and (ids := _plain_ids(rows, layout)):
            yield layout.bulk(ids)
        else:
            for number, row in enumerate(python_rows(rows), done + 1):
                try:
                    if row is None:
                        raise BadValue(NOT_UTF8)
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
