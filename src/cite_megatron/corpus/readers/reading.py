"""What the readers of one input share: its columns, the batches being filled, and their bad records."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from cite_megatron.corpus.batches import (
    ONLY_ADDS,
    Batch,
    ReadOptions,
    RecordBuilder,
    Reference,
    Source,
    deletion_batch,
)
from cite_megatron.corpus.readers.cells import BadValue, KnownFault, flag
from cite_megatron.corpus.readers.references import CountCheck, IdLists, is_numeral
from cite_megatron.errors import InputError
from cite_megatron.progress import printable
from cite_megatron.tables.delimited import Lines, column_name, line_fault
from cite_megatron.tables.streams import MAX_RECORD_BYTES, Stream

Row = Mapping[str, Any]  # values by field
Holds = Literal["records", "references"]
# For each field, patterns of `column_name`s, the likeliest first.
Names = Mapping[str, Sequence[str]]

_TOO_LARGE = f"the record is over {MAX_RECORD_BYTES >> 20} MiB; remove it"


class Columns:
    def __init__(self, written: Iterable[str], options: ReadOptions, nested: bool):
        """`nested` says whether values may be lists and objects, as they cannot in delimited text."""
        hidden = column_name(options.columns.get("ignore", ""))
        self.written = frozenset(each for each in written if not hidden or column_name(each) != hidden)
        self.edges_only, self.nested = options.edges_only, nested
        # Of `id` and `_id`, the plainer spelling stands.
        spellings = sorted(self.written, key=lambda column: (len(column), column), reverse=True)
        self._by_name = dict(sorted({column_name(column): column for column in spellings}.items()))
        self._by_name.pop("", None)
        # What --column names, where this file has it.
        self.chosen = {
            field: column
            for field, name in options.columns.items()
            if (column := name if name in self.written else self._by_name.get(column_name(name)))
        }

    def has(self, *names: str) -> bool:
        """Whether any of these `column_name`s is there."""
        return any(name in self._by_name for name in names)

    def find(self, names: Names) -> dict[str, str]:
        """The column of each field that has one. A column that --column names wins."""
        found = {}
        for field, patterns in names.items():
            matches = (
                column
                for pattern in patterns
                for name, column in self._by_name.items()
                if re.fullmatch(pattern, name)
            )
            if column := self.chosen.get(field) or next(matches, None):
                found[field] = column
        return found


@dataclass(frozen=True)
class Layout:
    """How rows with certain columns are read."""

    columns: Mapping[str, str]  # the column of each field
    add: Callable[["Reading", Row], None]
    holds: Holds = "records"
    # A faster way for whole columns of plain ids, which it is given in the order of `columns`.
    bulk: Callable[[Sequence[pa.Array]], Batch] | None = None


class Reading:
    def __init__(self, options: ReadOptions):
        self.options = options
        self.builder = RecordBuilder(skip_bad=options.skip_bad)
        self.full_texts = RecordBuilder(full_text=True, skip_bad=options.skip_bad)
        self.id_lists = IdLists()
        self.deleted: list[str] = []
        self.layouts: dict[tuple[str, ...], tuple[Layout, bool]] = {}  # of JSON objects, by their keys
        self._counts: dict[tuple[str, str], CountCheck] = {}  # by field and column
        self._id_column = ""

    def add_row(self, layout: Layout, row: Row) -> None:
        self._id_column = self._id_column or layout.columns.get("id", "")
        if "retracted" in row and flag(row["retracted"]) is None:
            column = layout.columns["retracted"]
            raise BadValue(
                f"{repr(row['retracted'])[:60]} in the column {column!r} is no known yes or no; write true "
                f"or false, or give {_flag('ignore', column)} if the column says nothing of retractions"
            )
        for field in ("references", "cited_by"):
            if field in row and not isinstance(row[field], list):
                if (key := (field, layout.columns[field])) not in self._counts:
                    self._counts[key] = CountCheck(key[1])
                self._counts[key].see(row[field], (row.get("id"), row.get("pmid")))
        layout.add(self, row)

    def refuse_counts(self, name: str) -> None:
        """For the end of a table, since any row may show that a column holds lists."""
        for (field, column), check in self._counts.items():
            is_named = column_name(self.options.columns.get(field, "")) == column_name(column)
            if check.may_be_count() and not is_named:
                raise InputError(
                    f"{name}: each cell of the column {column!r} is one number, which may be a count; give "
                    f"{_flag('ignore', column)} if it is, or {_flag(field, column)} if the numbers are ids"
                )
        self._counts.clear()

    def add_records(
        self, stream: Stream, start: str, add: Callable[["Reading", list[str]], None]
    ) -> Iterator[Batch]:
        """For text whose records open with a line that matches `start`. `add` is given each one's lines."""
        for first, lines in self._records(stream, re.compile(start)):
            try:
                add(self, lines)
            except BadValue as error:
                self.bad(f"{stream.name}, line {first + error.line}", str(error))
            yield from self.take(only_if_full=True)

    def _records(self, stream: Stream, start: re.Pattern[str]) -> Iterator[tuple[int, list[str]]]:
        record: list[str] = []  # empty above the first record, and in the rest of a bad one
        first = characters = 0
        for number, line in enumerate(Lines(stream.file), 1):
            line = line.removeprefix("\ufeff")  # where files were joined end to end
            if start.match(line):
                if record:
                    yield first, record
                record, first, characters = [], number, 0
            elif not record:
                continue
            record.append(line or "\n")
            characters += len(line)
            if cause := _TOO_LARGE if characters > MAX_RECORD_BYTES else line_fault(line):
                self.bad(f"{stream.name}, line {number}", cause)
                record = []
        if record:
            yield first, record

    def own_id(self, id: Any) -> Any:
        """An id or a reference of a table that does not call its numbers PMIDs."""
        if not self.options.id_prefix:
            return id
        if not isinstance(id, str):
            return tuple(map(self.own_id, id))
        return self.options.id_prefix + id.removesuffix(".0") if is_numeral(id) else id

    def expect_papers(self, name: str) -> None:
        """For a format that --citations does not take."""
        if self.options.edges_only:
            raise InputError(f"{name}: is not a table of edges; give it as an input, without --citations")

    def add_links(self, id: str, ids: Mapping[str, str], references: Sequence[Reference]) -> None:
        """Takes a paper's edges and ids, and nothing that would make it a paper of the corpus."""
        self.builder.add_edges([id] * len(references), references)
        if id and any(each and each != id for each in ids.values()):
            self.builder.add(Source.LINKS, id, "", ids=ids, lacks=ONLY_ADDS)

    def bad(self, place: str, cause: str, of: Holds = "records", known: bool = False) -> None:
        """Raises an error, unless bad records are to be left out and listed."""
        self.builder.bad(InputError(printable(f"{place}: {cause}")), of, known)

    def bad_value(self, place: str, error: BadValue, layout: Layout) -> None:
        self.bad(place, str(error), layout.holds, known=isinstance(error, KnownFault))

    def take(self, only_if_full: bool = False) -> Iterator[Batch]:
        for batch in self.builder.take(only_if_full):
            batch.id_column = self._id_column
            yield batch
        yield from self.full_texts.take(only_if_full)
        if len(self.deleted) > (1 << 20 if only_if_full else 0):
            yield deletion_batch(self.deleted)
            self.deleted = []


def _flag(field: str, column: str) -> str:
    return f"--column {shlex.quote(f'{field}={column}')}"
