"""Reads any table of papers. The sources that are such tables with more in them build on this."""

import re
from collections.abc import Mapping

from cite_megatron.corpus.batches import ONLY_ADDS, Reference, Source
from cite_megatron.corpus.ids import KIND_NAMES
from cite_megatron.corpus.readers import cells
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


def layout(columns: Columns) -> Layout | None:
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
