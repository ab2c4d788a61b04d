"""Reads Semantic Scholar's papers: the datasets, the API, S2ORC's metadata of 2020 and the older open corpus.

The dataset `papers` has no abstracts and `abstracts` has nothing else, so both give partial records.
The dataset `citations` is an ordinary table of edges.
"""

import re
from typing import Any

from cite_megatron.corpus.batches import Source
from cite_megatron.corpus.ids import spelled_as
from cite_megatron.corpus.readers.cells import id_text, mapping, text
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row
from cite_megatron.corpus.readers.sources.papers import add_paper, paper_fields

ID_NAMES = {"s2_corpus": ["corpusid"], "external": ["externalids"], "access": ["openaccessinfo"]}
_EXTERNAL_KINDS = {
    "medline": "pmid",
    "pubmed": "pmid",
    "pubmedcentral": "pmcid",
    "doi": "doi",
    "corpusid": "s2_corpus",
}


def layout(columns: Columns) -> Layout | None:
    if "id" in columns.chosen:
        return None
    fields = paper_fields(columns)
    if columns.has("paperid") and columns.has("outboundcitations") and columns.has("inboundcitations"):
        return Layout(fields | columns.find({"s2_corpus": ["paperid"]}), _add_numbered)
    if columns.has("outcitations") and columns.has("paperabstract"):
        return Layout(fields | columns.find({"s2_paper": ["id"]}), _add_named)
    if columns.has("id"):
        return None
    fields |= columns.find(ID_NAMES)
    is_answer = {"abstract", "s2_corpus", "external"} & fields.keys() or columns.nested and "title" in fields
    if "paperId" in columns.written and is_answer:
        cited_by = columns.find({"cited_by": ["citations"]}) if columns.nested else {}
        return Layout(fields | {"id": "paperId", "s2_paper": "paperId"} | cited_by, _add_named)
    if "s2_corpus" in fields and (
        columns.has("externalids", "openaccessinfo", "sha") or "corpusId" in columns.written
    ):
        return Layout(fields | columns.find({"s2_paper": ["sha"]}), _add_numbered)
    return None


def external_ids(row: Row) -> dict[str, str]:
    """The ids of a row that has the fields of ID_NAMES, by kind."""
    given = _lowered(_lowered(row.get("access")).get("externalids")) | _lowered(row.get("external"))
    ids = {kind: id for name, kind in _EXTERNAL_KINDS.items() if (id := text(given.get(name)))}
    ids |= {kind: id for kind in ("pmid", "s2_corpus") if (id := id_text(row.get(kind)))}
    return ids | ({"pmid": re.sub(r"v\d+$", "", ids["pmid"])} if "pmid" in ids else {})  # as in 123v1


def _lowered(value: Any) -> dict[str, Any]:
    return {str(key).lower(): each for key, each in mapping(value).items()}


def _add_named(reading: Reading, row: Row) -> None:
    """A paper that is known by its hash."""
    row = {**row, **external_ids(row)}
    if not isinstance(row.get("cited_by"), list):  # a count, in other people's files
        row.pop("cited_by", None)
    add_paper(reading, row, Source.SEMANTIC_SCHOLAR, may_be_partial=True)


def _add_numbered(reading: Reading, row: Row) -> None:
    """A paper that is known by its corpus id, as are the papers that it cites."""
    row = {**row, **external_ids(row)}
    row["id"] = spelled_as("s2_corpus", id_text(row["s2_corpus"]))
    if row.get("references") is not None:
        row["references"] = [
            spelled_as("s2_corpus", each) if isinstance(each, str) and each.isdigit() else each
            for each in reading.id_lists.read(row["references"], numbered=True)
        ]
    if isinstance(row.get("abstract"), str):
        row["abstract"] = row["abstract"].replace(" ::: ", " ")  # S2ORC's mark for a line break
    add_paper(reading, row, Source.SEMANTIC_SCHOLAR, may_be_partial=True)
