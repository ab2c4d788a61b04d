"""Reads a Parquet file in batches whose size is known before the memory is taken."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cite_megatron.errors import InputError, one_line
from cite_megatron.tables.streams import Stream, TooInflated, inflation_limit

PYTHON_ROWS = 1024
NOT_UTF8 = "text that is not UTF-8; write the file again"

_PROBE_ROWS = 1024
_BATCH_BYTES = 64 << 20


@contextmanager
def open_parquet(stream: Stream) -> Iterator["BoundedFile"]:
    """Arrow's errors within the block become one that names the file."""
    with stream.path.open("rb") as stored:
        if stored.read(4) != b"PAR1":
            raise InputError(
                f"{stream.name}: Parquet cannot be read inside an archive or gzip; unpack it first"
            )
    try:
        yield BoundedFile(stream)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{stream.name}: cannot be read as Parquet ({one_line(error)}); write it again"
        ) from None


def parquet_rows(stream: Stream, only: str | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    with open_parquet(stream) as file:
        batches = file.batches({only} if only in file.names else set(file.names), PYTHON_ROWS)
        for number, row in enumerate((row for batch in batches for row in python_rows(batch)), 1):
            if row is None:
                raise InputError(f"{stream.name}, row {number}: {NOT_UTF8}")
            yield f"{stream.name}, row {number}", row


def python_rows(rows: pa.RecordBatch) -> Iterator[dict[str, Any] | None]:
    """None for a row that cannot be decoded."""
    for start in range(0, len(rows), PYTHON_ROWS):
        piece = rows.slice(start, PYTHON_ROWS)
        try:
            yield from piece.to_pylist(maps_as_pydicts="lossy")
        except UnicodeDecodeError:
            for at in range(len(piece)):
                yield from python_rows(piece.slice(at, 1)) if len(piece) > 1 else [None]


class BoundedFile:
    """One long value in a column's dictionary may stand in any number of rows, at no cost in the file."""

    def __init__(self, stream: Stream):
        self._stream, self._metadata = stream, pq.read_metadata(stream.path)
        self._plain = self._opened([])
        self._allowed_bytes = inflation_limit(stream.path)
        self.names: list[str] = self._plain.schema_arrow.names

    def batches(self, names: set[str], most_rows: int) -> Iterator[pa.RecordBatch]:
        leaves = [at for at, path in enumerate(self._plain.reader.column_paths) if path[0] in names]
        groups = [self._metadata.row_group(at) for at in range(self._metadata.num_row_groups)]
        chunks = (group.column(leaf) for group in groups for leaf in leaves)
        if sum(max(each.total_uncompressed_size, each.num_values) for each in chunks) > self._allowed_bytes:
            raise TooInflated(self._stream.name)
        texts = [leaf for leaf in leaves if self._metadata.schema.column(leaf).physical_type == "BYTE_ARRAY"]
        dictionaries = self._opened(texts)
        for number, group in enumerate(groups):
            most_bytes = {
                leaf: self._most_bytes(dictionaries, number, leaf, leaf in texts) for leaf in leaves
            }
            batch_rows = _BATCH_BYTES * group.num_rows // max(sum(most_bytes.values()), 1)
            # One row of a list may hold all of the column, so such a list is measured while still coded. That
            # is slow, since every batch then carries all the values so far.
            lists = [leaf for leaf in texts if self._metadata.schema.column(leaf).max_repetition_level]
            coded = [leaf for leaf in lists if most_bytes[leaf] > self._allowed_bytes]
            file = self._opened(coded) if coded else self._plain
            for rows in self._read(file, number, leaves, min(max(batch_rows, 1), most_rows)):
                self._allowed_bytes -= sum(map(_decoded_bytes, rows.columns))
                if self._allowed_bytes < 0:
                    raise TooInflated(self._stream.name)
                yield rows

    def _most_bytes(self, dictionaries: pq.ParquetFile, group: int, leaf: int, is_text: bool) -> int:
        """The most that a column of a row group may decode to."""
        chunk = self._metadata.row_group(group).column(leaf)
        longest = 8
        if "DELTA_BYTE_ARRAY" in chunk.encodings:  # each value may repeat the one before
            longest = min(chunk.total_uncompressed_size, 1 << 16)
        elif is_text and chunk.has_dictionary_page:
            # The first batch that has a value comes with the whole dictionary.
            batches = self._read(dictionaries, group, [leaf], _PROBE_ROWS)
            coded = (
                values.dictionary
                for rows in batches
                for values in _leaves(rows.column(0))
                if _is_coded(values)
            )
            longest += next((pc.max(pc.binary_length(each)).as_py() for each in coded if len(each)), 0)
        return chunk.total_uncompressed_size + chunk.num_values * longest

    def _opened(self, coded: list[int]) -> pq.ParquetFile:
        return pq.ParquetFile(
            self._stream.path,
            metadata=self._metadata,
            read_dictionary=coded,
            buffer_size=1 << 20,  # or else a column of a row group is read at once
            pre_buffer=False,
            arrow_extensions_enabled=False,  # some have unpickled their metadata
        )

    @staticmethod
    def _read(file: pq.ParquetFile, group: int, leaves: list[int], rows: int) -> Iterator[pa.RecordBatch]:
        return file.reader.iter_batches(rows, [group], column_indices=leaves, use_threads=False)


def _leaves(values: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_struct(values.type):
        for field in values.flatten():
            yield from _leaves(field)
    elif pa.types.is_nested(values.type):
        yield from _leaves(values.values)
    else:
        yield values


def _is_coded(values: pa.Array) -> bool:
    return pa.types.is_dictionary(values.type)


def _decoded_bytes(column: pa.Array) -> int:
    return sum(
        len(values) + (pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0)
        if _is_coded(values)
        else values.nbytes
        for values in _leaves(column)
    )
