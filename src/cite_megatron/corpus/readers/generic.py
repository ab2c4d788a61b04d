"""Reads any table of papers, of edges, or of ids with lists of references.

The sources that are such tables with more in them build on this.
"""

import functools
import re
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from cite_megatron.corpus.batches import ONLY_ADDS, Batch, Reference, Source, edge_batch
from cite_megatron.corpus.ids import ID_KINDS, KIND_NAMES, spelled_as
from cite_megatron.corpus.readers import cells
from cite_megatron.corpus.readers.cells import id_text
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row
from cite_megatron.corpus.readers.references import is_numeral
from cite_megatron.progress import printable
from cite_megatron.tables.delimited import column_name

ID_NAMES = (
    "id",
    "pmid",
    "pubmedid",
    "paperid",
    "workid",
    "articleid",
    "corpusid",
    "doi",
    "pmcid",
    "openalexid",
)
_NAMES = {
    "id": ID_NAMES,
    "abstract": [
        "abstract",
        "abstracttext",
        "paperabstract",
        "text",
        "abstractinvertedindex",
        "indexedabstract",
    ],
    "title": ["title", "articletitle", "displayname"],
    "year": ["year", "publicationyear", "pubyear", "publicationdate", "pubdate", "date"],
    "languages": ["languages?"],
    "publication_types": ["publicationtypes?", "type"],
    "mesh": ["mesh(terms|headings)?"],
    "retracted": ["(is)?retracted"],
    "references": ["references", "referencedworks", "refs", "cites", "out(bound)?citations"],
    "cited_by": [],  # a column of that name is a count in most tables, so only --column gives it
    "pmid": ["pmid", "pubmedid"],
    "pmcid": ["pmcid", "pmc", "pubmedcentralid"],
    "openalex": ["openalex(id)?"],
    "s2_corpus": ["s2corpusid"],
    "s2_paper": ["s2(paper)?id"],
    "doi": ["doi"],
}
# What a request or an export may leave out, beside the abstract and the references.
_SELECTABLE = ({"title"}, {"year"}, {"mesh"}, {"languages"}, {"retracted"}, {"ids", "external", "doi"})
_PMID = re.compile(r"pmid|\S*pubmed", re.IGNORECASE)  # a label or an address

_ENDS = ("citing", "cited")
_THING = "(paper|work|article|publication|document|node|corpus|patent|opinion|case)?"
_SUFFIXES = ("", "id", "pmid", "doi", "pmcid", "number")
_PLAIN = {"citing": "citing", "cited": "(cited|referenced|reference|ref)"}
_VAGUE = {"citing": "(source|src|from)", "cited": "(target|dst|to)"}
_ID = re.compile(r"[a-z]+:\S+")
_ID_OF_AN_INDEX = re.compile(r"\w+ => (\S+?);?(?:\s|$)")  # the first API: "coci => 10.1000/a; poci => 123"


def papers_layout(columns: Columns) -> Layout | None:
    fields = paper_fields(columns)
    if "id" in fields and "abstract" in fields and not columns.edges_only:
        return Layout(fields, add_paper)
    return None


def paper_fields(columns: Columns) -> dict[str, str]:
    fields = columns.find(_NAMES)
    if column_name(fields.get("id", "")) == "corpusid":
        fields.setdefault("s2_corpus", fields["id"])
    return fields


def add_paper(
    reading: Reading, row: Row, source: Source = Source.TABLE, may_be_partial: bool = False
) -> None:
    """`may_be_partial` is for a source that gives only the fields that were asked for, or that it may show.

    Its record replaces no other unless it has an abstract and references.
    """
    if reading.options.edges_only:
        return add_links(reading, row)
    id, ids = _ids(reading, row)
    try:
        text = cells.abstract(row.get("abstract"))
    except cells.NotProse as error:
        return reading.builder.drop("not_prose", printable(f"{id}: {error}"))
    cited, citing = (_listed(reading, row, field) for field in ("references", "cited_by"))
    is_whole = text and row.get("references") is not None and source != Source.BIBLIOGRAPHY
    lacks = sum(1 << at for at, names in enumerate(_SELECTABLE) if names.isdisjoint(row))
    reading.builder.add(
        source,
        id,
        text,
        ids=ids,
        title=cells.text(row.get("title")),
        year=cells.year(row.get("year")),
        languages=cells.terms(row.get("languages")),
        publication_types=cells.terms(row.get("publication_types")),
        mesh=cells.terms(row.get("mesh")),
        references=cited,
        retracted=bool(cells.flag(row.get("retracted"))),
        lacks=ONLY_ADDS if may_be_partial and not is_whole else 0 if source == Source.TABLE else lacks,
    )
    reading.builder.add_edges(citing, [id] * len(citing))


