"""How the user's papers reach the model: in which template, and whether a cell is a text or an id."""

import re
from pathlib import Path

import numpy as np

from cite_megatron.corpus.ids import OTHER_KIND, clean_ids, id_keys, kinds_of
from cite_megatron.dataset.arms import ARMS
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.template import Template
from cite_megatron.errors import InputError
from cite_megatron.progress import counted, log
from cite_megatron.reading import EARLIER_RELEASE, Reading, export_manifest
from cite_megatron.settings import from_dict

# Thai, Chinese, Japanese and their neighbours write a whole abstract without a space.
_UNSPACED_LETTER = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")


def template_for(model: str, dataset: str | Path | None) -> Template:
    """That of `dataset`, or else the model's own."""
    if dataset:
        return Dataset.open(Path(dataset).expanduser()).template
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


def warn_of_cut_pairs(count: int) -> None:
    if count:
        pairs = counted(count, "pair")
        log.warning("%s did not fit the model's context, and their texts lost their ends", pairs)


def look_like_ids(cells: list[str]) -> np.ndarray:
    """An id of a known kind, a single word, or numbers with at most one word, such as `Smith 2020`."""

    def is_too_short(cell: str) -> bool:
        plain = [word for word in cell.split() if not any(map(str.isdigit, word))]
        return len(plain) <= 1 and len(_UNSPACED_LETTER.findall(cell)) < 8

    cleaned = clean_ids(cells, spoilt=[])
    return (kinds_of(id_keys(cleaned), cleaned) != OTHER_KIND) | [is_too_short(cell) for cell in cells]
