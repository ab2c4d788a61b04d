"""Tells what a model is (a run, an export of one, or any other), and which held-out papers it has read."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.folders.digests import digest, fingerprint
from cite_megatron.folders.results import MANIFEST
from cite_megatron.hub import fetch_model
from cite_megatron.reading import Reading, export_manifest, is_edited, own_manifest
from cite_megatron.run.record import START, Run

# The weights, an adapter, the config, and the tokenizer with its chat templates.
_DECIDING_FILES = (
    *("*.safetensors", "adapter_model.*", "*.json", "*.jinja", "*.model*", "*.txt", "*.tiktoken"),
    "additional_chat_templates/*",
)


def loadable_model(model: str | Path) -> str:
    """A name or folder that transformers loads. A run is exported first, and its adapter merged."""
    from cite_megatron.export.adapter import merged_adapter
    from cite_megatron.export.stage import model_folder

    path = Path(model).expanduser()
    return merged_adapter(model_folder(str(path if path.exists() else model)))


def model_origin(model: str, reading: Reading) -> dict[str, Any]:
    """An export is known by its manifest, wherever it lies; any other model by the name given."""
    manifest, facts = export_manifest(model), {"digest": model_digest(model), "reading": reading.summary()}
    if not manifest:
        return {"name": model, **facts}
    if is_edited(model, manifest):  # then it is no longer the arm that the manifest describes
        edited = {"fingerprint": facts["digest"], "arm": None, "seed": None, "edited": True}
        return {"name": manifest["base_model"], **edited, **facts}
    kept = {key: manifest.get(key) for key in ("fingerprint", "arm", "seed")}
    return {"name": manifest["base_model"], **kept, **facts, "training": training_facts(manifest)}


def training_facts(manifest: dict[str, Any]) -> dict[str, Any]:
    """From the manifest of a run or an export. What an earlier release did not record is None."""
    return {
        "pairs": (manifest.get("data") or {}).get("pairs"),
        **{
            key: manifest.get(key)
            for key in ("tokens", "steps", "versions", "dtype", "loss_change", "heldout")
        },
        **{key: manifest.get("settings", {}).get(key) for key in ("lr", "batch_rows")},
    }


def model_digest(model: str) -> str:
    """Of all that decides a model's answers, wherever it lies. A model on the Hub is known by its commit."""
    folder = fetch_model(model, ["config.json"])
    if not Path(model).expanduser().exists():
        return folder.name
    files = {file for pattern in _DECIDING_FILES for file in folder.glob(pattern) if file.is_file()}
    names = {file.relative_to(folder).as_posix() for file in files if not file.name.startswith(".")}
    return fingerprint({name: digest(folder / name) for name in names - {MANIFEST}})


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
