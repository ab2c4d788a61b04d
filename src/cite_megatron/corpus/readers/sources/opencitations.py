"""Reads OpenCitations, whose cells list several ids of one paper: "omid:br/0612 doi:10.1000/a pmid:123".

The Index is a table of edges. Its dump names papers by OMID alone, and Meta says which papers those are.
"""

import re

from cite_megatron.corpus.readers.cells import text
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row

_KINDS = ("pmid", "doi", "pmcid", "openalex")
_ID = re.compile(r"[a-z]+:\S+")
_ID_OF_AN_INDEX = re.compile(r"\w+ => (\S+?);?(?:\s|$)")  # the first API: "coci => 10.1000/a; poci => 123"


def ids_in(cell: str) -> tuple[str, ...]:
    """The ids of a cell that lists some, the most widely known first. Empty for any other cell."""
    if not all(map(_ID.fullmatch, ids := cell.split())):
        return tuple(_ID_OF_AN_INDEX.findall(cell))
    return tuple(sorted(ids, key=lambda id: (not id.startswith("pmid:"), not id.startswith("doi:"), id)))


def layout(columns: Columns) -> Layout | None:
    if {"id", "pub_date", "venue", "editor"} <= columns.written and not columns.has("abstract"):
        return Layout({"id": "id"}, _add_ids)
    return None


def _add_ids(reading: Reading, row: Row) -> None:
    by_kind = {id.partition(":")[0]: id for id in reversed(ids_in(text(row["id"])))}
    ids = {kind: by_kind[kind] for kind in _KINDS if kind in by_kind}
    reading.add_links(by_kind.get("omid") or next(iter(ids.values()), ""), ids, [])
