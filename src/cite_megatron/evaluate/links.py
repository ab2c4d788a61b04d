"""Asks a trained model how likely it is that one paper of a pair cites the other."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from cite_megatron.corpus.ids import OTHER_KIND, SpoiltId, clean_ids, id_keys, kinds_of
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.arms import ARMS
from cite_megatron.dataset.columns import as_strings
from cite_megatron.dataset.sources import Sources, cut_to_words
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.template import Template
from cite_megatron.errors import InputError, SettingsError
from cite_megatron.evaluate.config import EvalConfig
from cite_megatron.evaluate.origin import loadable_model
from cite_megatron.evaluate.scorer import Scorer, choose_devices, job_size, require_finite, scorers
from cite_megatron.folders.files import atomic_file
from cite_megatron.progress import counted, log, progress
from cite_megatron.reading import EARLIER_RELEASE, Reading, export_manifest
from cite_megatron.settings import from_dict
from cite_megatron.tables.delimited import Table, column_name, is_text
from cite_megatron.tables.rows import Row, format_of, stream_rows
from cite_megatron.tables.streams import Stream, open_streams

P_LINKED = "p_linked"
_PAIR = ("first", "second")
_FORMULA = re.compile(r'[\s"]*[=+@-]')
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")

# Thai, Chinese, Japanese and their neighbours write a whole abstract without a space.
_UNSPACED_LETTER = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")

_Rows = list[tuple[str, list[str]]]  # where each stands, for messages, and its cells


def score_pairs(
    model: str | Path,
    pairs: str | Path,
    output: str | Path | None = None,
    *,
    corpus: str | Path | None = None,
    dataset: str | Path | None = None,
    dtype: str = "auto",
    batch_tokens: int | None = None,
    workers: int | None = None,
) -> list[float]:
    """For each row of the table `pairs`, the chance of the linked label as against the unlinked one.

    Each of `first` and `second` holds texts or, with `corpus`, ids. They are written in the template of
    `dataset`, or else in the model's own. The rows go to `output` too, with `p_linked` added.
    """
    config = from_dict(EvalConfig, {"dtype": dtype, "batch_tokens": batch_tokens})
    devices, file = choose_devices(workers), None if output is None else _new_file(Path(output).expanduser())
    table = PairTable.read(Path(pairs).expanduser())
    model = loadable_model(model)
    template = Dataset.open(Path(dataset).expanduser()).template if dataset else _template_of(model)
    asked = _texts(table, Corpus.open(Path(corpus).expanduser()) if corpus else None, template)
    size, found = job_size(config.batching(devices[0] != "cpu")), []
    with scorers(model, config, devices) as run, progress("scoring pairs", len(asked)) as advance:
        jobs = [(template, asked[at : at + size]) for at in range(0, len(asked), size)]
        for done in run(Scorer.link_odds, jobs):
            require_finite((log_odds for log_odds, _ in done), model)
            found += done
            advance(len(done))
    if cut := sum(shortened for _, shortened in found):
        log.warning(
            "%s did not fit the model's context, and their texts lost their ends", counted(cut, "pair")
        )
    chances = expit([log_odds for log_odds, _ in found]).tolist()
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        table.write(_new_file(file), chances)
    return chances


@dataclass(frozen=True)
class PairTable:
    header: list[str]
    rows: _Rows

    @classmethod
    def read(cls, file: Path) -> "PairTable":
        if not file.is_file():
            raise InputError(f"{file}: no such file; give a table with the columns first and second")
        with closing(open_streams(file)) as streams:
            tables = [_read(stream) for stream in streams]
        if len(tables) != 1:
            raise InputError(f"{file}: holds {len(tables)} files; give one table")
        table = cls(*tables[0])
        names = list(map(column_name, table.header))
        if any(names.count(name) != 1 for name in _PAIR):
            found = ", ".join(table.header)[:200] or "none"
            raise InputError(f"{file}: needs the columns first and second, each once; it has {found}")
        if column_name(P_LINKED) in names:
            raise InputError(f"{file}: has a column {P_LINKED} already; rename or remove it")
        if not table.rows:
            raise InputError(f"{file}: has no pairs below its header")
        for place, pair in table.pairs():
            for name, cell in zip(_PAIR, pair, strict=True):
                if not cell:
                    raise InputError(f"{place}: {name} is empty; fill it in, or remove the row")
        for place, cells in [(f"{file}, header", table.header), *table.rows]:
            if not all(map(is_text, cells)):
                raise InputError(f"{place}: holds a NUL or half of a character; fix it")
        return table

    def pairs(self) -> Iterator[tuple[str, list[str]]]:
        places = [list(map(column_name, self.header)).index(name) for name in _PAIR]
        return ((place, [cells[at].strip() for at in places]) for place, cells in self.rows)

    def write(self, file: Path, chances: Sequence[float]) -> None:
        def shown(cells: list[str]) -> list[str]:
            return [
                f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell.strip()) else cell
                for cell in cells
            ]

        with atomic_file(file) as partial, partial.open("w", encoding="utf-8", newline="") as stream:
            delimiter = "\t" if file.suffix.lower() == ".tsv" else ","
            plain = csv.writer(stream, delimiter=delimiter)
            quoting = csv.writer(stream, delimiter=delimiter, quoting=csv.QUOTE_ALL)
            rows = [self.header, *(cells for _, cells in self.rows)]
            for cells, added in zip(rows, [P_LINKED, *chances], strict=True):
                # A spreadsheet may also split at a semicolon, unless that stands within quotes.
                writer = quoting if any(";" in cell for cell in cells) else plain
                writer.writerow([*shown(cells), added])


def _new_file(file: Path) -> Path:
    """A lone file carries no record of whose it is, so none is ever replaced."""
    if os.path.lexists(file):
        raise InputError(f"{file}: exists already; remove it, or give another output")
    if file.suffix.lower() not in (".csv", ".tsv"):
        raise SettingsError(f"{file}: the output is a table of text; give a name that ends in .csv or .tsv")
    return file


def _template_of(model: str) -> Template:
    reading = Reading.of_model(model)
    names = [stage["arm"] for stage in reading.stages] or [export_manifest(model).get("arm")]
    if (arms := [ARMS[name] for name in names if name in ARMS]) and not any(arm.labelled for arm in arms):
        log.warning("%s: the %s arm never saw a label, so its scores mean little", model, arms[-1].name)
    if reading.template:
        return from_dict(Template, reading.template, model)
    if EARLIER_RELEASE in reading.unknown:
        raise InputError(
            f"{model}: does not record the template that it was trained on; give its dataset with --dataset"
        )
    log.warning("%s: was never trained on pairs, so the default template is used", model)
    return Template()


def _texts(table: PairTable, corpus: Corpus | None, template: Template) -> list[tuple[str, str]]:
    """Each pair's two papers as the template writes them. A column holds either ids or texts."""
    places, pairs = zip(*table.pairs(), strict=True)
    cells = np.array(pairs, object)
    like_ids = _look_like_ids(cells.ravel().tolist()).reshape(-1, 2)
    if corpus is None:
        if like_ids.any():
            row, column = np.argwhere(like_ids)[0]
            raise InputError(
                f"{places[row]}: {cells[row, column]!r:.60} looks like an id, not a paper's text; "
                "give --corpus to look ids up"
            )
        hold_ids = np.zeros(2, bool)
    else:
        try:
            nodes = corpus.find(cells.ravel().tolist()).reshape(-1, 2)
        except SpoiltId as error:
            raise InputError(f"{places[0].rpartition(', ')[0]}: {error}") from None
        hold_ids = (like_ids | (nodes >= 0)).any(axis=0)
        # A corpus is given for a reason, so at least one column is meant as ids.
        if len(absent := np.argwhere((nodes < 0) & (hold_ids | ~hold_ids.any()))):
            row, column = absent[0]
            others = f" (nor do {len(absent) - 1:,} more)" if len(absent) > 1 else ""
            raise InputError(
                f"{places[row]}: {cells[row, column]!r:.60} names no single paper of {corpus.path}{others}; "
                "remove such rows, and keep ids and texts in columns of their own"
            )
    columns = [
        Sources(corpus, template).texts(nodes[:, at])
        if corpus and hold_ids[at]
        else cut_to_words(as_strings(cells[:, at].tolist()), template.max_words)
        for at in range(2)
    ]
    return list(zip(*(column.to_pylist() for column in columns), strict=True))


