"""A part is what one input file held, kept so that the file need never be read again.

It is a folder under CORPUS/parts, named by what decides it (origin.py), and its index is written last. Each
batch is a chunk: the papers that would be usable, and beside them small tables of records and ids, which are
all that deciding between records and building the graph need.
"""

import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cite_megatron.corpus import files
from cite_megatron.corpus.batches import ONLY_ADDS, PAPER_SCHEMA, SAMPLE_EDGES, Batch, SampleEdge, Source
from cite_megatron.corpus.ids import (
    KIND_NAMES,
    OTHER_KIND,
    PMID_KIND,
    Keys,
    id_keys,
    ids_of_keys,
    ids_of_kind,
    is_hashed,
    kinds_of,
)
from cite_megatron.corpus.merge.identity import first_places, standing
from cite_megatron.folders.digests import checksum, checksum_of
from cite_megatron.folders.ownership import move_files, remove_files

PARTS = "parts"
# What a partial record may give to a paper that lacks it.
FIELDS = [name for name in PAPER_SCHEMA.names if name not in ("id", "text")]
RECORD_COLUMNS = {
    "key": np.uint64,
    "kind": np.uint8,
    "source": np.uint8,
    "lacks": np.uint8,
    "version": np.uint16,
    "year": np.int16,
    **dict.fromkeys(("abstract", "retracted", "deletion"), np.bool_),
}

_INDEX = "index"  # a line of JSON, then its checksum
_FORMAT_VERSION = 3
_NAME = re.compile("[0-9a-f]{32}")
# Keys are hashes or nearly in order, and compressing them gains little.
_PACKED: dict[str, Any] = {"compression": "none", "column_encoding": "DELTA_BINARY_PACKED"}


@dataclass(frozen=True)
class Chunk:
    """The tables of one batch: some of `records`, `papers`, `ids`, `fields`, `passages`, `edges`,
    `deletions` and `skipped`. In `ids`, `fields` and `passages`, `record` is a row of `records`."""

    stem: Path
    checksums: dict[str, str]

    @property
    def part(self) -> str:
        return self.stem.parent.name

    def has(self, table: str) -> bool:
        return table in self.checksums

    def path(self, table: str) -> Path:
        return self.stem.with_suffix(f".{table}.parquet")

    def read(self, table: str, columns: list[str] | None = None) -> pa.Table:
        return files.open_checked(self.path(table), self.checksums[table]).read(columns, use_threads=False)

    def records(self) -> dict[str, NDArray[Any]]:
        """RECORD_COLUMNS. An unknown year is 0. `papers` holds those with an abstract and no retraction."""
        table = self.read("records", [*RECORD_COLUMNS, "status"])
        found = {name: table[name].to_numpy() for name in table.column_names if name != "year"}
        if "status" in found:
            found = _from_status(found.pop("status"), found, is_full_text=self.has("passages"))
        return found | {"year": table["year"].fill_null(0).to_numpy()}

    def own_ids(self, rows: NDArray[np.integer]) -> pa.Array:
        """Those of these records. They are stored only if their keys do not spell them."""
        table = self.read("records", ["id", "key"]).take(rows)
        if "id" in table.column_names:
            return table["id"].combine_chunks()
        return ids_of_keys(table["key"].to_numpy())


@dataclass(frozen=True)
class Part:
    name: str
    chunks: list[Chunk]
    dropped_records: dict[str, int]
    dropped_references: dict[str, int]
    record_examples: dict[str, str] = field(default_factory=dict)
    reference_examples: dict[str, str] = field(default_factory=dict)
    sample_edges: list[SampleEdge] = field(default_factory=list)
    id_column: str = ""
    format_version: int = 1
    # Not stored: the input's path, which files there it stands for, and whether the corpus held it before.
    path: str = ""
    label: str = ""
    is_earlier: bool = False

    @property
    def has_sources(self) -> bool:
        return self.format_version > 2

    @property
    def has_bad_records(self) -> bool:
        return bool(self.dropped_records.get("bad") or self.dropped_references.get("bad"))


def load_part(folder: Path) -> Part | None:
    """None unless the part is there and every byte of it is as it was written."""
    part = _indexed_part(folder)
    try:
        return part if part and all(checksum(path) == each for path, each in _tables(part).items()) else None
    except FileNotFoundError:
        return None


