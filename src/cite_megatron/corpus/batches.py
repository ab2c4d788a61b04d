"""What every reader yields: batches of records, edges or deletions, with an account of what it left out."""

import enum
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cite_megatron.corpus.ids import ID_KINDS, KIND_NAMES, Keys, clean_ids, id_keys
from cite_megatron.errors import InputError

PAPER_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.string(),
        "title": pa.string(),
        "year": pa.int16(),
        "languages": pa.list_(pa.string()),
        "publication_types": pa.list_(pa.string()),
        "mesh": pa.list_(pa.string()),
    }
)
# What `--column FIELD=NAME` may name.
COLUMN_FIELDS = (
    *("id", "abstract", "title", "year", "references", "citing", "cited", "cited_by"),
    *("languages", "publication_types", "mesh", "retracted", *ID_KINDS, "ignore"),
)

# One id, or several ids of one paper. The first that names a paper of the corpus counts.
Reference = str | Sequence[str]
# The ids of an edge's two ends. A few of each batch are kept as text, to serve as examples in warnings.
SampleEdge = list[list[str]]
SAMPLE_EDGES = 16
ONLY_ADDS = 255  # see `RecordBuilder.add`
SKIP_ADVICE = " (--skip-bad leaves such records out)"

_RETRACTED_TYPES = ("retracted publication", "retracted")
_BATCH_RECORDS = 1 << 15
_BATCH_CHARACTERS = 48 << 20
_BATCH_EDGES = 1 << 20


class Source(enum.IntEnum):
    """Who wrote a record, the most trusted first. Parts store these numbers."""

    PUBMED = 0
    MEDLINE = 1  # PubMed's export, which lists no references and so must not replace its XML
    EUROPE_PMC = 2
    OPENALEX = 3
    SEMANTIC_SCHOLAR = 4
    CROSSREF = 5
    LENS = 6
    WEB_OF_SCIENCE = 7
    SCOPUS = 8
    DIMENSIONS = 9
    TABLE = 20
    BIBLIOGRAPHY = 21  # RIS and BibTeX
    PMC = 25
    S2ORC = 26
    LINKS = 31  # only says which ids belong together, as iCite does


@dataclass(frozen=True)
class ReadOptions:
    edges_only: bool = False  # the file was given to --citations
    columns: Mapping[str, str] = field(default_factory=dict)  # the name of a column, by COLUMN_FIELDS
    skip_bad: bool = False
    id_prefix: str = ""  # for the bare numbers of a table that does not call them PMIDs


@dataclass
class Batch:
    """`records` has PAPER_SCHEMA's columns (an empty `text` is no abstract), and:

    - `references`: a list of references for each record;
    - `version`: the publisher's version of the record, or 0;
    - `retracted`, and `deletion` for a row that only says that the earlier records of its id are deleted;
    - `source` and `lacks` (see `RecordBuilder.add`), unless the records are PubMed's;
    - any of KIND_NAMES: the record's other ids, as written. A bare number under `id` is a PMID if PubMed
      gives it, or if it stands under `pmid` too.

    `edges` has the references `citing` and `cited`. `passages` comes with full texts only, and has `record`
    (a row of `records`), the reference `cited`, and `text`. A column of references holds keys, or lists of
    keys if some reference has several ids. `deletions` are keys that are deleted wherever their records come.
    """

    records: pa.Table | None = None
    edges: pa.Table | None = None
    passages: pa.Table | None = None
    deletions: Keys | None = None
    dropped_records: Counter[str] = field(default_factory=Counter)
    dropped_references: Counter[str] = field(default_factory=Counter)
    record_examples: dict[str, str] = field(default_factory=dict)  # of what was dropped, by cause
    reference_examples: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # the place and fault of each bad record
    sample_edges: list[SampleEdge] = field(default_factory=list)
    id_column: str = ""  # for messages


def plain_text(text: str) -> str:
    return " ".join(text.split())


def first_year(date: str) -> int | None:
    """The first year in a date of any spelling, such as "Winter 2016-2017", "3/1/2016" or "20160301"."""
    found = re.search(r"(?<![0-9])((?:1[5-9]|2[01])[0-9]{2})(?:[0-9]{2}){0,2}(?![0-9])", date)
    return int(found[1]) if found else None


