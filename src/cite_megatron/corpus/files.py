"""Writes the Parquet files of a corpus, and reads them back only if their checksums hold.

Any few papers' texts can be copied out of a shard with no row group decoded or inflated. The indexed columns
are stored uncompressed. Between the last row group and the footer, where no Parquet reader looks, lies an
entry for each of their values: its place in the file, its size and its checksum.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cite_megatron._native.text_index import ENTRY, copy_texts, index_texts
from cite_megatron.errors import DamagedError
from cite_megatron.folders.digests import checksum_of, new_checksum
from cite_megatron.folders.files import naming

OFFSETS, TARGETS, KEYS = "graph/offsets.i64", "graph/targets.u32", "graph/keys.u64"

_GATHERED_BYTES = 64 << 20
_ROW_GROUP_PAPERS = 256  # a few papers can be fetched without inflating a whole shard

INDEXED = ("id", "text", "title")
_MARK = b"CMTEXT01"  # follows the entries; the shards of release 0.1 have none
_TAIL_BYTES = 8  # a Parquet file ends with its footer's size, and "PAR1"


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


def open_checked(path: Path, expected_checksum: str) -> pq.ParquetFile:
    content = path.read_bytes() if path.is_file() else b""
    if checksum_of(content) != expected_checksum:
        raise damaged(path)
    return pq.ParquetFile(pa.BufferReader(content))


def with_text_index(content: pa.Buffer, papers: pa.Table) -> list[Any]:
    """The pieces of a file: `content`, which is `papers` in Parquet, with the index put in."""
    file, layout = np.frombuffer(content, np.uint8), pq.read_metadata(pa.BufferReader(content))
    paths = [layout.schema.column(number).path for number in range(layout.num_columns)]
    entries = []
    for name in INDEXED if len(papers) else ():
        texts, row = papers[name].chunk(0), 0
        offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)
        data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
        for group in map(layout.row_group, range(layout.num_row_groups)):
            first = group.column(paths.index(name)).data_page_offset
            entries.append(index_texts(file, first, offsets[row : row + group.num_rows + 1], data))
            row += group.num_rows
    footer = _footer_start(file)
    padding = bytes(-footer % ENTRY.itemsize)
    return [file[:footer], padding, *(each.view(np.uint8) for each in entries), _MARK, file[footer:]]


def copy_indexed(path: Path, papers: int, rows: NDArray[np.int64], columns: Sequence[str]) -> pa.Table | None:
    """None if the file or a column has no index. Raises ValueError if a text is damaged."""
    if not set(columns) <= set(INDEXED):
        return None
    file, index = _mapped(path, papers)
    if index is None:
        return None
    return pa.table({name: _copied(file, index[INDEXED.index(name)].take(rows)) for name in columns})


def abstract_keys(path: Path, papers: int, rows: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Each abstract's size and checksum as one number, with no text read. 0 if the file has no index."""
    _, index = _mapped(path, papers)
    if index is None:
        return np.zeros(len(rows), np.uint64)
    entries = index[INDEXED.index("text")].take(rows)
    return entries["size"].astype(np.uint64) << 32 | entries["checksum"]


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


def _mapped(path: Path, papers: int) -> tuple[NDArray[np.uint8], NDArray[Any] | None]:
    """The file, and its index if it has one."""
    with pa.memory_map(str(path)) as mapped:
        file = np.frombuffer(mapped.read_buffer(), np.uint8)
    end = _footer_start(file) - len(_MARK)
    if file[end : end + len(_MARK)].tobytes() != _MARK:
        return file, None
    count = len(INDEXED) * papers
    return file, np.frombuffer(file, ENTRY, count, end - count * ENTRY.itemsize).reshape(len(INDEXED), papers)


def _copied(file: NDArray[np.uint8], entries: NDArray[Any]) -> pa.Array:
    offsets = np.concatenate([[0], entries["size"].cumsum(dtype=np.int64)])
    if offsets[-1] > len(file):
        raise ValueError("the texts are larger than their file")
    data = pa.allocate_buffer(int(offsets[-1]))
    if not copy_texts(file, entries, np.frombuffer(data, np.uint8)):
        raise ValueError("a text fails its checksum")
    return pa.StringArray.from_buffers(len(entries), pa.py_buffer(offsets.astype(np.int32)), data)


def _footer_start(file: NDArray[np.uint8]) -> int:
    return len(file) - _TAIL_BYTES - int.from_bytes(file[-_TAIL_BYTES:-4].tobytes(), "little")
