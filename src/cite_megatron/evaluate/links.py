"""Asks a trained model how likely it is that one paper of a pair cites the other."""

import os
import re
from pathlib import Path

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
from cite_megatron.evaluate.pair_files import PairTable
from cite_megatron.evaluate.scorer import Scorer, choose_devices, job_size, require_finite, scorers
from cite_megatron.progress import counted, log, progress
from cite_megatron.reading import EARLIER_RELEASE, Reading, export_manifest
from cite_megatron.settings import from_dict

# Thai, Chinese, Japanese and their neighbours write a whole abstract without a space.
_UNSPACED_LETTER = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")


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