def write_part(
    folder: Path, batches: Iterable[Batch], keep_retracted: bool, scratch: Path | None = None, path: str = ""
) -> Part:
    """The part is put together in `scratch`, or beside `folder`. `path`, the input's, is not stored in it."""
    # Two workers may write one part at once: for two copies of a file, or when Dask takes one for lost.
    partial = Path(tempfile.mkdtemp(dir=scratch or folder.parent, prefix=".")) / folder.name
    try:
        partial.mkdir()
        index = json.dumps(_write_chunks(partial, batches, keep_retracted, path), sort_keys=True).encode()
        (partial / _INDEX).write_bytes(index + b"\n" + checksum_of(index).encode())
        folder.parent.mkdir(exist_ok=True)
        try:
            partial.rename(folder)
        except OSError:  # it is there already, sound or damaged
            move_files(partial, folder, sorted(file.name for file in partial.iterdir()))
        return _part(folder, index)
    finally:
        shutil.rmtree(partial.parent, ignore_errors=True)


def remove_parts(parts: Path, but: Collection[str]) -> None:
    """Removes only the files that a sound index lists, and then the index."""
    for folder in parts.iterdir():
        if folder.name not in but and _NAME.fullmatch(folder.name) and (part := _indexed_part(folder)):
            remove_files(parts, [f"{part.name}/{path.name}" for path in _tables(part)])
            remove_files(parts, [f"{part.name}/{_INDEX}"])


def _tables(part: Part) -> dict[Path, str]:
    return {chunk.path(table): each for chunk in part.chunks for table, each in chunk.checksums.items()}


def _indexed_part(folder: Path) -> Part | None:
    if not (folder / _INDEX).is_file():
        return None
    index, _, expected = (folder / _INDEX).read_bytes().rpartition(b"\n")
    return _part(folder, index) if checksum_of(index).encode() == expected else None


def _part(folder: Path, index: bytes) -> Part:
    stored = json.loads(index)
    if isinstance(stored, list):  # version 1
        stored = dict(zip(("chunks", "dropped_records", "dropped_references"), stored, strict=True))
    chunks = [Chunk(folder / f"{number:05}", each) for number, each in enumerate(stored.pop("chunks"))]
    return Part(folder.name, chunks, **stored)


def _from_status(status: NDArray[np.uint8], found: dict[str, Any], is_full_text: bool) -> dict[str, Any]:
    """Versions 1 and 2 stored one status and no source, which the kind of id has to stand in for."""
    is_paper, _, retracted, deletion, _, partial = (status == each for each in range(6))
    kinds = found["kind"] if "kind" in found else kinds_of(found["key"])
    is_s2 = np.isin(kinds, [KIND_NAMES.index("s2_corpus"), KIND_NAMES.index("s2_paper")])
    signs = {
        Source.S2ORC: is_s2 & is_full_text,
        Source.PMC: np.full(len(kinds), is_full_text),
        Source.PUBMED: (found["version"] > 0) | deletion,
        Source.OPENALEX: kinds == KIND_NAMES.index("openalex"),
        Source.SEMANTIC_SCHOLAR: is_s2,
        Source.LINKS: partial,
    }
    sources = np.select(list(signs.values()), list(signs), Source.TABLE).astype(np.uint8)
    kinds = np.where((sources == Source.TABLE) & (kinds == PMID_KIND), np.uint8(OTHER_KIND), kinds)
    flags = {"abstract": is_paper | retracted, "deletion": deletion, "lacks": partial * np.uint8(ONLY_ADDS)}
    return {"retracted": retracted, **found, **flags, "kind": kinds, "source": sources}