def _look_like_ids(cells: list[str]) -> np.ndarray:
    """An id of a known kind, a single word, or numbers with at most one word, such as `Smith 2020`."""

    def is_too_short(cell: str) -> bool:
        plain = [word for word in cell.split() if not any(map(str.isdigit, word))]
        return len(plain) <= 1 and len(_UNSPACED_LETTER.findall(cell)) < 8

    cleaned = clean_ids(cells, spoilt=[])
    return (kinds_of(id_keys(cleaned), cleaned) != OTHER_KIND) | [is_too_short(cell) for cell in cells]


def _read(stream: Stream) -> tuple[list[str], _Rows]:
    if format_of(stream) != "delimited":
        return _from_records(list(stream_rows(stream)))
    content = stream.file.read()

    def read(**options: Any) -> Table:
        return Table(io.BytesIO(content), stream.name, _is_header, **options)

    table = read(spelling=str.strip)
    if table.header is None:
        return next((cells for _, cells in table.first_rows()), []), []
    # The spaces round a cell are the user's too. They are kept wherever that reads the row in the same way.
    untrimmed = read(trim=False, spelling=str, on_fault=lambda place, cause: None)
    as_typed = dict(untrimmed.rows())

    def with_spaces(cells: list[str], typed: list[str] | None) -> list[str]:
        return typed if typed and [cell.strip() for cell in typed] == cells else cells

    rows = [(table.place(line), with_spaces(cells, as_typed.get(line))) for line, cells in table.rows()]
    return with_spaces(table.header, untrimmed.header), rows


def _is_header(names: list[str]) -> bool:
    return set(_PAIR) <= set(map(column_name, names))


def _from_records(records: list[Row]) -> tuple[list[str], _Rows]:
    def cell(value: Any) -> str:
        if isinstance(value, list | dict | bool):
            return json.dumps(value, default=str, ensure_ascii=False)
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        return "" if value is None else str(value)

    header = list(dict.fromkeys(key for _, record in records for key in record))
    return header, [(place, [cell(record.get(key)) for key in header]) for place, record in records]
