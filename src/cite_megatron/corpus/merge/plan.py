"""Gathers the parts' records, has them decided (identity.py), and numbers the papers.

Papers are numbered by the names of their files, so the order in which those were given leaves no trace.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cite_megatron._native.graph import ABSENT
from cite_megatron.corpus.batches import ONLY_ADDS
from cite_megatron.corpus.ids import Keys
from cite_megatron.corpus.inputs import name_order
from cite_megatron.corpus.merge.identity import Claims, Codes, Fate, Mask, Places, Records, decide
from cite_megatron.corpus.merge.numbers import settle_numbers
from cite_megatron.corpus.merge.parts import RECORD_COLUMNS, Chunk, Part

Nodes = NDArray[np.uint32]
Columns = dict[str, NDArray[Any]]

_CLAIM_COLUMNS = {"record": np.uint32, "kind": np.uint8, "key": np.uint64}


@dataclass(frozen=True)
class ChunkPlan:
    chunk: Chunk
    fates: Codes  # of each record
    citing: Nodes  # for each record, the paper that it describes, or ABSENT
    speaks: Mask  # for each record, whether its passages count: only one full text's do for a paper
    kept: Mask  # for each row of the chunk's papers, whether it stands
    only_adds: bool  # whether all its records do


@dataclass(frozen=True)
class Plan:
    chunks: list[ChunkPlan]  # in node order
    keys: Keys  # of each node
    years: dict[str, int]
    deletions: int


def plan_corpus(parts: Sequence[Part], threads: int) -> Plan:
    """`parts` are in the order in which they apply."""
    all_chunks = [chunk for part in parts for chunk in part.chunks]
    deleted, _ = _joined_columns((_columns(each, "deletions") for each in all_chunks), {"key": np.uint64})
    chunks = [chunk for chunk in all_chunks if chunk.has("records")]
    by_name = sorted(parts, key=lambda part: (name_order(PurePath(part.label).name), name_order(part.label)))
    files = {part.name: place for place, part in enumerate(by_name)}

    columns, bounds = _joined_columns((chunk.records() for chunk in chunks), RECORD_COLUMNS)
    years = columns.pop("year")
    columns["file"] = np.repeat(np.array([files[chunk.part] for chunk in chunks], np.uint32), np.diff(bounds))
    records = Records(**columns, claims=_claims(chunks, bounds))
    spans = list(zip(chunks, map(slice, bounds, bounds[1:]), strict=True))
    settle_numbers(records, by_name, spans)
    fates, groups, speaks = decide(records, deleted["key"], threads)

    spans.sort(key=lambda span: (not span[0].has("passages"), files[span[0].part]))
    is_paper = fates == Fate.PAPER
    by_chunk = [(rows.start + np.flatnonzero(is_paper[rows])).astype(np.uint32) for _, rows in spans]
    papers: Places = np.concatenate([np.empty(0, np.uint32), *by_chunk])
    nodes = np.full(len(groups) + 1, ABSENT, np.uint32)
    nodes[groups[papers]] = np.arange(len(papers))
    citing = nodes.take(groups, mode="clip")
    is_stored = records.abstract & ~records.retracted
    plans = [
        ChunkPlan(
            chunk,
            fates[rows],
            citing[rows],
            speaks[rows],
            is_paper[rows][is_stored[rows]],
            bool((records.lacks[rows] == ONLY_ADDS).all()),
        )
        for chunk, rows in spans
    ]

    # As in the shards, a paper that has no year takes that of its last partial record.
    given = np.zeros(len(papers), np.int16)
    for _, rows in spans:
        gives = (records.lacks[rows] != 0) & (years[rows] != 0) & (citing[rows] != ABSENT)
        given[citing[rows][gives]] = years[rows][gives]
    counts = np.bincount(np.where(years[papers], years[papers], given))
    return Plan(
        plans,
        records.key[papers],
        {str(year or "unknown"): int(counts[year]) for year in np.flatnonzero(counts)},
        int(np.count_nonzero(records.deletion)) + len(deleted["key"]),
    )


def _claims(chunks: Sequence[Chunk], starts: Sequence[int]) -> Claims:
    columns, bounds = _joined_columns((_columns(chunk, "ids") for chunk in chunks), _CLAIM_COLUMNS)
    columns["record"] += np.repeat(np.array(starts[:-1], np.uint32), np.diff(bounds))
    return Claims(**columns)


def _columns(chunk: Chunk, table: str) -> Columns:
    if not chunk.has(table):
        return {}
    found = chunk.read(table, list(_CLAIM_COLUMNS))
    return {name: found[name].to_numpy() for name in found.column_names}


def _joined_columns(tables: Iterable[Columns], types: Mapping[str, Any]) -> tuple[Columns, list[int]]:
    """The tables end to end, and the row at which each starts."""
    pieces: dict[str, list[NDArray[Any]]] = {name: [np.empty(0, kind)] for name, kind in types.items()}
    bounds = [0]
    for table in tables:
        bounds.append(bounds[-1] + len(table.get("key", ())))
        for name, values in table.items():
            pieces[name].append(values)
    return {name: np.concatenate(pieces.pop(name)) for name in types}, bounds
