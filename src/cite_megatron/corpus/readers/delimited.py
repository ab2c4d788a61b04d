"""Reads the rows of delimited text: CSV, TSV and the like."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from cite_megatron.corpus.batches import Batch
from cite_megatron.corpus.ids import OTHER_KIND, clean_ids, id_keys, kinds_of
from cite_megatron.corpus.readers.cells import BadValue
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading
from cite_megatron.corpus.readers.sources import edges
from cite_megatron.corpus.readers.sources.layouts import find_layout, unknown_columns, warn_of_unused_names
from cite_megatron.errors import InputError
from cite_megatron.tables.delimited import Table, column_name, is_text
from cite_megatron.tables.streams import Stream

# What a column's name has, and a paper's id has not. An id with a slash is a DOI or an address.
_NAME_LIKE = re.compile(r"[^\d/]*|[^/]*(cit(ed|es|ing|ation)|referenc|source|target|[\W_]id$)[^/]*", re.I)


def recognises(head: bytes) -> bool:
    return not head.startswith(b"<") and b"\0" not in head[:100]


def read(stream: Stream, reading: Reading) -> Iterator[Batch]:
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
    return edges.named_layout("citing", "cited")


def _are_standard(cells: Iterable[str]) -> np.ndarray:
    """Whether each is an id of a known kind, such as a PMID or a DOI."""
    ids = clean_ids([cell if is_text(cell) else "" for cell in cells], spoilt=[])
    return kinds_of(id_keys(ids), ids) != OTHER_KIND