def edge_batch(
    citing: Sequence[Reference] | pa.Array, cited: Sequence[Reference] | pa.Array, skip_bad: bool = False
) -> Batch:
    """An Arrow array holds strings, or lists of strings."""
    spoilt: list[str] = []
    ends = [_clean_references(end, spoilt if skip_bad else None) for end in (citing, cited)]
    keys = [_reference_keys(end) for end in ends]
    whole = _has_id(keys[0]) & _has_id(keys[1])
    edges = pa.table(keys, names=["citing", "cited"])
    lost = len(whole) - int(whole.sum())
    bad = min(lost, len(spoilt))
    batch = Batch(edges=edges.filter(whole) if lost else edges, skipped=spoilt)
    batch.dropped_references = +Counter(no_id=lost - bad, bad=bad)
    if lost:
        first = " citing ".join(repr(end[int(whole.argmin())].as_py()) for end in ends)
        batch.reference_examples = {"no_id": first, "bad": spoilt[0] if spoilt else ""}
    batch.sample_edges = sample_edges(ends[0], np.arange(len(whole) + 1), ends[1])
    return batch


def sample_edges(citing: pa.Array, bounds: np.ndarray, cited: pa.Array) -> list[SampleEdge]:
    """Row n of `citing` cites those from `bounds[n]` up to `bounds[n + 1]`."""
    # Steps of the golden ratio fall evenly over the rows, and in step with no pattern in them.
    spread = np.arange(SAMPLE_EDGES) * 0.618034 % 1 * len(cited)
    rows = np.unique(spread.astype(int)) if len(cited) > SAMPLE_EDGES else np.arange(len(cited))
    ends = citing.take(np.searchsorted(bounds, rows, "right") - 1).to_pylist(), cited.take(rows).to_pylist()
    pairs = (pair for pair in zip(*ends, strict=True) if all(pair))
    return [[[id[:200] for id in ([end] if isinstance(end, str) else end)] for end in pair] for pair in pairs]


def deletion_batch(ids: Sequence[str] | pa.Array) -> Batch:
    """Deletes the records that have these ids as their own, whether they are read before or after."""
    keys = id_keys(clean_ids(ids))
    return Batch(deletions=keys[keys != 0])


def _clean_references(references: Sequence[Reference] | pa.Array, spoilt: list[str] | None) -> pa.Array:
    if not isinstance(references, pa.Array):
        if set(map(type, references)) <= {str, type(None)}:
            references = pa.array(references, pa.string())
        else:
            lists = [[each] if isinstance(each, str) else each for each in references]
            references = pa.array(lists, pa.list_(pa.string()))
    if not pa.types.is_list(references.type):
        return clean_ids(references, spoilt)
    return _lists(references.value_lengths().fill_null(0), clean_ids(references.flatten(), spoilt))


def _reference_keys(references: pa.Array) -> pa.Array:
    if pa.types.is_list(references.type):
        return pa.ListArray.from_arrays(references.offsets, id_keys(references.values))
    return pa.array(id_keys(references))


def _has_id(keys: pa.Array) -> np.ndarray:
    if not pa.types.is_list(keys.type):
        return keys.to_numpy() != 0
    owners = pc.list_parent_indices(keys).to_numpy()[keys.values.to_numpy() != 0]
    return np.bincount(owners, minlength=len(keys)) > 0


def _lists(lengths: Any, values: Any) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), values)


