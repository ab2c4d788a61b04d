"""Gathers the parts' records, has them decided (identity.py), and numbers the papers.

Papers are numbered by the names of their files, so the order in which those were given leaves no trace.
"""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cite_megatron._native.graph import ABSENT, IdIndex
from cite_megatron.corpus.batches import ONLY_ADDS, Source
from cite_megatron.corpus.ids import DOI_KIND, OTHER_KIND, PMID_KIND, Keys, is_number
from cite_megatron.corpus.inputs import name_order
from cite_megatron.corpus.merge.identity import (
    Claims,
    Codes,
    Fate,
    Mask,
    Places,
    Records,
    decide,
    first_places,
)
from cite_megatron.corpus.merge.parts import RECORD_COLUMNS, Chunk, Part
from cite_megatron.errors import InputError
from cite_megatron.progress import printable
from cite_megatron.tables.delimited import column_name

Nodes = NDArray[np.uint32]
Columns = dict[str, NDArray[Any]]

_CLAIM_COLUMNS = {"record": np.uint32, "kind": np.uint8, "key": np.uint64}

Spans = Sequence[tuple[Chunk, slice]]  # the rows of `Records` that each chunk holds

_COMPARED_PAPERS = 20  # of each table
_CHANCE = 1e-4  # at most, that a table's own numbers pass for PMIDs
_BUNCHING = 10  # PMIDs may lie so many times as close as an even spread puts them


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


def settle_numbers(records: Records, parts: Sequence[Part], spans: Spans) -> None:
    """Marks the tables' own numbers that prove to be PMIDs. `parts` are in the order of `records.file`.

    They count as PMIDs if the table says so, if its papers are the ones that have those PMIDs, or if it
    shares more numbers with the other inputs than chance allows. Otherwise the table is refused as soon as it
    matters what they are, which it never does for a table that is used alone.
    """
    numbered = (records.kind == OTHER_KIND) & is_number(records.key)
    if not numbered.any():
        return
    _refuse_rival_tables(records, numbered, parts)
    # The tables that give PMIDs apart from their numbers, which are therefore their own.
    own = set(np.unique(records.file[records.ids(PMID_KIND, numbered)[0]]).tolist())
    others = (records.source != Source.LINKS) & ~np.isin(records.file, np.unique(records.file[numbered]))
    holders, pmids = records.ids(PMID_KIND, others)
    # A number in any of these files is a PMID.
    published = np.unique(records.file[others & (records.source != Source.TABLE)]).tolist()
    with_pmids = {*published, *np.unique(records.file[holders]).tolist()}
    if not with_pmids:
        return

    is_met = numbered & (IdIndex(pmids).find(records.key, 1) != ABSENT)
    alike = _have_same_papers(records, is_met, holders, pmids, spans)
    unknown = set(np.unique(records.file[numbered]).tolist()) - alike.keys() - own
    alike |= _beyond_chance({file: parts[file] for file in unknown}, [parts[file] for file in with_pmids])
    meets_new_source = bool(published) and not any(parts[file].is_earlier for file in published)
    for file in np.unique(records.file[numbered]).tolist():
        # Earlier releases took every number for a PMID, and did not store what the file said of it.
        rows = records.file == file
        stays = not parts[file].has_sources and not (meets_new_source and is_met[rows].any())
        if stays or alike.get(file) and file not in own:
            if file not in own:
                records.kind[rows & numbered] = PMID_KIND
                pmids = np.append(pmids, records.key[rows & numbered])
            numbered &= ~rows
    if numbered.any():
        _refuse_mixed_numbers(records, numbered, pmids, with_pmids, parts)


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


