"""Reads the open indexes of papers and citations: OpenAlex, Crossref, NIH's iCite, and OpenCitations."""

import re
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import ParseError, fromstring

from cite_megatron.corpus.batches import Source, deletion_batch
from cite_megatron.corpus.readers.cells import id_text, mapping, objects, text, without_markup
from cite_megatron.corpus.readers.generic import add_links, add_paper, listed_ids, paper_fields
from cite_megatron.corpus.readers.passages import TooDeep, abstract_text
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row
from cite_megatron.corpus.readers.references import ids_in_text

_OPENALEX_KINDS = ("pmid", "pmcid", "doi")
_OPENALEX_NAMES = {
    "index": ["abstractinvertedindex"],
    "later_index": [r"abstractinvertedindexv\d"],
    "ids": ["ids"],
    **{f"ids.{kind}": [f"ids{kind}"] for kind in _OPENALEX_KINDS},  # an export flattens the object
}
_ABSTRACTS = ("abstract", "index", "later_index")

_ITS_OWN = {"reference", "reference-count", "issued", "published", "indexed", "deposited", "container-title"}
_SELECTED = {"DOI", "title", "abstract", "type", "URL", "author", "score"}  # as `select=` may leave a work
_CROSSREF_NAMES = {
    "id": ["doi"],
    "works_cited": ["reference"],
    "issued": ["issued", "published", "publishedprint", "publishedonline"],
    "updates": ["updatedby"],
    "notices": ["updateto"],
}
_RETRACTIONS = ("retraction", "withdrawal", "removal")
_PREFIX = re.compile(
    r"(?<=<)\w+:|(?<=</)\w+:|(?<=\s)(?:xlink|mml|ali):(?=[\w-]+=)|\sxmlns(?::\w+)?=\"[^\"]*\""
)

_ICITE_NAMES = {
    "id": ["pmid"],
    "doi": ["doi"],
    "references": ["citedpmids", "references"],
    "cited_by": ["citedbypmids", "citedby"],
}
_ARTICLE_NAMES = {
    "id": ["pmcid"],
    "pmcid": ["pmcid"],
    "pmid": ["pmid"],
    "doi": ["doi"],
    "retracted": ["isretracted"],
}

_OPENCITATIONS_KINDS = ("pmid", "doi", "pmcid", "openalex")


def openalex_layout(columns: Columns) -> Layout | None:
    """Works from the snapshot, the API or an export, and the snapshot's lists of dead ids."""
    if {"work_id", "deleted_date"} <= columns.written:
        return _deletions("work_id")
    if {"id", "merge_into_id"} <= columns.written:
        return _deletions("id")
    fields = paper_fields(columns) | columns.find(_OPENALEX_NAMES)
    is_work = columns.has("referencedworks", "idspmid") or "index" in fields or "later_index" in fields
    is_work |= columns.has("ids") and columns.has("publicationyear")
    return Layout(fields, _add_openalex_work) if is_work and "id" in fields else None


def crossref_layout(columns: Columns) -> Layout | None:
    is_work = columns.nested and "DOI" in columns.written and not columns.has("id", "pmid", "references")
    if is_work and (columns.written & _ITS_OWN or columns.written <= _SELECTED):
        return Layout(paper_fields(columns) | columns.find(_CROSSREF_NAMES), _add_crossref_work)
    return None


def nih_layout(columns: Columns) -> Layout | None:
    """iCite's edges, under older or newer names, and the JSON beside each of PubMed Central's articles."""
    if {"pmcid", "version", "is_retracted"} <= columns.written and not columns.has("abstract", "text"):
        return Layout(columns.find(_ARTICLE_NAMES), _add_article)
    if not columns.has("citedpmids", "citedbypmids", "citedby") or "abstract" in paper_fields(columns):
        return None
    # The newer API gives the PMID as `_id` too, and sometimes only so.
    fields = ({"id": "_id"} if "_id" in columns.written else {}) | columns.find(_ICITE_NAMES)
    is_icite = "id" in fields and (columns.has("pmid") or columns.has("citedpmids", "citedbypmids"))
    return Layout(fields | {"pmid": fields["id"]}, add_links) if is_icite else None


def opencitations_layout(columns: Columns) -> Layout | None:
    """Meta, which says what papers the Index's dump names by OMID. The Index itself is a table of edges."""
    if {"id", "pub_date", "venue", "editor"} <= columns.written and not columns.has("abstract"):
        return Layout({"id": "id"}, _add_ids)
    return None


def _add_openalex_work(reading: Reading, row: Row) -> None:
    nested = mapping(row.get("ids"))
    ids = {
        kind: id for kind in _OPENALEX_KINDS if (id := text(nested.get(kind)) or text(row.get(f"ids.{kind}")))
    }
    abstracts = [row[field] for field in _ABSTRACTS if field in row]
    given = next((each for each in abstracts if (text(each) if isinstance(each, str) else each)), None)
    # A download that did not select the abstract or the references must not take them from a paper.
    is_selection = not abstracts or "references" not in row
    add_paper(reading, {**row, **ids, "abstract": given}, Source.OPENALEX, may_be_partial=is_selection)


def _deletions(column: str) -> Layout:
    def add(reading: Reading, row: Row) -> None:
        reading.deleted.append(id_text(row["id"]))

    return Layout({"id": column}, add, bulk=lambda ids: deletion_batch(ids[0]))


def _add_crossref_work(reading: Reading, row: Row) -> None:
    doi, title = text(row["id"]), row.get("title")
    # A notice lists what it updates. Some publishers write the notice over the work itself.
    of_itself = [each for each in objects(row.get("notices")) if text(each.get("DOI")).lower() == doi.lower()]
    fields = {
        "title": without_markup(text(next(iter(title), None) if isinstance(title, list) else title)),
        "abstract": _abstract(row.get("abstract")),
        "year": row.get("year") or _year(row.get("issued")),
        "references": [_cited(each) for each in objects(row["works_cited"])]
        if "works_cited" in row
        else None,
        "retracted": any(
            each.get("type") in _RETRACTIONS for each in objects(row.get("updates")) + of_itself
        ),
    }
    # Most works have no abstract here, and still list references that another source's paper may lack.
    add_paper(reading, {**row, **fields}, Source.CROSSREF, may_be_partial=True)


def _cited(work: Row) -> Any:
    return work.get("DOI") or ids_in_text(text(work.get("unstructured")))


def _year(date: Any) -> Any:
    match mapping(date).get("date-parts") if isinstance(date, dict) else [[date]]:
        case [[year, *_], *_]:
            return year
    return None


def _abstract(value: Any) -> Any:
    """Plain text, or a piece of JATS whose prefixes are not declared, or now and then HTML."""
    if not isinstance(value, str):
        return value
    markup = text(value)
    if re.search("</[A-Za-z]", markup):
        with suppress(ParseError, TooDeep):
            markup = abstract_text(fromstring(f"<abstract>{_PREFIX.sub('', markup)}</abstract>"))
    # What is left is not well-formed, or was escaped once more.
    return without_markup(markup)


def _add_article(reading: Reading, row: Row) -> None:
    add_paper(reading, {**row, "id": row.get("pmid") or row["id"]}, Source.PMC, may_be_partial=True)


def _add_ids(reading: Reading, row: Row) -> None:
    by_kind = {id.partition(":")[0]: id for id in reversed(listed_ids(text(row["id"])))}
    ids = {kind: by_kind[kind] for kind in _OPENCITATIONS_KINDS if kind in by_kind}
    reading.add_links(by_kind.get("omid") or next(iter(ids.values()), ""), ids, [])