def _write_chunks(folder: Path, batches: Iterable[Batch], keep_retracted: bool, path: str) -> dict[str, Any]:
    """Returns the index."""
    chunks: list[dict[str, str]] = []
    dropped: dict[str, Counter[str]] = {"dropped_records": Counter(), "dropped_references": Counter()}
    examples: dict[str, dict[str, str]] = {"record_examples": {}, "reference_examples": {}}
    samples: list[SampleEdge] = []
    id_column = ""
    for batch in batches:
        id_column = id_column or batch.id_column
        chunk = Chunk(folder / f"{len(chunks):05}", {})
        if checksums := _write_chunk(chunk, batch, keep_retracted, path):
            chunks.append(checksums)
        for name, counts in dropped.items():
            counts += getattr(batch, name)
        for name, found in examples.items():
            for cause, example in getattr(batch, name).items():
                found.setdefault(cause, example.removeprefix(path).lstrip(":,/ "))
        samples += batch.sample_edges
    samples = samples[:: len(samples) // (4 * SAMPLE_EDGES) + 1]
    index = {"format_version": _FORMAT_VERSION, "chunks": chunks, "sample_edges": samples}
    return index | {"id_column": id_column} | dropped | examples


def _write_chunk(chunk: Chunk, batch: Batch, keep_retracted: bool, path: str) -> dict[str, str]:
    tables = {} if batch.records is None else _record_tables(batch.records, keep_retracted)
    tables |= {"passages": batch.passages, "edges": batch.edges}
    if batch.deletions is not None:
        tables["deletions"] = pa.table({"key": batch.deletions})
    if batch.skipped:
        faults = [each.removeprefix(path) if each.startswith(path) else f": {each}" for each in batch.skipped]
        tables["skipped"] = pa.table({"fault": faults})
    checksums = {}
    for name, table in tables.items():
        if name == "papers":
            checksums[name] = files.write_papers(table, chunk.path(name))
        elif table is not None:
            is_packed = name == "edges" and not any(map(pa.types.is_list, table.schema.types))
            checksums[name] = files.write_table(table, chunk.path(name), **(_PACKED if is_packed else {}))
    return checksums


def _record_tables(records: pa.Table, keep_retracted: bool) -> dict[str, pa.Table | None]:
    ids = records["id"].combine_chunks()
    keys = id_keys(ids)
    is_pubmed = "source" not in records.column_names
    sources = np.full(len(ids), Source.PUBMED, np.uint8) if is_pubmed else records["source"].to_numpy()
    lacks = np.zeros(len(ids), np.uint8) if is_pubmed else records["lacks"].to_numpy()
    retracted = records["retracted"].to_numpy() & (not keep_retracted)
    # What falls within one chunk falls in the whole corpus, and leaving it out spares rewriting the chunk.
    abstract = pc.binary_length(records["text"]).to_numpy() > 0
    abstract &= standing(first_places(keys), sources, records["version"].to_numpy(), lacks)
    kinds = kinds_of(keys, ids)
    is_pmid = sources <= Source.MEDLINE
    if "pmid" in records.column_names:
        is_pmid |= pc.equal(ids_of_kind("pmid", records["pmid"].combine_chunks()), ids).to_numpy(False)
    kinds[(kinds == PMID_KIND) & ~is_pmid] = OTHER_KIND
    summary = {name: records[name] for name in ("version", "year", "references", "deletion")}
    summary |= {"key": keys, "kind": kinds, "source": sources}
    summary |= {"abstract": abstract, "retracted": retracted, "lacks": lacks}
    return {
        "records": pa.table(summary | ({"id": ids} if is_hashed(keys).any() else {})),
        "papers": records.select(PAPER_SCHEMA.names).filter(abstract & ~retracted),
        "ids": _other_ids(records, keys),
        "fields": _given_fields(records, lacks != 0) if lacks.any() else None,
    }


def _other_ids(records: pa.Table, own_keys: Keys) -> pa.Table | None:
    tables = []
    for number, kind in enumerate(KIND_NAMES):
        if kind in records.column_names:
            rows = np.flatnonzero(pc.binary_length(records[kind]).fill_null(0).to_numpy()).astype(np.uint32)
            ids = ids_of_kind(kind, records[kind].take(rows).combine_chunks())
            keys = id_keys(ids)
            table = {"record": rows, "kind": np.full(len(rows), number, np.uint8), "key": keys, "id": ids}
            tables.append(pa.table(table).filter((keys != 0) & (keys != own_keys[rows])))
    return pa.concat_tables(tables) if any(map(len, tables)) else None


def _given_fields(records: pa.Table, partial: NDArray[np.bool_]) -> pa.Table | None:
    rows = np.flatnonzero(partial & np.any([is_given(records[name]) for name in FIELDS], axis=0))
    return records.select(FIELDS).take(rows).append_column("record", [rows]) if len(rows) else None


def is_given(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    """Whether each value of one of FIELDS says anything."""
    if pa.types.is_integer(column.type):
        return column.is_valid().to_numpy()
    lengths = pc.list_value_length(column) if pa.types.is_list(column.type) else pc.binary_length(column)
    return lengths.to_numpy() > 0
