"""Reads JSON objects as rows. They may stand one to a line, in an array, or in the list of an API's page."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from cite_megatron.corpus.batches import Batch
from cite_megatron.corpus.readers.cells import BadValue
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading
from cite_megatron.corpus.readers.sources import papers
from cite_megatron.corpus.readers.sources.layouts import find_layout, unknown_columns, warn_of_unused_names
from cite_megatron.tables.delimited import column_name
from cite_megatron.tables.json_values import json_place, json_values
from cite_megatron.tables.streams import Stream

# JSON under a comment or a Markdown fence is taken too, so that its refusal names the true cause.
_START = re.compile(rb"(?:(?:```|//|#)[^\r\n]*+\s++)*+(?:\{|\[\s*(?:[\[{\]]|null\s*[,\]]))")
_REMEMBERED_LAYOUTS = 4096
# The keys under which a page lists its records, and those that wrap one page or one record.
_LISTS = ("results", "data", "items", "result")
_WRAPPERS = ("message", "resultList", "citedPaper", "citingPaper")


def recognises(head: bytes) -> bool:
    return _START.match(head) is not None


def read(stream: Stream, reading: Reading) -> Iterator[Batch]:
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


def _layout(keys: tuple[str, ...], reading: Reading) -> tuple[Layout, bool]:
    """And whether it is understood. If not, the object may be a paper that lacks a key which others have."""
    if keys not in reading.layouts:
        if len(reading.layouts) == _REMEMBERED_LAYOUTS:
            reading.layouts.clear()
        columns = Columns(keys, reading.options, nested=True)
        known = find_layout(columns)
        reading.layouts[keys] = known or Layout(papers.paper_fields(columns), papers.add_paper), bool(known)
    return reading.layouts[keys]


@functools.lru_cache(maxsize=_REMEMBERED_LAYOUTS)
def _has_id(keys: tuple[str, ...]) -> bool:
    return any(column_name(key) in (*papers.ID_NAMES, "lensid") for key in keys)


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