class RecordBuilder:
    """Gathers records and edges one at a time, for the readers written in Python."""

    def __init__(self, full_text: bool = False, skip_bad: bool = False):
        self._full_text, self._skip_bad = full_text, skip_bad
        self._clear()

    def _clear(self) -> None:
        self._batch = Batch()
        self.dropped_records = self._batch.dropped_records
        self.dropped_references = self._batch.dropped_references
        self._rows: list[tuple[Any, ...]] = []
        self._flags: list[tuple[bool, int, int]] = []
        self._ids: list[Mapping[str, str]] = []
        self._references: list[Reference] = []
        self._reference_counts: list[int] = []
        self._passages: list[tuple[int, Reference, str]] = []
        self._citing: list[Reference] = []
        self._cited: list[Reference] = []
        self._characters = 0

    def add(
        self,
        source: Source,
        id: str,
        text: str,
        *,
        ids: Mapping[str, str] | None = None,
        title: str = "",
        year: int | None = None,
        languages: Sequence[str] = (),
        publication_types: Sequence[str] = (),
        mesh: Sequence[str] = (),
        references: Sequence[Reference] = (),
        retracted: bool = False,
        lacks: int = 0,
        passages: Iterable[tuple[Reference, str]] = (),
    ) -> None:
        """`ids` are the record's other ids, by KIND_NAMES. `passages` are (what is cited, the sentence).

        A partial record has a bit in `lacks` for each field that was not asked for. It replaces only a
        record that lacks the same, or with ONLY_ADDS none, and fills the fields that its paper has empty.
        """
        if not id:
            self.drop("no_id", repr((title or text)[:60]))
            self.dropped_references["citing_absent"] += len(references)
            return
        for cited, passage in passages:
            self._passages.append((len(self._rows), cited, passage))
            self._characters += len(passage)
        self._rows.append((id, plain_text(text), plain_text(title), year, languages, publication_types, mesh))
        retracted = retracted or any(kind.lower() in _RETRACTED_TYPES for kind in publication_types)
        self._flags.append((retracted, lacks, source))
        self._ids.append(ids or {})
        self._references += references
        self._reference_counts.append(len(references))
        self._characters += len(id) + len(text) + len(title)

    def add_edges(self, citing: Sequence[Reference], cited: Sequence[Reference]) -> None:
        self._citing += citing
        self._cited += cited

    def drop(self, cause: str, example: str) -> None:
        """Counts a record that is left out for an ordinary reason, such as `no_id`."""
        self.dropped_records[cause] += 1
        self._batch.record_examples.setdefault(cause, example)

    def bad(
        self, error: InputError, of: Literal["records", "references"] = "records", known: bool = False
    ) -> None:
        """Raises `error`, which names a record's file and place, or with --skip-bad counts and lists it.

        A fault that the publisher is `known` to ship is never raised.
        """
        if not (known or self._skip_bad):
            raise InputError(f"{error}{SKIP_ADVICE}") from None
        cause = "known_fault" if known else "bad"
        if of == "records":
            self.drop(cause, str(error))
        else:
            self.dropped_references[cause] += 1
            self._batch.reference_examples.setdefault(cause, str(error))
        self._batch.skipped.append(str(error))

    def take(self, only_if_full: bool = False) -> list[Batch]:
        if only_if_full and (
            len(self._rows) + len(self._batch.skipped) < _BATCH_RECORDS
            and self._characters < _BATCH_CHARACTERS
            and len(self._references) + len(self._citing) < _BATCH_EDGES
        ):
            return []
        batches = [self._batch]
        if self._rows:
            self._add_tables(self._batch)
        if self._citing:
            batches.append(edge_batch(self._citing, self._cited, self._skip_bad))
        self._clear()
        return batches

    def _add_tables(self, batch: Batch) -> None:
        spoilt = batch.skipped if self._skip_bad else None
        columns = dict(zip(PAPER_SCHEMA.names, zip(*self._rows, strict=True), strict=True))
        table = pa.table({**columns, "id": clean_ids(columns["id"], spoilt)}, schema=PAPER_SCHEMA)
        usable = pc.binary_length(table["id"]).to_numpy() > 0
        batch.dropped_records["bad" if self._skip_bad else "no_id"] += int((~usable).sum())

        listed = len(batch.skipped)
        references = _clean_references(self._references, spoilt)
        keys = _reference_keys(references)
        batch.sample_edges = sample_edges(table["id"], np.cumsum([0, *self._reference_counts]), references)
        owners, named = np.repeat(np.arange(len(table)), self._reference_counts), _has_id(keys)
        nameless = int((~named).sum())
        bad = min(nameless, len(batch.skipped) - listed)
        if nameless:
            batch.reference_examples["no_id"] = f"a reference of {table['id'][int(owners[named.argmin()])]}"
        absent = int((named & ~usable[owners]).sum())
        batch.dropped_references.update(no_id=nameless - bad, bad=bad, citing_absent=absent)

        retracted, lacks, sources = zip(*self._flags, strict=True)
        kinds = sorted(set(itertools.chain.from_iterable(self._ids)), key=KIND_NAMES.index)
        batch.records = pa.table(
            {
                **dict(zip(table.column_names, table.columns, strict=True)),
                "references": _lists(np.bincount(owners[named], minlength=len(table)), keys.filter(named)),
                "source": np.array(sources, np.uint8),
                "version": np.zeros(len(table), np.uint16),
                "retracted": retracted,
                "deletion": np.zeros(len(table), bool),
                "lacks": np.array(lacks, np.uint8),
                **{kind: pa.array([each.get(kind) for each in self._ids], pa.string()) for kind in kinds},
            }
        ).filter(usable)
        if self._full_text:
            rows, cited, texts = zip(*self._passages, strict=True) if self._passages else ((), (), ())
            records = np.array(rows, np.int32)
            batch.passages = pa.table(
                {
                    "record": (np.cumsum(usable, dtype=np.int32) - 1)[records],
                    "cited": _reference_keys(_clean_references(cited, [])),
                    "text": pa.array(texts, pa.string()),
                }
            ).filter(usable[records])
