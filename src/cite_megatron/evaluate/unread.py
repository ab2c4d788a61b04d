"""Finds the held-out papers that no probe may ask about, because a model has read them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.folders.results import MANIFEST
from cite_megatron.reading import Reading, own_manifest
from cite_megatron.run.record import START, Run


def read_papers(probes: Dataset, readers: Iterable[str | Reading]) -> list[str]:
    """The ids of the papers held out in `probes` that any of these models, runs or datasets has read.

    The arms of `probes` itself always count, since its corpus may hold one abstract under two ids. So a model
    that was trained on it gets the same questions as its base.
    """
    ids = probes.heldout_papers()["id"]
    read = np.zeros(len(ids), bool)
    for reader in dict.fromkeys([str(probes.path), *readers]):
        for reading in [reader] if isinstance(reader, Reading) else _readings(reader):
            read |= reading.has_read(probes, ids)
    return ids.filter(read).to_pylist()


def _readings(reader: str) -> Iterator[Reading]:
    path = Path(reader).expanduser()
    if (path / START / MANIFEST).is_file():
        yield Reading.read(path / START, Run.open(path).start)
    elif (manifest := own_manifest(path)).get("kind") == "dataset":
        dataset = Dataset.open(path)
        yield from (Reading().after(dataset, arm) for arm in dataset.arms)
    elif manifest.get("kind") == "export":  # an adapter, which lm-eval can load
        yield Reading.read(path, manifest)
    else:
        yield Reading.of_model(reader)
