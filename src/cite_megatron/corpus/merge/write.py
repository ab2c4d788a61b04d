"""Puts parts together as a corpus: the papers that stand, the graph between them, and the citing passages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cite_megatron._native.graph import CsrBuilder
from cite_megatron.corpus import files
from cite_megatron.corpus.files import KEYS, OFFSETS, TARGETS
from cite_megatron.corpus.ids import Keys
from cite_megatron.corpus.merge.aliases import SHARED, PaperIndex, write_aliases
from cite_megatron.corpus.merge.losses import CAUSES, Account, list_skipped, losses_of, report_losses
from cite_megatron.corpus.merge.parts import Part
from cite_megatron.corpus.merge.plan import ChunkPlan, Nodes, Plan, plan_corpus
from cite_megatron.corpus.merge.shards import write_shards
from cite_megatron.errors import InputError
from cite_megatron.folders.digests import checksum_of, fingerprint, new_checksum
from cite_megatron.folders.files import naming
from cite_megatron.folders.results import write_sealed
from cite_megatron.progress import progress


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
