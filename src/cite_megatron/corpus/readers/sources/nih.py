"""Reads iCite's metadata, and the JSON that PubMed Central keeps beside each article's XML.

iCite's snapshot and API give edges, under older or newer field names. The JSON gives ids and retractions.
"""

from cite_megatron.corpus.batches import Source
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row
from cite_megatron.corpus.readers.sources.papers import add_links, add_paper, paper_fields

_NAMES = {
    "id": ["pmid"],
    "doi": ["doi"],
    "references": ["citedpmids", "references"],
    "cited_by": ["citedbypmids", "citedby"],
}
_ARTICLE = {
    "id": ["pmcid"],
    "pmcid": ["pmcid"],
    "pmid": ["pmid"],
    "doi": ["doi"],
    "retracted": ["isretracted"],
}


def layout(columns: Columns) -> Layout | None:
    if {"pmcid", "version", "is_retracted"} <= columns.written and not columns.has("abstract", "text"):
        return Layout(columns.find(_ARTICLE), _add_article)
    if not columns.has("citedpmids", "citedbypmids", "citedby") or "abstract" in paper_fields(columns):
        return None
    # The newer API gives the PMID as `_id` too, and sometimes only so.
    fields = ({"id": "_id"} if "_id" in columns.written else {}) | columns.find(_NAMES)
    is_icite = "id" in fields and (columns.has("pmid") or columns.has("citedpmids", "citedbypmids"))
    return Layout(fields | {"pmid": fields["id"]}, add_links) if is_icite else None


def _add_article(reading: Reading, row: Row) -> None:
    add_paper(reading, {**row, "id": row.get("pmid") or row["id"]}, Source.PMC, may_be_partial=True)
