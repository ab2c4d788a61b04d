"""Writes the Parquet files of a corpus, and reads them back only if their checksums hold."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cite_megatron.corpus.text_index import INDEXED, with_text_index
from cite_megatron.errors import DamagedError
from cite_megatron.folders.digests import checksum_of, new_checksum
from cite_megatron.folders.files import naming

OFFSETS, TARGETS, KEYS = "graph/offsets.i64", "graph/targets.u32", "graph/keys.u64"

_GATHERED_BYTES = 64 << 20
_ROW_GROUP_PAPERS = 256  # a few papers can be fetched without inflating a whole shard


def damaged(path: Path) -> DamagedError:
    return DamagedError(f"{path}: missing or damaged; run ingest again with the corpus's inputs")


def gathered(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, in tables that are worth a file each."""
    waiting: list[pa.Table] = []
    size = 0
    for table in tables:
        waiting.append(table)
        size += table.nbytes
        if size >= _GATHERED_BYTES:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def write_papers(papers: pa.Table, path: Path) -> str:
    lists = [f"{field.name}.list.element" for field in papers.schema if pa.types.is_list(field.type)]
    others = [field.name for field in papers.schema if not pa.types.is_list(field.type)]
    codecs = {name: "none" if name in INDEXED else "zstd" for name in (*others, *lists)}
    options = {"row_group_size": _ROW_GROUP_PAPERS, "use_dictionary": lists, "write_page_checksum": True}
    papers = papers.combine_chunks()
    return _write(path, *with_text_index(_parquet(papers, compression=codecs, **options), papers))


def write_table(table: pa.Table, path: Path, **options: Any) -> str:
    """Returns the checksum. The bytes depend on the rows alone, not on how the table was put together."""
    return _write(path, _parquet(table.combine_chunks(), **options))


def _parquet(table: pa.Table, **options: Any) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, **options}
    pq.write_table(table, sink, store_schema=False, **options)
    return sink.getvalue()


def _write(path: Path, *pieces: Any) -> str:
    digest = new_checksum()
    with naming(path), path.open("wb") as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
    return digest.hexdigest()


def open_checked(path: Path, expected_checksum: str) -> pq.ParquetFile:
    content = path.read_bytes() if path.is_file() else b""
    if checksum_of(content) != expected_checksum:
        raise damaged(path)
    return pq.ParquetFile(pa.BufferReader(content))
