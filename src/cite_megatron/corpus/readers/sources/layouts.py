"""Finds the source that understands a table's columns, or says what the table lacks."""

from collections.abc import Iterable, Sequence

from cite_megatron.corpus.batches import ReadOptions
from cite_megatron.corpus.readers.reading import Columns, Layout
from cite_megatron.corpus.readers.sources import (
    crossref,
    edges,
    exports,
    nih,
    openalex,
    opencitations,
    papers,
    s2orc,
    semantic_scholar,
)
from cite_megatron.errors import InputError
from cite_megatron.progress import log, printable

# Each has `layout(columns)`, and the first that knows the columns reads the rows.
SOURCES = (openalex, s2orc, semantic_scholar, crossref, opencitations, exports, nih, papers, edges)
_LISTED_COLUMNS = 60


def find_layout(columns: Columns) -> Layout | None:
    # Whoever names both ends of an edge knows what the table is, unless its rows are papers too.
    if {"citing", "cited"} <= columns.chosen.keys() and not papers.layout(columns):
        return edges.layout(columns)
    return next(filter(None, (source.layout(columns) for source in SOURCES)), None)


def unknown_columns(name: str, columns: Sequence[str], options: ReadOptions) -> InputError:
    if options.edges_only:
        advice = (
            "edges need columns named citing and cited, or two columns of ids and no header; "
            "say which is which with --column citing=NAME --column cited=NAME"
        )
    elif {"PMID", "Journal/Book"} <= set(columns):
        advice = "PubMed's CSV export has no abstracts; save the search in the format named PubMed"
    else:
        advice = (
            "papers need an id and an abstract; name their columns with --column id=NAME "
            "--column abstract=NAME, or give a table of edges with --citations"
        )
    return InputError(f"{name}: found {_listed(columns)}, but {advice}")


def warn_of_unused_names(name: str, columns: Iterable[str], layout: Layout, options: ReadOptions) -> None:
    """Every file is given every --column, so a name is missed only where its field would have been read."""
    columns = list(columns)
    found = Columns(columns, options, nested=False).chosen
    for field, wanted in options.columns.items():
        if layout.holds == "references":
            is_read = field in ("citing", "cited")
        else:
            is_read = field in ("id", "references", "cited_by") or "abstract" in layout.columns
            is_read &= field not in ("citing", "cited")
        if is_read and field not in (*found, "ignore"):
            message = f"{name}: has no column {wanted!r} for --column {field}; it has {_listed(columns)}"
            log.warning("%s", printable(message))


def _listed(columns: Sequence[str]) -> str:
    more = f" and {len(columns) - _LISTED_COLUMNS:,} more" if len(columns) > _LISTED_COLUMNS else ""
    return ", ".join(repr(column[:40]) for column in columns[:_LISTED_COLUMNS]) + more or "nothing"
