"""Asks a trained model how likely it is that one paper of a pair cites the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

from cite_megatron.corpus.ids import SpoiltId
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.columns import as_strings
from cite_megatron.dataset.sources import Sources, cut_to_words
from cite_megatron.dataset.template import Template
from cite_megatron.errors import InputError
from cite_megatron.evaluate.config import EvalConfig
from cite_megatron.evaluate.links.papers import look_like_ids, template_for, warn_of_cut_pairs
from cite_megatron.evaluate.links.tables import P_LINKED, Rows, first_cells, new_file, read_table, write_table
from cite_megatron.evaluate.origin import loadable_model
from cite_megatron.evaluate.scorer import Scorer, choose_devices, job_size, require_finite, scorers
from cite_megatron.progress import progress
from cite_megatron.settings import from_dict
from cite_megatron.tables.delimited import column_name

_PAIR = ("first", "second")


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
    devices, file = choose_devices(workers), None if output is None else new_file(Path(output).expanduser())
    table = PairTable.read(Path(pairs).expanduser())
    model = loadable_model(model)
    template = template_for(model, dataset)
    asked = _texts(table, Corpus.open(Path(corpus).expanduser()) if corpus else None, template)
    size, found = job_size(config.batching(devices[0] != "cpu")), []
    with scorers(model, config, devices) as run, progress("scoring pairs", len(asked)) as advance:
        jobs = [(template, asked[at : at + size]) for at in range(0, len(asked), size)]
        for done in run(Scorer.link_odds, jobs):
            require_finite((log_odds for log_odds, _ in done), model)
            found += done
            advance(len(done))
    warn_of_cut_pairs(sum(shortened for _, shortened in found))
    chances = expit([log_odds for log_odds, _ in found]).tolist()
    if file:
        rows = ([*cells, str(chance)] for (_, cells), chance in zip(table.rows, chances, strict=True))
        write_table(file, [[*table.header, P_LINKED], *rows])
    return chances


@dataclass(frozen=True)
class PairTable:
    header: list[str]
    rows: Rows

    @classmethod
    def read(cls, file: Path) -> "PairTable":
        table = cls(*read_table(file, _is_header, "the columns first and second"))
        names = list(map(column_name, table.header))
        if any(names.count(name) != 1 for name in _PAIR):
            raise InputError(
                f"{file}: needs the columns first and second, each once; it has "
                f"{first_cells(table.header, table.rows)}. To get references for abstracts, give --top"
            )
        if column_name(P_LINKED) in names:
            raise InputError(f"{file}: has a column {P_LINKED} already; rename or remove it")
        if not table.rows:
            raise InputError(f"{file}: has no pairs below its header")
        for place, pair in table.pairs():
            for name, cell in zip(_PAIR, pair, strict=True):
                if not cell:
                    raise InputError(f"{place}: {name} is empty; fill it in, or remove the row")
        return table

    def pairs(self) -> Iterator[tuple[str, list[str]]]:
        places = [list(map(column_name, self.header)).index(name) for name in _PAIR]
        return ((place, [cells[at].strip() for at in places]) for place, cells in self.rows)


def _texts(table: PairTable, corpus: Corpus | None, template: Template) -> list[tuple[str, str]]:
    """Each pair's two papers as the template writes them. A column holds either ids or texts."""
    places, pairs = zip(*table.pairs(), strict=True)
    cells = np.array(pairs, object)
    like_ids = look_like_ids(cells.ravel().tolist()).reshape(-1, 2)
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


def _is_header(names: list[str]) -> bool:
    return set(_PAIR) <= set(map(column_name, names))
