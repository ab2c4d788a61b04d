"""Reads any table with an edge in each row, as NIH's collection has, or with ids and lists of references."""

import functools
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from cite_megatron.corpus.batches import Batch, Reference, edge_batch
from cite_megatron.corpus.ids import ID_KINDS, spelled_as
from cite_megatron.corpus.readers.cells import id_text
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row
from cite_megatron.corpus.readers.sources import opencitations
from cite_megatron.corpus.readers.sources.papers import ID_NAMES, add_links, paper_fields
from cite_megatron.tables.delimited import column_name

_ENDS = ("citing", "cited")
_THING = "(paper|work|article|publication|document|node|corpus|patent|opinion|case)?"
_SUFFIXES = ("", "id", "pmid", "doi", "pmcid", "number")
_PLAIN = {"citing": "citing", "cited": "(cited|referenced|reference|ref)"}
_VAGUE = {"citing": "(source|src|from)", "cited": "(target|dst|to)"}


def _names(*starts: dict[str, str]) -> dict[str, list[str]]:
    return {end: [start[end] + _THING + suffix for start in starts for suffix in _SUFFIXES] for end in _ENDS}


def layout(columns: Columns) -> Layout | None:
    ends = columns.find(_names(_PLAIN, _VAGUE))
    # As in "pmid, cited_pmid". Vaguer names, such as "source", must come as a pair.
    plain = columns.find(_names(_PLAIN))
    if len(plain) == 1 and len(ends) == 1 and (own := columns.find({"id": ID_NAMES}).get("id")):
        ends = dict.fromkeys(_ENDS, own) | plain
    if len(set(ends.values())) < 2:
        return _lists_layout(columns)
    dois = columns.find({end: [f"{_PLAIN[end]}{_THING}doi"] for end in _ENDS})
    others = {f"{end}_doi": column for end, column in dois.items() if column != ends[end]}
    return named_layout(ends["citing"], ends["cited"], others)


def _lists_layout(columns: Columns) -> Layout | None:
    fields = paper_fields(columns)
    if "references" in fields and "abstract" not in fields:
        fields |= columns.find({"cited_by": ["citedby"]})
    if "id" in fields and ("cited_by" in fields or "references" in fields and columns.edges_only):
        wanted = ("id", "references", "cited_by", *ID_KINDS)
        return Layout({field: fields[field] for field in wanted if field in fields}, add_links)
    return None


def named_layout(citing: str, cited: str, dois: dict[str, str] | None = None) -> Layout:
    kinds = [_kind(citing), _kind(cited)]
    return Layout(
        {"citing": citing, "cited": cited, **(dois or {})},
        functools.partial(_add_edge, kinds),
        holds="references",
        bulk=None if dois else functools.partial(_edges, kinds),
    )


def _kind(column: str) -> str:
    """The kind of id that a bare number in this column is, if its name says."""
    found = re.search("(corpusid|pmcid|pmid)$", column_name(column))
    return found[1].replace("corpusid", "s2_corpus") if found else ""


def _add_edge(kinds: list[str], reading: Reading, row: Row) -> None:
    citing, cited = (_end(reading, row, end, kind) for end, kind in zip(_ENDS, kinds, strict=True))
    reading.builder.add_edges([citing], [cited])


def _end(reading: Reading, row: Row, end: str, kind: str) -> Reference:
    id = id_text(row[end])
    if " " in id and (several := opencitations.ids_in(id)):
        return several
    id = spelled_as(kind, id) if kind else reading.own_id(id)
    return (id, doi) if (doi := id_text(row.get(f"{end}_doi"))) else id


def _edges(kinds: list[str], ends: Sequence[pa.Array]) -> Batch:
    citing, cited = (_spelled(kind, ids) for kind, ids in zip(kinds, ends, strict=True))
    return edge_batch(citing, cited)


def _spelled(kind: str, ids: pa.Array) -> pa.Array:
    prefix = spelled_as(kind or "pmid", "0").removesuffix("0")
    return pc.replace_substring_regex(ids, r"^(\d)", prefix + r"\1") if prefix else ids
