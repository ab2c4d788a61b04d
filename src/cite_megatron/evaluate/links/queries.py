"""Reads the papers that want references: new abstracts, or ids of a corpus's papers."""

import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cite_megatron.corpus.batches import ReadOptions, plain_text
from cite_megatron.corpus.ids import ID_KINDS, spelled_as
from cite_megatron.corpus.readers import cells
from cite_megatron.corpus.readers.generic import paper_fields
from cite_megatron.corpus.readers.reading import Columns
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.template import Template
from cite_megatron.errors import InputError
from cite_megatron.evaluate.links.papers import look_like_ids
from cite_megatron.evaluate.links.tables import Rows, first_cells, read_table
from cite_megatron.tables.delimited import column_name

_FIRST = "first"  # as in a table of pairs, it holds a whole paper's text or an id
_WANTED = "a column first, abstract or id, and perhaps title and year"


@dataclass(frozen=True)
class Query:
    name: str  # its cell under `first`, or else its id, its abstract or its title
    id: str
    text: str
    title: str
    year: int | None
    node: int = -1  # the paper of the corpus that has its id
    is_whole: bool = False  # its name is the paper as the model reads it, so no template applies


def read_queries(file: Path, corpus: Corpus, template: Template) -> list[Query]:
    """A row that lacks the text which the template needs stands for the corpus's paper of its id."""
    header, rows = read_table(file, _is_header, _WANTED)
    if not header and rows and not any(any(row[1:]) for _, row in rows):  # a bare list
        header = ["id"] if look_like_ids([row[0] for _, row in rows]).all() else []
    places = _places(file, header, rows)
    records = [{field: row[at] for field, at in places.items()} for _, row in rows]
    if _FIRST in places:
        firsts = np.array([record[_FIRST].strip() for record in records], object)
        are_ids = look_like_ids(firsts.tolist())
        are_ids[~are_ids] = corpus.find(firsts[~are_ids].tolist()) >= 0  # an id may be several words
        records = list(map(_with_first, records, are_ids))
    queries = [_query(place, record) for (place, _), record in zip(rows, records, strict=True)]
    needed = "title" if template.title_alone else "abstract"
    nodes = corpus.find([query.id for query in queries]).tolist()
    like_ids = look_like_ids([query.text for query in queries])
    by_id = []
    for at, ((place, _), query) in enumerate(zip(rows, queries, strict=True)):
        queries[at] = replace(query, node=nodes[at])
        if query.text and like_ids[at]:
            raise InputError(
                f"{place}: {query.text!r:.60} looks like an id, not an abstract; put ids in a column named id"
            )
        if query.is_whole or (query.title if template.title_alone else query.text):
            continue
        if nodes[at] < 0:
            named = f"{query.name!r:.60} names no single paper of {corpus.path}" if query.id else "no id"
            raise InputError(f"{place}: has no {needed}, and {named}; fill it in, or remove the row")
        by_id.append(at)
    stored = corpus.take([nodes[at] for at in by_id], ["text", "title", "year"]).to_pylist()
    for at, paper in zip(by_id, stored, strict=True):
        if template.title_alone and not paper["title"]:
            raise InputError(f"{rows[at][0]}: has no title, nor has the corpus; the model reads titles alone")
        year = queries[at].year or paper["year"]
        queries[at] = replace(queries[at], text=paper["text"], title=paper["title"], year=year)
    return queries


def _fields(header: list[str]) -> dict[str, str]:
    """The other columns have the names that `ingest` knows."""
    found = paper_fields(Columns(header, ReadOptions(), nested=False))
    found |= {column_name(name): name for name in header if column_name(name) == _FIRST}
    wanted = _FIRST, "abstract", "title", "year", "id", *ID_KINDS
    return {field: found[field] for field in wanted if field in found}


def _is_header(names: list[str]) -> bool:
    return bool(_fields(names).keys() - {"year"})


def _places(file: Path, header: list[str], rows: Rows) -> dict[str, int]:
    if not _is_header(header):
        raise InputError(f"{file}: needs {_WANTED}; it has {first_cells(header, rows)}")
    if not rows:
        raise InputError(f"{file}: has no queries below its header")
    fields, names = _fields(header), list(map(column_name, header))
    if _FIRST in fields and "second" in names:
        raise InputError(f"{file}: holds pairs; leave out --top to score them, or remove the column second")
    if _FIRST in fields and "abstract" in fields:
        raise InputError(f"{file}: has both first and {fields['abstract']!r:.60}; rename one")
    for column in fields.values():
        if names.count(column_name(column)) > 1:
            raise InputError(f"{file}: two columns are named {column!r:.60}; rename one")
    if any(fields.get(kind) == fields.get("id") for kind in fields if kind in ID_KINDS):
        # Its name says which kind of id a bare number is, so it is read as that kind, and still first.
        own = fields.pop("id")
        fields = dict(sorted(fields.items(), key=lambda item: item[1] != own))
    return {field: header.index(column) for field, column in fields.items()}


def _with_first(row: dict[str, str], is_id: bool) -> dict[str, str]:
    if not row[_FIRST].strip():
        return row
    others = {field: cell for field, cell in row.items() if field not in ("id", *ID_KINDS)}
    return others | {"id": row[_FIRST]} if is_id else row | {"abstract": row[_FIRST]}


def _query(place: str, row: dict[str, str]) -> Query:
    try:
        ids = ((kind, cells.id_text(cell)) for kind, cell in row.items() if kind in ("id", *ID_KINDS))
        kind, id = next(((kind, id) for kind, id in ids if id), ("id", ""))
        text, title = cells.abstract(row.get("abstract")), cells.text(row.get("title"))
        date = cells.text(row.get("year"))
        year = cells.year(date)
    except cells.BadValue as error:
        raise InputError(f"{place}: {error}") from None
    except cells.NotProse as error:
        raise InputError(f"{place}: the abstract {str(error)!r} is data, not prose; give its text") from None
    if date and year is None:
        raise InputError(f"{place}: {date!r:.60} shows no year; write four digits, or leave the cell empty")
    looked_up = id if kind == "id" else spelled_as(kind, id)
    first = row[_FIRST] if row.get(_FIRST, "").strip() else ""
    text, title = _plain(text), _plain(title)
    name, is_whole = first or id or text or title, bool(first and text and not title)
    return Query(name, looked_up, text, title, year, is_whole=is_whole)


def _plain(text: str) -> str:
    """Some systems save an accent apart from its letter, which would make another word of it."""
    return plain_text(unicodedata.normalize("NFC", text))
