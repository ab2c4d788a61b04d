"""Opens a corpus folder. Papers are nodes 0 to papers - 1, in the order of the shards' rows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from cite_megatron._native.graph import ABSENT, IdIndex
from cite_megatron.corpus import files
from cite_megatron.corpus.batches import PAPER_SCHEMA
from cite_megatron.corpus.files import KEYS, OFFSETS, TARGETS, copy_indexed
from cite_megatron.corpus.ids import clean_ids, id_keys, is_of_kind
from cite_megatron.folders.digests import checksum
from cite_megatron.folders.results import read_sealed

_PASSAGE_SCHEMA = pa.schema({"citing": pa.uint32(), "cited": pa.uint32(), "text": pa.string()})


@dataclass(frozen=True)
class Shard:
    """One Parquet file of papers. `checksum` is that of its bytes, so it changes when a paper in it does."""

    path: Path
    first_node: int
    papers: int
    checksum: str

    def read(self, columns: Sequence[str]) -> pa.Table:
        return files.open_checked(self.path, self.checksum).read(list(columns), use_threads=False)

    def take(self, rows: NDArray[np.int64], columns: Sequence[str]) -> pa.Table:
        """Reads only the texts or the row groups that it needs, trusting their own checksums."""
        try:
            if (texts := copy_indexed(self.path, self.papers, rows, columns)) is not None:
                return texts
            with pq.ParquetFile(self.path, page_checksum_verification=True) as file:
                group_rows = max(1, file.metadata.row_group(0).num_rows)
                groups, places = np.unique(rows // group_rows, return_inverse=True)
                table = file.read_row_groups(groups.tolist(), list(columns), use_threads=False)
            table = table.select(list(columns))
            table.validate(full=True)
            if table.schema != PAPER_SCHEMA.empty_table().select(list(columns)).schema:
                raise files.damaged(self.path)  # the footer has no checksum
            return table.take(places * group_rows + rows % group_rows)
        except (OSError, ValueError, LookupError, pa.ArrowNotImplementedError, pa.ArrowTypeError):
            raise files.damaged(self.path) from None


@dataclass(frozen=True)
class Resolved:
    nodes: NDArray[np.int64]  # for each id, its paper, or -1 if it has none or two papers claim it
    matched: NDArray[np.bool_]  # for each id, whether any paper claims it
    papers: NDArray[np.int64]  # all that claim any of the ids, in order; these are the ones to exclude


class Corpus:
    """Opening reads the manifest and maps the graph; `verify` reads the graph."""

    def __init__(self, path: Path, manifest: dict[str, Any]):
        self.path, self.manifest = path, manifest
        self.fingerprint: str = manifest["fingerprint"]
        self.papers: int = manifest["papers"]
        self.edges: int = manifest["edges"]
        starts = itertools.accumulate((shard["rows"] for shard in manifest["shards"]), initial=0)
        self.shards = [
            Shard(path / shard["file"], start, shard["rows"], shard["checksum"])
            for shard, start in zip(manifest["shards"], starts, strict=False)
        ]
        self.offsets: NDArray[np.int64] = _map(path / OFFSETS, np.int64, self.papers + 1)
        self.targets: NDArray[np.uint32] = _map(path / TARGETS, np.uint32, self.edges)
        self.keys: NDArray[np.uint64] = _map(path / KEYS, np.uint64, self.papers)

    @classmethod
    def open(cls, path: str | Path) -> "Corpus":
        return cls(Path(path).absolute(), checked_manifest(Path(path)))

    def verify(self, everything: bool = False) -> None:
        """Checks the graph's checksums. Those of Parquet files are checked whenever they are read."""
        expected = dict(self.manifest["graph"])
        for key in ("shards", "passage_files", "id_files") if everything else ():
            expected |= {table["file"]: table["checksum"] for table in self.manifest.get(key, ())}
        for name, wanted in expected.items():
            if not (self.path / name).is_file() or checksum(self.path / name) != wanted:
                raise files.damaged(self.path / name)

    def resolve(self, ids: Sequence[str] | pa.Array) -> Resolved:
        """Looks up ids of any kind and spelling. It passes over all the corpus's, so ask for many at once."""
        written = ids if isinstance(ids, pa.Array) else pa.array(ids, pa.string())
        written, clean = pc.ascii_lower(pc.fill_null(written, "")), clean_ids(written)
        # Earlier releases kept the stop or slash at the end of a DOI, so a DOI is tried as written first.
        keys = np.append(id_keys(pc.if_else(is_of_kind("doi", written), written, clean)), id_keys(clean))
        asked = IdIndex(keys)
        nodes, matched, papers = np.full(len(keys), -1, np.int64), np.zeros(len(keys), bool), []
        for stored, owners, links in self._claims():
            places = asked.find(stored)
            found = np.flatnonzero(places != ABSENT)
            papers.append(found if owners is None else owners[found])
            linking = slice(None) if links is None else links[found]
            matched[places[found]] = True
            nodes[places[found][linking]] = papers[-1][linking]
        as_written, first = np.split(asked.find(keys), 2)
        first = np.where(matched[as_written], as_written, first)
        return Resolved(nodes[first], matched[first], np.unique(np.concatenate(papers)))

    def find(self, ids: Sequence[str] | pa.Array) -> NDArray[np.int64]:
        return self.resolve(ids).nodes

    def other_ids(self, node: int) -> dict[str, list[str]]:
        """A paper's ids beside the one in `papers/`, by kind."""
        found: dict[str, list[str]] = {}
        for file in self._id_files():
            if len(rows := np.flatnonzero(file.read(["node"])["node"].to_numpy() == node)):
                for row in file.read(["kind", "id"]).take(rows).to_pylist():
                    found[row["kind"]] = list(dict.fromkeys([*found.get(row["kind"], ()), row["id"]]))
        return found

    def with_pmids(self, pmids: Sequence[str]) -> NDArray[np.int64]:
        """The papers that claim any of these as a PMID, in order. An id does unless its paper gives one."""
        asked = IdIndex(id_keys(clean_ids(pmids)))
        listed = np.flatnonzero(asked.find(self.keys) != ABSENT)
        claiming = []
        for file in self._id_files(only=self.manifest.get("pmid_files")):
            table = file.read(["node", "key", "kind"])
            table = table.filter(pc.equal(table["kind"], "pmid"))
            nodes = table["node"].to_numpy()
            listed = listed[~np.isin(listed, nodes)]  # a paper that gives its PMID apart from its id
            claiming.append(nodes[asked.find(table["key"].to_numpy()) != ABSENT])
        return np.unique(np.concatenate([listed, *claiming]))

    def id_keys(self, nodes: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        """The keys of all the ids that these papers claim, and before them the node of each."""
        wanted = np.zeros(self.papers, bool)
        wanted[nodes] = True
        owners, keys = [nodes], [self.keys[nodes]]
        for stored, claimants, _ in itertools.islice(self._claims(), 1, None):
            kept = wanted[claimants]
            owners.append(claimants[kept])
            keys.append(stored[kept])
        return np.concatenate(owners), np.concatenate(keys)

    def _claims(self) -> Iterator[list[Any]]:
        """Keys, the node of each, and whether it links there. The papers' own keys need neither."""
        yield [self.keys, None, None]
        for file in self._id_files():
            table = file.read(["key", "node", "links"])
            yield [table[name].to_numpy() for name in ("key", "node", "links")]

    def _id_files(self, only: Sequence[str] | None = None) -> Iterator[pq.ParquetFile]:
        for file in self.manifest.get("id_files", ()):
            if only is None or file["file"] in only:
                yield files.open_checked(self.path / file["file"], file["checksum"])

    def take(self, nodes: ArrayLike, columns: Sequence[str]) -> pa.Table:
        """These papers' rows, in the order asked."""
        distinct, places = np.unique(np.asarray(nodes, np.int64).ravel(), return_inverse=True)
        no_rows = PAPER_SCHEMA.empty_table().select(list(columns))
        if not len(distinct):
            return no_rows
        if distinct[0] < 0 or distinct[-1] >= self.papers:
            raise IndexError(f"nodes run from 0 to {self.papers - 1}")
        by_shard = np.split(
            distinct, np.searchsorted(distinct, [shard.first_node for shard in self.shards[1:]])
        )
        tables = []
        for shard, wanted in zip(self.shards, by_shard, strict=True):
            if len(wanted):
                table = shard.take(wanted - shard.first_node, list(dict.fromkeys(["id", *columns])))
                # Sound pages of the wrong file would pass their checksums.
                if not np.array_equal(id_keys(table["id"].combine_chunks()), self.keys[wanted]):
                    raise files.damaged(shard.path)
                tables.append(table.select(list(columns)))
        whole = pa.concat_tables(tables)
        return whole if np.array_equal(places, np.arange(len(places))) else whole.take(places)

    def passages(self, columns: Sequence[str] = tuple(_PASSAGE_SCHEMA.names)) -> pa.Table:
        """A row for each sentence of a full text and each paper that it cites; every such pair is an edge."""
        tables = [
            files.open_checked(self.path / file["file"], file["checksum"]).read(list(columns))
            for file in self.manifest["passage_files"]
        ]
        return pa.concat_tables(tables) if tables else _PASSAGE_SCHEMA.empty_table().select(list(columns))


def checked_manifest(folder: Path) -> dict[str, Any]:
    return read_sealed(folder, "corpus", "ingest all the inputs again, with --replace")


def _map(path: Path, kind: type, count: int) -> NDArray[Any]:
    if not path.is_file() or path.stat().st_size != count * np.dtype(kind).itemsize:
        raise files.damaged(path)
    return np.asarray(np.memmap(path, kind, "r")) if count else np.empty(0, kind)
