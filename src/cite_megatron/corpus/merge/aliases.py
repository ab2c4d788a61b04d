"""Writes the papers' other ids, and finds the paper that any id names.

An id that two papers claim links neither, unless it is the own id of a record of one of them.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cite_megatron._native.graph import ABSENT, IdIndex
from cite_megatron.corpus import files
from cite_megatron.corpus.ids import KIND_NAMES, Keys
from cite_megatron.corpus.merge.identity import Fate, Mask, first_places
from cite_megatron.corpus.merge.parts import Chunk
from cite_megatron.corpus.merge.plan import ChunkPlan, Nodes, Plan
from cite_megatron.workers import run_tasks

SHARED = ABSENT - 1  # in place of a node

_FILE_ROWS = 1 << 17


class PaperIndex:
    def __init__(self, keys: Keys, nodes: Nodes, threads: int):
        self._index, self._threads = IdIndex(keys, nodes), threads

    def find(self, references: pa.Array | pa.ChunkedArray) -> Nodes:
        """A node, SHARED or ABSENT for each key. Of a list of keys, the first that names a paper counts."""
        if not pa.types.is_list(references.type):
            return self._index.find(references.to_numpy(), self._threads)
        found, owners = self.find(pc.list_flatten(references)), pc.list_parent_indices(references).to_numpy()
        nodes = np.full(len(references), ABSENT, np.uint32)
        nodes[owners[found == SHARED]] = SHARED
        named = np.flatnonzero(found < SHARED)[::-1]
        nodes[owners[named]] = found[named]
        return nodes


@dataclass(frozen=True)
class Aliases:
    index: PaperIndex
    files: list[dict[str, Any]]  # the manifest's entry
    pmid_files: list[str]  # those that hold any PMID
    shared: int  # how many ids are claimed by more than one paper


@dataclass(frozen=True)
class _Rows:
    """Some rows of a chunk's `records` or `ids`, each with its paper and whether its id leads there."""

    chunk: Chunk
    table: str
    rows: NDArray[np.uint32]
    nodes: Nodes
    links: Mask


def write_aliases(plan: Plan, folder: Path, executor: Executor, threads: int) -> Aliases:
    # In the order in which they have a right to an id.
    found = [_claims(piece, "records") for piece in plan.chunks if (piece.fates == Fate.MERGED).any()]
    own = len(plan.keys) + sum(len(keys) for _, keys in found)
    found += [_claims(piece, "ids") for piece in plan.chunks if piece.chunk.has("ids")]
    keys = np.concatenate([plan.keys, *(keys for _, keys in found)])
    pieces = [rows for rows, _ in found]
    del found
    nodes = np.concatenate([np.arange(len(plan.keys), dtype=np.uint32), *(each.nodes for each in pieces)])
    if not pieces:
        return Aliases(PaperIndex(keys, nodes, threads), [], [], 0)

    first = first_places(keys, threads)
    rivals = nodes != nodes[first]
    shared = np.unique(first[rivals])
    nodes[shared[shared >= own]] = SHARED
    is_first = first == np.arange(len(keys), dtype=np.uint32)
    del first
    links = is_first & (nodes != SHARED)

    groups: list[list[_Rows]] = []
    start, size = len(plan.keys), _FILE_ROWS
    for each in pieces:
        span = slice(start, start + len(each.rows))
        new = is_first[span] | rivals[span]
        if new.any():
            if size >= _FILE_ROWS:
                groups.append([])
                size = 0
            groups[-1].append(
                _Rows(each.chunk, each.table, each.rows[new], each.nodes[new], links[span][new])
            )
            size += len(groups[-1][-1].rows)
        start = span.stop
    calls = [(group, folder, f"ids/{number:05}.parquet") for number, group in enumerate(groups)]
    written = run_tasks(executor, _write_file, calls, "writing ids")
    pmid_files = [file["file"] for file in written if file.pop("has_pmids")]
    return Aliases(PaperIndex(keys[is_first], nodes[is_first], threads), written, pmid_files, len(shared))


def _claims(piece: ChunkPlan, table: str) -> tuple[_Rows, Keys]:
    found = piece.chunk.read(table, ["record", "key"])
    if table == "ids":
        nodes = piece.citing[found["record"].to_numpy()]
    else:
        nodes = np.where(piece.fates == Fate.MERGED, piece.citing, np.uint32(ABSENT))
    rows = np.flatnonzero(nodes != ABSENT).astype(np.uint32)
    return _Rows(piece.chunk, table, rows, nodes[rows], np.empty(0, bool)), found["key"].to_numpy()[rows]


def _write_file(group: Sequence[_Rows], folder: Path, name: str) -> dict[str, Any]:
    tables = []
    for each in group:
        if each.table == "ids":
            found = each.chunk.read("ids").take(each.rows)
            kinds, ids, keys = found["kind"], found["id"], found["key"]
        else:
            records = each.chunk.records()
            kinds, keys = records["kind"][each.rows], records["key"][each.rows]
            ids = each.chunk.own_ids(each.rows)
        kinds = pa.array(KIND_NAMES).take(kinds)
        tables.append(
            pa.table({"node": each.nodes, "kind": kinds, "id": ids, "key": keys, "links": each.links})
        )
    table = pa.concat_tables(tables)
    (folder / name).parent.mkdir(exist_ok=True)
    checksum = files.write_table(table, folder / name, use_dictionary=["kind"])
    has_pmids = pc.any(pc.equal(table["kind"], "pmid")).as_py()
    return {"file": name, "rows": len(table), "checksum": checksum, "has_pmids": has_pmids}
