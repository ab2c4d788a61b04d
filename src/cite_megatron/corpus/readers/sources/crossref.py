"""Reads Crossref's works, from its API or its public data file."""

import re
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import ParseError, fromstring

from cite_megatron.corpus.batches import Source
from cite_megatron.corpus.readers.cells import mapping, objects, text, without_markup
from cite_megatron.corpus.readers.passages import TooDeep, abstract_text
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row
from cite_megatron.corpus.readers.references import ids_in_text
from cite_megatron.corpus.readers.sources.papers import add_paper, paper_fields

_ITS_OWN = {"reference", "reference-count", "issued", "published", "indexed", "deposited", "container-title"}
_SELECTED = {"DOI", "title", "abstract", "type", "URL", "author", "score"}  # as `select=` may leave a work
_NAMES = {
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


def layout(columns: Columns) -> Layout | None:
    is_work = columns.nested and "DOI" in columns.written and not columns.has("id", "pmid", "references")
    if is_work and (columns.written & _ITS_OWN or columns.written <= _SELECTED):
        return Layout(paper_fields(columns) | columns.find(_NAMES), _add_work)
    return None


def _add_work(reading: Reading, row: Row) -> None:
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
