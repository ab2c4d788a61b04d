"""Writes the files of `papers/`, from the rows of the parts that stand."""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cite_megatron._native.graph import ABSENT
from cite_megatron.corpus import files
from cite_megatron.corpus.merge.identity import Fate
from cite_megatron.corpus.merge.parts import FIELDS, is_given
from cite_megatron.corpus.merge.plan import ChunkPlan, Plan
from cite_megatron.workers import run_tasks

# Chunks with fewer papers than this are joined, so that many small inputs do not make as many shards.
_SMALL_SHARD_PAPERS = 4096


def write_shards(plan: Plan, folder: Path, executor: Executor) -> list[dict[str, Any]]:
    """Returns the manifest's entry."""
    groups: list[list[ChunkPlan]] = []
    sizes: list[int] = []
    for piece in plan.chunks:
        papers = int(np.count_nonzero(piece.kept))
        if papers and (not groups or max(sizes[-1], papers) >= _SMALL_SHARD_PAPERS):
            groups.append([])
            sizes.append(0)
        if papers:
            groups[-1].append(piece)
            sizes[-1] += papers

    (folder / "papers").mkdir()
    names = [f"papers/{number:05}.parquet" for number in range(len(groups))]
    starts = np.cumsum([0, *sizes])
    runs, gains = _sort_fields(plan, folder)
    checksums, rewritten = {}, {}
    for name, group, start, end in zip(names, groups, starts, starts[1:], strict=False):
        its_runs = runs if gains[start:end].any() else []
        if len(group) == 1 and group[0].kept.all() and not its_runs:
            _link_or_copy(group[0].chunk.path("papers"), folder / name)
            checksums[name] = group[0].chunk.checksums["papers"]
        else:
            rewritten[name] = (group, int(start), its_runs, folder / name)
    written = run_tasks(executor, _write_shard, rewritten.values(), "writing papers")
    checksums.update(zip(rewritten, written, strict=True))
    for run in runs:
        run.unlink()
    return [
        {"file": name, "rows": papers, "checksum": checksums[name]}
        for name, papers in zip(names, sizes, strict=True)
    ]


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # exFAT, SMB shares and object stores have no hard links
        shutil.copyfile(source, target)


def _sort_fields(plan: Plan, folder: Path) -> tuple[list[Path], np.ndarray]:
    """Writes what partial records give in runs that are sorted by node, since it may not fit in memory.

    Returns the runs, and whether each paper is given anything.
    """
    gains = np.zeros(len(plan.keys), bool)

    def given(piece: ChunkPlan) -> pa.Table:
        fields = piece.chunk.read("fields")
        records = fields["record"].to_numpy()
        nodes = np.where(piece.fates[records] == Fate.MERGED, piece.citing[records], np.uint32(ABSENT))
        gains[nodes[nodes != ABSENT]] = True
        return fields.select(FIELDS).append_column("node", [nodes]).filter(nodes != ABSENT)

    runs: list[Path] = []
    for table in files.gathered(given(piece) for piece in plan.chunks if piece.chunk.has("fields")):
        if len(table):
            runs.append(folder / f"fields{len(runs):05}.arrow")
            with pa.ipc.new_file(str(runs[-1]), table.schema) as run:
                run.write_table(table.sort_by("node").combine_chunks())
    return runs, gains


def _write_shard(group: Sequence[ChunkPlan], first_node: int, runs: Sequence[Path], path: Path) -> str:
    papers = pa.concat_tables(piece.chunk.read("papers").filter(piece.kept) for piece in group)
    return files.write_papers(_filled(papers, first_node, runs) if runs else papers, path)


def _filled(papers: pa.Table, first_node: int, runs: Sequence[Path]) -> pa.Table:
    """Each field that a paper lacks comes from the last partial record that has it."""
    pieces, span = [], np.array([first_node, first_node + len(papers)], np.uint32)
    for path in runs:
        with pa.memory_map(str(path)) as mapped:
            run = pa.ipc.open_file(mapped).read_all()
        start, end = np.searchsorted(run["node"].to_numpy(), span)
        pieces.append(run.slice(start, end - start))
    given = pa.concat_tables(pieces)
    rows = given["node"].to_numpy() - first_node
    for name in FIELDS:
        fills = np.flatnonzero(is_given(given[name]) & ~is_given(papers[name])[rows])
        places = np.arange(len(papers))
        places[rows[fills]] = len(papers) + np.arange(len(fills))
        values = pa.chunked_array(papers[name].chunks + given[name].take(fills).chunks, papers[name].type)
        papers = papers.set_column(papers.column_names.index(name), name, values.take(places))
    return papers