def _have_same_papers(
    records: Records, is_met: Mask, holders: Places, pmids: Keys, spans: Spans
) -> dict[int, bool]:
    """For each table whose numbers are PMIDs of known papers: whether most have their DOI, title or text."""
    met = np.flatnonzero(is_met).astype(np.uint32)
    tables = np.split(met, np.flatnonzero(np.diff(records.file[met])) + 1)
    samples = [rows[:: len(rows) // _COMPARED_PAPERS + 1] for rows in tables if len(rows)]
    sampled = np.concatenate([met[:0], *samples])
    is_compared = np.isin(pmids, records.key[sampled])
    signs = _signs(records, np.union1d(sampled, holders[is_compared]), spans)
    of_pmid: dict[int, set[object]] = defaultdict(set)
    for holder, pmid in zip(holders[is_compared], pmids[is_compared], strict=True):
        of_pmid[pmid] |= signs[holder]
    votes = defaultdict(list)
    for row in sampled:
        if signs[row] and (theirs := of_pmid[records.key[row]]):
            votes[int(records.file[row])].append(not theirs.isdisjoint(signs[row]))
    return {file: 2 * sum(alike) > len(alike) for file, alike in votes.items()}


def _beyond_chance(tables: dict[int, Part], others: Sequence[Part]) -> dict[int, bool]:
    """Whether each table names many PMIDs that `others` name. One that counts from 1 never passes."""
    found = {}
    for file, table in tables.items():
        numbers = np.unique(np.concatenate([keys[is_number(keys)] for keys in _named_keys(table)]))
        index, is_shared, rivals = IdIndex(numbers), np.zeros(len(numbers), bool), 0
        for keys in (keys[keys <= numbers[-1]] for part in others for keys in _named_keys(part)):
            places = index.find(keys, 1)
            is_shared[places[places != ABSENT]] = True
            rivals += len(keys)
        shared, expected = int(is_shared.sum()), _BUNCHING * rivals * len(numbers) / int(numbers[-1])
        # Chernoff's bound on a count of rare events.
        found[file] = shared > expected > 0 and shared * math.log(math.e * expected / shared) < math.log(
            _CHANCE
        )
    return found


def _signs(records: Records, rows: Places, spans: Spans) -> dict[int, set[object]]:
    """What shows which paper each of these records is."""
    signs: dict[int, set[object]] = defaultdict(set)
    for row, doi in zip(*records.ids(DOI_KIND, np.isin(np.arange(len(records.key)), rows)), strict=True):
        signs[row].add(doi)
    for chunk, span in spans:
        stored = span.start + np.flatnonzero(records.abstract[span] & ~records.retracted[span])
        if len(places := np.flatnonzero(np.isin(stored, rows))):
            papers = chunk.read("papers", ["title", "text"]).take(places).to_pylist()
            for row, paper in zip(stored[places], papers, strict=True):
                signs[row] |= set(map(column_name, paper.values())) - {""}
    return signs


def _refuse_mixed_numbers(
    records: Records, numbered: Mask, pmids: Keys, with_pmids: set[int], parts: Sequence[Part]
) -> None:
    """No input may name both a table's number and a PMID, as a paper or as the end of a citation."""
    own, known = IdIndex(records.key[numbered], records.file[numbered]), IdIndex(pmids)
    clashes = pmids[own.find(pmids, 1) != ABSENT]
    if len(clashes):
        table = parts[own.find(clashes[:1], 1)[0]]
        raise _refusal(table, f"{clashes[0]} is also the PMID of a paper that another input gives")
    for file, part in enumerate(parts):
        number = pmid = None
        for keys in _named_keys(part):
            number = number or next(iter(keys[own.find(keys, 1) != ABSENT]), None)
            pmid = pmid or next(iter(keys[known.find(keys, 1) != ABSENT]), None)
        if number and (pmid or file in with_pmids):
            table = parts[own.find(np.array([number]), 1)[0]]
            doubt = f"it cites {pmid}, a PMID" if table is part else f"{part.label} names the PMID {number}"
            raise _refusal(table, doubt)


def _named_keys(part: Part) -> Iterator[Keys]:
    for chunk in part.chunks:
        for table, columns in (("records", ["key", "references"]), ("edges", None)):
            for keys in chunk.read(table, columns).columns if chunk.has(table) else ():
                while pa.types.is_list(keys.type):
                    keys = pc.list_flatten(keys)
                yield keys.to_numpy()


def _refuse_rival_tables(records: Records, numbered: Mask, parts: Sequence[Part]) -> None:
    """Two tables that each count from 1 are no updates of each other, if their PMIDs or DOIs show it."""
    for kind, name in ((PMID_KIND, "PMIDs"), (DOI_KIND, "DOIs")):
        rows, ids = records.ids(kind, numbered)
        first, files = first_places(records.key[rows]), records.file[rows]
        again = files != files[first]
        differs = again & (ids != ids[first])
        differing, shared = (np.bincount(files[each], minlength=len(parts)) for each in (differs, again))
        # One that differs may be a correction.
        for file in np.flatnonzero((differing > 1) & (2 * differing > shared)).tolist():
            other = parts[files[first][differs & (files == file)][0]]
            raise _refusal(parts[file], f"{other.label} has the same for papers with other {name}", True)


def _refusal(table: Part, doubt: str, are_its_own: bool = False) -> InputError:
    column = table.id_column or "id"
    as_pmids = f", or with --column {shlex.quote(f'pmid={column}')} if they are PMIDs"
    return InputError(
        printable(
            f"{table.label}: the ids in its column {column!r} are bare numbers, and {doubt}; add this table "
            "and its edges in a command of their own, with --id-prefix NAME if the numbers are its own"
            + ("" if are_its_own else as_pmids)
        )
    )
