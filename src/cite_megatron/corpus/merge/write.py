"""Puts parts together as a corpus: the papers that stand, the graph between them, and the citing passages."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cite_megatron._native.graph import ABSENT, CsrBuilder
from cite_megatron.corpus import files
from cite_megatron.corpus.files import KEYS, OFFSETS, TARGETS
from cite_megatron.corpus.ids import Keys
from cite_megatron.corpus.merge.aliases import SHARED, PaperIndex, write_aliases
from cite_megatron.corpus.merge.identity import Fate
from cite_megatron.corpus.merge.losses import CAUSES, Account, list_skipped, losses_of, report_losses
from cite_megatron.corpus.merge.parts import FIELDS, Part, is_given
from cite_megatron.corpus.merge.plan import ChunkPlan, Nodes, Plan, plan_corpus
from cite_megatron.errors import InputError
from cite_megatron.folders.digests import checksum_of, fingerprint, new_checksum
from cite_megatron.folders.files import naming
from cite_megatron.folders.results import write_sealed
from cite_megatron.progress import progress
from cite_megatron.workers import run_tasks

# Chunks with fewer papers than this are joined, so that many small inputs do not make as many shards.
_SMALL_SHARD_PAPERS = 4096


def merge_parts(
    parts: Sequence[Part], folder: Path, origin: Mapping[str, Any], executor: Executor, threads: int
) -> dict[str, Any]:
    """Fills the empty `folder`, and returns the summary. `origin` goes into the manifest."""
    plan = plan_corpus(parts, threads)
    accounts = {part.name: Account(part) for part in parts}
    for piece in plan.chunks:
        accounts[piece.chunk.part].add_records(piece)
    inputs = [account for account in accounts.values() if account.part.label]
    records = _tally("records", [account.records for account in accounts.values()])
    if not len(plan.keys):
        report_losses([loss for each in inputs if each.records for loss in losses_of(each, None)], None)
        causes = [f"{count:,} {cause.replace('_', ' ')}" for cause, count in records.items() if count]
        raise InputError(
            f"the inputs hold no usable paper ({', '.join(causes) or 'no records'}); "
            "give files that have abstracts"
        )

    shards = write_shards(plan, folder, executor)
    aliases = write_aliases(plan, folder, executor, threads)
    graph, dropped = write_graph(folder, plan.keys, _edges(plan, accounts, aliases.index), threads)
    passages = _write_passages(plan, folder, aliases.index)
    list_skipped(parts, folder)
    report_losses([loss for each in inputs for loss in losses_of(each, aliases.index)], folder)

    references = _tally("references", [account.references for account in accounts.values()])
    references["repeated"] = dropped["repeated"]
    summary = {
        "papers": len(plan.keys),
        "edges": graph["edges"],
        "passages": sum(file["rows"] for file in passages),
        "other_ids": sum(file["rows"] for file in aliases.files),
        "shared_ids": aliases.shared,
        "files": len(parts),
        "deletions": plan.deletions,
        "records": {"read": len(plan.keys) + sum(records.values()), "dropped": records},
        "references": {"read": graph["edges"] + sum(references.values()), "dropped": references},
    }
    stored = {"graph": graph["checksums"], "shards": shards, "passage_files": passages}
    if aliases.files:
        stored["id_files"] = aliases.files
    body = {"fingerprint": fingerprint(stored), **summary, "years": plan.years, **origin, **stored}
    write_sealed(folder, "corpus", body | {"pmid_files": aliases.pmid_files})
    return summary


def write_graph(
    corpus: Path, keys: Keys, edges: Iterable[tuple[Nodes, Nodes]], threads: int
) -> tuple[dict[str, Any], dict[str, int]]:
    """Writes compressed sparse rows (csrc/csr.hpp). Returns the manifest's entry, and the drops by cause.

    `edges` are batches of (citing, cited).
    """
    builder = CsrBuilder(len(keys), threads)
    for citing, cited in edges:
        builder.add(citing, cited)

    (corpus / TARGETS).parent.mkdir(exist_ok=True)
    offsets = np.zeros(len(keys) + 1, np.int64)
    targets_checksum = new_checksum()
    done = 0
    with naming(corpus / TARGETS), (corpus / TARGETS).open("wb") as file:
        while done < len(keys):
            degrees, targets = builder.next_rows()
            offsets[done + 1 : done + 1 + len(degrees)] = offsets[done] + np.cumsum(degrees)
            done += len(degrees)
            file.write(targets.data)
            targets_checksum.update(targets.data)
    checksums = {TARGETS: targets_checksum.hexdigest()}
    for name, values in ((OFFSETS, offsets), (KEYS, keys)):
        with naming(corpus / name):
            (corpus / name).write_bytes(values.data)
        checksums[name] = checksum_of(values.data)
    return {"edges": int(offsets[-1]), "checksums": checksums}, builder.dropped()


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


def _tally(what: str, counts: Sequence[Mapping[str, int]]) -> dict[str, int]:
    return {cause: sum(count.get(cause, 0) for count in counts) for cause in CAUSES[what]}


def _edges(plan: Plan, accounts: Mapping[str, Account], index: PaperIndex) -> Iterator[tuple[Nodes, Nodes]]:
    tables = [chunk for account in accounts.values() for chunk in account.part.chunks if chunk.has("edges")]
    with progress("linking papers", len(plan.chunks) + len(tables)) as advance:
        for piece in plan.chunks:
            references = piece.chunk.read("records", ["references"])["references"].combine_chunks()
            citing = np.repeat(piece.citing, references.value_lengths().to_numpy())
            cited = index.find(references.flatten())
            accounts[piece.chunk.part].add_references(citing, cited, of_records=True)
            yield citing, cited
            advance(1)
        for chunk in tables:
            citing, cited = (index.find(end.combine_chunks()) for end in chunk.read("edges").columns)
            accounts[chunk.part].add_references(citing, cited, of_records=False)
            yield citing, cited
            advance(1)


def _write_passages(plan: Plan, folder: Path, index: PaperIndex) -> list[dict[str, Any]]:
    written: list[dict[str, Any]] = []
    for table in files.gathered(_passages(plan.chunks, index)):
        (folder / "passages").mkdir(exist_ok=True)
        name = f"passages/{len(written):05}.parquet"
        written.append(
            {"file": name, "rows": len(table), "checksum": files.write_table(table, folder / name)}
        )
    return written


def _passages(pieces: Iterable[ChunkPlan], index: PaperIndex) -> Iterator[pa.Table]:
    """Those whose citation is an edge."""
    for piece in (piece for piece in pieces if piece.chunk.has("passages")):
        found = piece.chunk.read("passages")
        records, texts = found["record"].to_numpy(), found["text"].combine_chunks()
        citing, cited = piece.citing[records], index.find(found["cited"].combine_chunks())
        kept = np.flatnonzero(
            piece.speaks[records] & (np.maximum(citing, cited) < SHARED) & (citing != cited)
        )
        # A bibliography may list one paper twice, under different ids.
        rows = np.stack([citing[kept], cited[kept], texts.take(kept).dictionary_encode().indices], axis=1)
        kept = kept[np.sort(np.unique(rows, axis=0, return_index=True)[1])]
        yield pa.table({"citing": citing, "cited": cited, "text": texts}).take(kept)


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
