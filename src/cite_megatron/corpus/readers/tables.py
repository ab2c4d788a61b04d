"""Reads the rows of delimited text, JSON and Parquet, by the layout that understands their columns.

JSON objects may stand one to a line, in an array, or in the list of an API's page.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cite_megatron.corpus.batches import Batch, ReadOptions
from cite_megatron.corpus.ids import OTHER_KIND, clean_ids, id_keys, kinds_of
from cite_megatron.corpus.readers.cells import BadValue
from cite_megatron.corpus.readers.exports import exports_layout
from cite_megatron.corpus.readers.generic import (
    ID_NAMES,
    add_paper,
    edges_layout,
    named_layout,
    paper_fields,
    papers_layout,
)
from cite_megatron.corpus.readers.indexes import (
    crossref_layout,
    nih_layout,
    openalex_layout,
    opencitations_layout,
)
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading
from cite_megatron.corpus.readers.semantic_scholar import s2orc_layout, semantic_scholar_layout
from cite_megatron.errors import InputError
from cite_megatron.progress import log, printable
from cite_megatron.tables.delimited import Table, are_plain_ids, column_name, is_text
from cite_megatron.tables.json_values import json_place, json_values
from cite_megatron.tables.parquet import NOT_UTF8, PYTHON_ROWS, BoundedFile, open_parquet, python_rows
from cite_megatron.tables.streams import Stream

# The first that knows the columns reads the rows.
LAYOUTS = (
    openalex_layout,
    s2orc_layout,
    semantic_scholar_layout,
    crossref_layout,
    opencitations_layout,
    exports_layout,
    nih_layout,
    papers_layout,
    edges_layout,
)
_LISTED_COLUMNS = 60

# What a column's name has, and a paper's id has not. An id with a slash is a DOI or an address.
_NAME_LIKE = re.compile(r"[^\d/]*|[^/]*(cit(ed|es|ing|ation)|referenc|source|target|[\W_]id$)[^/]*", re.I)

# JSON under a comment or a Markdown fence is taken too, so that its refusal names the true cause.
_JSON_START = re.compile(rb"(?:(?:```|//|#)[^\r\n]*+\s++)*+(?:\{|\[\s*(?:[\[{\]]|null\s*[,\]]))")
_REMEMBERED_LAYOUTS = 4096
# The keys under which a page lists its records, and those that wrap one page or one record.
_LISTS = ("results", "data", "items", "result")
_WRAPPERS = ("message", "resultList", "citedPaper", "citingPaper")

_BULK_ROWS = 1 << 20


def find_layout(columns: Columns) -> Layout | None:
    # Whoever names both ends of an edge knows what the table is, unless its rows are papers too.
    if {"citing", "cited"} <= columns.chosen.keys() and not papers_layout(columns):
        return edges_layout(columns)
    return next(filter(None, (layout(columns) for layout in LAYOUTS)), None)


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


def is_delimited(head: bytes) -> bool:
    return not head.startswith(b"<") and b"\0" not in head[:100]


def read_delimited(stream: Stream, reading: Reading) -> Iterator[Batch]:
    options = reading.options

    def layout_of(names: list[str]) -> Layout | None:
        return find_layout(Columns(names, options, nested=False))

    def on_fault(place: str, cause: str) -> None:
        reading.bad(place, cause, layout.holds)

    table = Table(
        stream.file, stream.name, lambda names: bool(layout_of(names)), spelling=str.strip, on_fault=on_fault
    )
    layout = (table.header and layout_of(table.header)) or _without_header(table, reading)
    assert table.header is not None
    warn_of_unused_names(stream.name, table.header, layout, options)
    positions = {field: table.header.index(column) for field, column in layout.columns.items()}
    names = [column_name(column) for column in table.header]
    for field, at in positions.items():
        # --column tells two spellings apart.
        if (table.header.count(table.header[at]) if field in options.columns else names.count(names[at])) > 1:
            raise InputError(f"{stream.name}: two columns are named {names[at]}; rename one")
    if layout.bulk and not options.id_prefix:
        yield from map(layout.bulk, table.plain_ids(list(positions.values())))
    for line, cells in table.rows():
        try:
            reading.add_row(layout, {field: cells[at] for field, at in positions.items()})
        except BadValue as error:
            reading.bad_value(table.place(line), error, layout)
        yield from reading.take(only_if_full=True)


def is_json(head: bytes) -> bool:
    return _JSON_START.match(head) is not None


def read_json(stream: Stream, reading: Reading) -> Iterator[Batch]:
    options = reading.options

    understood: Layout | None = None
    seen: dict[str, Any] = {}  # some of the keys, for messages
    values = json_values(stream, reading.bad, _LISTS, _WRAPPERS)
    records = ((line, *record) for line, at, value in values for record in _unwrapped(value, at))
    for line, number, item in records:
        if item is None:  # Semantic Scholar's answer for an id that it does not know
            reading.builder.drop("no_id", f"null in line {line}")
        elif not isinstance(item, dict):
            reading.bad(json_place(stream, line, number), "expected an object for each paper or edge")
        else:
            layout, is_known = _layout(tuple(item), reading)
            understood = layout if is_known else understood
            if len(seen) < 1000 and (options.columns or not understood):
                seen |= dict.fromkeys(item)
            try:
                reading.add_row(layout, {field: item[key] for field, key in layout.columns.items()})
            except BadValue as error:
                reading.bad_value(json_place(stream, line, number), error, layout)
        yield from reading.take(only_if_full=True)
    if understood:
        warn_of_unused_names(stream.name, seen, understood, options)
    elif seen:
        raise unknown_columns(stream.name, list(seen), options)


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1")


def read_parquet(stream: Stream, reading: Reading) -> Iterator[Batch]:
    with open_parquet(stream) as file:
        yield from _parquet_batches(file, stream, reading)


def _listed(columns: Sequence[str]) -> str:
    more = f" and {len(columns) - _LISTED_COLUMNS:,} more" if len(columns) > _LISTED_COLUMNS else ""
    return ", ".join(repr(column[:40]) for column in columns[:_LISTED_COLUMNS]) + more or "nothing"


def _without_header(table: Table, reading: Reading) -> Layout:
    """Gives a header to two columns of edges that have none. Any other table without one is refused."""
    rows = table.first_rows()
    filled = [[cell for cell in cells if cell] for _, cells in rows]
    # The rows above it are comments or a title.
    first = next((at for at, cells in enumerate(filled) if len(cells) > 1 and cells[0][0] != "#"), None)
    if first is None or not reading.options.edges_only or len(filled[first]) != 2:
        widest = max(filled, key=len, default=[])
        raise unknown_columns(table.name, widest, reading.options)
    # A header that is not understood may name the cited paper first, so it must never pass for an edge.
    later = {cell for cells in filled[first + 1 :] for cell in cells}
    is_unlike_the_rest = bool(later) and _are_standard(later).all() and not _are_standard(filled[first]).any()
    if (is_unlike_the_rest or any(map(_NAME_LIKE.fullmatch, filled[first]))) and later.isdisjoint(
        filled[first]
    ):
        raise unknown_columns(table.name, filled[first], reading.options)
    comment = " ".join(filled[first - 1]).lstrip("# ").split() if first else []
    if len(comment) == 2 and re.search("cit(ed|es|ing)|referenc|source|target", " ".join(comment), re.I):
        raise unknown_columns(table.name, comment, reading.options)
    line, cells = rows[first]
    ends = iter(["citing", "cited"])
    table.start_at(line, [next(ends) if cell else "" for cell in cells])
    return named_layout("citing", "cited")


def _are_standard(cells: Iterable[str]) -> np.ndarray:
    """Whether each is an id of a known kind, such as a PMID or a DOI."""
    ids = clean_ids([cell if is_text(cell) else "" for cell in cells], spoilt=[])
    return kinds_of(id_keys(ids), ids) != OTHER_KIND


def _layout(keys: tuple[str, ...], reading: Reading) -> tuple[Layout, bool]:
    """And whether it is understood. If not, the object may be a paper that lacks a key which others have."""
    if keys not in reading.layouts:
        if len(reading.layouts) == _REMEMBERED_LAYOUTS:
            reading.layouts.clear()
        columns = Columns(keys, reading.options, nested=True)
        known = find_layout(columns)
        reading.layouts[keys] = known or Layout(paper_fields(columns), add_paper), bool(known)
    return reading.layouts[keys]


@functools.lru_cache(maxsize=_REMEMBERED_LAYOUTS)
def _has_id(keys: tuple[str, ...]) -> bool:
    return any(column_name(key) in (*ID_NAMES, "lensid") for key in keys)


def _unwrapped(value: Any, number: int = 0) -> list[tuple[int, Any]]:
    """The records in a value, each with its number."""
    if isinstance(value, dict) and not _has_id(tuple(value)):
        for key in _LISTS:
            if isinstance(listed := value.get(key, 0), list | None):  # Semantic Scholar withholds some pages
                return [record for at, each in enumerate(listed or (), 1) for record in _unwrapped(each, at)]
        # A citation that has both of its papers would lose one.
        if len(inside := [key for key in _WRAPPERS if isinstance(value.get(key), dict)]) == 1:
            return _unwrapped(value[inside[0]], number)
    return [(number, value)]


def _parquet_batches(file: BoundedFile, stream: Stream, reading: Reading) -> Iterator[Batch]:
    layout = find_layout(Columns(file.names, reading.options, nested=True))
    if layout is None:
        raise unknown_columns(stream.name, file.names, reading.options)
    warn_of_unused_names(stream.name, file.names, layout, reading.options)
    done = 0
    for rows in file.batches(set(layout.columns.values()), _BULK_ROWS if layout.bulk else PYTHON_ROWS):
        if layout.bulk and not reading.options.id_prefix and (ids := _plain_ids(rows, layout)):
            yield layout.bulk(ids)
        else:
            for number, row in enumerate(python_rows(rows), done + 1):
                try:
                    if row is None:
                        raise BadValue(NOT_UTF8)
                    reading.add_row(layout, {field: row[column] for field, column in layout.columns.items()})
                except BadValue as error:
                    reading.bad_value(f"{stream.name}, row {number}", error, layout)
            yield from reading.take(only_if_full=True)
        done += len(rows)


def _plain_ids(rows: pa.RecordBatch, layout: Layout) -> list[pa.Array] | None:
    columns = [rows[column] for column in layout.columns.values()]
    try:
        whole = [ids.cast(pa.int64()) if pa.types.is_floating(ids.type) else ids for ids in columns]
        strings = [ids.cast(pa.string()) for ids in whole]
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return strings if all(map(are_plain_ids, strings)) else None