def add_links(reading: Reading, row: Row) -> None:
    id, ids = _ids(reading, row)
    cited, citing = (_listed(reading, row, field) for field in ("references", "cited_by"))
    reading.add_links(id, ids, cited)
    reading.builder.add_edges(citing, [id] * len(citing))


def listed_ids(cell: str) -> tuple[str, ...]:
    """The ids of a cell such as OpenCitations' "omid:br/0612 pmid:123", the most widely known first."""
    if not all(map(_ID.fullmatch, ids := cell.split())):
        return tuple(_ID_OF_AN_INDEX.findall(cell))
    return tuple(sorted(ids, key=lambda id: (not id.startswith("pmid:"), not id.startswith("doi:"), id)))


def edges_layout(columns: Columns) -> Layout | None:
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


def named_layout(citing: str, cited: str, dois: dict[str, str] | None = None) -> Layout:
    kinds = [_kind(citing), _kind(cited)]
    return Layout(
        {"citing": citing, "cited": cited, **(dois or {})},
        functools.partial(_add_edge, kinds),
        holds="references",
        bulk=None if dois else functools.partial(_edges, kinds),
    )


def _listed(reading: Reading, row: Row, field: str) -> list[Reference]:
    if field not in row:
        return []
    id = cells.text(row.get("id"))
    found = reading.id_lists.read(row[field], numbered=is_numeral(id))
    return [*map(reading.own_id, found)] if reading.options.id_prefix and not _is_pmid(id, row) else found


def _is_pmid(id: str, row: Row) -> bool:
    return id == str(row.get("pmid")).strip()


def _ids(reading: Reading, row: Row) -> tuple[str, Mapping[str, str]]:
    """The row's own id, which is its DOI if that cell is empty, and its ids by kind."""
    # A list or an object under such a name is something else, and is no reason to refuse the row.
    ids = {kind: cells.text(row[kind]) for kind in KIND_NAMES if type(row.get(kind)) in (str, int, float)}
    id = cells.id_text(row.get("id")) or ids.get("doi", "")
    if not is_numeral(id) and _PMID.match(id):
        ids.setdefault("pmid", id)
    if not id.isalnum():
        reading.id_lists.note(id)
    return id if _is_pmid(id, row) else reading.own_id(id), ids


def _names(*starts: dict[str, str]) -> dict[str, list[str]]:
    return {end: [start[end] + _THING + suffix for start in starts for suffix in _SUFFIXES] for end in _ENDS}


def _lists_layout(columns: Columns) -> Layout | None:
    fields = paper_fields(columns)
    if "references" in fields and "abstract" not in fields:
        fields |= columns.find({"cited_by": ["citedby"]})
    if "id" in fields and ("cited_by" in fields or "references" in fields and columns.edges_only):
        wanted = ("id", "references", "cited_by", *ID_KINDS)
        return Layout({field: fields[field] for field in wanted if field in fields}, add_links)
    return None


def _kind(column: str) -> str:
    """The kind of id that a bare number in this column is, if its name says."""
    found = re.search("(corpusid|pmcid|pmid)$", column_name(column))
    return found[1].replace("corpusid", "s2_corpus") if found else ""


def _add_edge(kinds: list[str], reading: Reading, row: Row) -> None:
    citing, cited = (_end(reading, row, end, kind) for end, kind in zip(_ENDS, kinds, strict=True))
    reading.builder.add_edges([citing], [cited])


def _end(reading: Reading, row: Row, end: str, kind: str) -> Reference:
    id = id_text(row[end])
    if " " in id and (several := listed_ids(id)):
        return several
    id = spelled_as(kind, id) if kind else reading.own_id(id)
    return (id, doi) if (doi := id_text(row.get(f"{end}_doi"))) else id


def _edges(kinds: list[str], ends: Sequence[pa.Array]) -> Batch:
    citing, cited = (_spelled(kind, ids) for kind, ids in zip(kinds, ends, strict=True))
    return edge_batch(citing, cited)


def _spelled(kind: str, ids: pa.Array) -> pa.Array:
    prefix = spelled_as(kind or "pmid", "0").removesuffix("0")
    return pc.replace_substring_regex(ids, r"^(\d)", prefix + r"\1") if prefix else ids
