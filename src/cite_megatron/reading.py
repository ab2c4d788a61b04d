"""What a model has read: the one record that follows it through every run, fine-tuning and export.

A run or an export keeps the record under `reading` in its manifest, and the papers' keys in a file beside
that. It names no folder, and counts every paper of an arm as read, however short the run was.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cite_megatron.corpus.ids import Keys, clean_ids
from cite_megatron.dataset.arms import ARMS
from cite_megatron.dataset.columns import as_strings
from cite_megatron.dataset.identities import (
    HELDOUT_KEYS,
    distinct,
    is_pmid,
    keys_of_ids,
    read_keys,
    write_keys,
)
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.template import PLACES
from cite_megatron.errors import DamagedError, InputError, NewerFormatError
from cite_megatron.folders.digests import checksum, digest, fingerprint
from cite_megatron.folders.files import files_under
from cite_megatron.folders.results import MANIFEST, kind_of, read_manifest
from cite_megatron.hub import fetch_model

READING_FILE = "reading.parquet"

# Why a model may have read more than its record lists.
BLENDED = "it read blended text"
EARLIER_RELEASE = "an earlier release trained it"
EDITED = "its weights were changed after the export"
UNNAMED = "it read samples that name no papers"

_VERSION = 1


@dataclass(frozen=True, eq=False)
class Reading:
    """Empty for a model that cite-megatron never trained. What its makers gave it is beyond any record."""

    stages: tuple[dict[str, Any], ...] = ()  # one for each run, the earliest first
    unknown: tuple[str, ...] = ()
    keys: Keys = field(default_factory=distinct)  # ascending; see dataset/identities.py
    template: Mapping[str, Any] | None = None  # the one in which it last read labelled pairs, or else papers

    @classmethod
    def of_model(cls, model: str | Path) -> "Reading":
        """Of a Hugging Face folder or name, which may be an export."""
        if not (manifest := export_manifest(model)):
            return cls()
        reading = cls.read(fetch_model(str(model), [MANIFEST, READING_FILE]), manifest)
        return reading._doubted(EDITED) if is_edited(model, manifest) else reading

    @classmethod
    def read(cls, folder: Path, manifest: Mapping[str, Any]) -> "Reading":
        """The record that `write` left in the folder of this manifest."""
        if (stored := manifest.get("reading")) is None:
            return cls(unknown=(EARLIER_RELEASE,), template=(manifest.get("data") or {}).get("template"))
        file = folder / READING_FILE
        if stored["format_version"] > _VERSION:
            raise NewerFormatError(f"{file}: is newer than this release reads; upgrade cite-megatron")
        if not file.is_file() or checksum(file) != stored["checksum"]:
            raise DamagedError(
                f"{file}: missing or damaged, so what the model has read is lost; copy or export it again"
            )
        return cls(tuple(stored["stages"]), tuple(stored["unknown"]), read_keys(file), stored["template"])

    def write(self, folder: Path) -> dict[str, Any]:
        """Writes READING_FILE, and returns what the folder's manifest must hold under `reading`."""
        write_keys(folder / READING_FILE, self.keys)
        body = {**self.summary(), "template": self.template, "checksum": checksum(folder / READING_FILE)}
        return {"format_version": _VERSION, **body}

    def summary(self) -> dict[str, Any]:
        return {"stages": list(self.stages), "unknown": list(self.unknown)}

    def after(self, dataset: Dataset, arm: str, blend: Sequence[str] = ()) -> "Reading":
        """The record once the model has been trained on this arm, with the sources named in `blend`."""
        keys, counts = _papers_of(dataset, arm)
        stage = {"dataset": dataset.fingerprint, "arm": arm, **counts, "blend": list(blend)}
        own = dataset.manifest.get("template")
        template = (own or self.template) if arm in ARMS and ARMS[arm].labelled else (self.template or own)
        reading = Reading((*self.stages, stage), self.unknown, distinct(self.keys, keys), template)
        if "conversations" in counts or not (counts["papers"] or "questions" in counts):
            reading = reading._doubted(UNNAMED)
        return reading._doubted(BLENDED) if blend else reading

    def joined(self, other: "Reading") -> "Reading":
        """The record of a model that was mixed from both."""
        stages = (*self.stages, *(stage for stage in other.stages if stage not in self.stages))
        unknown = tuple(dict.fromkeys([*self.unknown, *other.unknown]))
        return Reading(stages, unknown, distinct(self.keys, other.keys), other.template or self.template)

    def has_read(self, dataset: Dataset, ids: Sequence[str] | pa.Array | pa.ChunkedArray) -> np.ndarray:
        """For each of these held-out papers of `dataset`, whether the model has read it under any name."""
        asked = as_strings(list(ids) if isinstance(ids, Sequence) else ids)
        read = self._holds(keys_of_ids(asked))
        if HELDOUT_KEYS in dataset.manifest["files"]:
            known = pq.read_table(dataset.checked(HELDOUT_KEYS))
            found = known["id"].filter(self._holds(known["key"].to_numpy()))
            read |= pc.is_in(asked, as_strings(found)).to_numpy(zero_copy_only=False)
        return read

    def has_read_ids(self, ids: Sequence[str]) -> np.ndarray:
        """For papers of which only an id is known, in any spelling."""
        return self._holds(keys_of_ids(clean_ids(ids, spoilt=[])))

    def _holds(self, keys: Keys) -> np.ndarray:
        return np.searchsorted(self.keys, keys, "right") > np.searchsorted(self.keys, keys)

    def _doubted(self, reason: str) -> "Reading":
        return replace(self, unknown=tuple(dict.fromkeys([*self.unknown, reason])))


def own_manifest(folder: Path) -> dict[str, Any]:
    """Empty unless cite-megatron wrote the folder. Other tools also put a manifest.json beside a model."""
    return read_manifest(folder) if kind_of(folder) else {}


def export_manifest(model: str | Path) -> dict[str, Any]:
    """Of a folder or a name on the Hub. Empty for a model that cite-megatron did not export."""
    manifest = own_manifest(fetch_model(str(model), ["config.json", MANIFEST]))
    if manifest and manifest["kind"] != "model":
        raise InputError(
            f"{model}: holds a {manifest['kind']}, not a model; give a run or a Hugging Face model"
        )
    return manifest


def is_edited(model: str | Path, manifest: Mapping[str, Any]) -> bool:
    """Whether an export's weights are no longer those of its manifest, or have an adapter beside them."""
    folder = fetch_model(str(model), ["*.safetensors", "adapter_config.json"])
    if (folder / "adapter_config.json").exists():
        return True
    weights = {file.name: digest(file) for file in sorted(folder.glob("[!.]*.safetensors"))}
    if "files" in manifest:
        return weights != {k: v for k, v in manifest["files"].items() if k.endswith(".safetensors")}
    # Release 0.1 listed no checksums, but made its fingerprint of them.
    folder = fetch_model(str(model), [f"{entry}*" for entry in manifest["entries"]])
    names = {file.relative_to(folder).as_posix() for file in files_under(folder)}
    copied = [
        name for name in names if name.split("/")[0] in manifest["entries"] and ".safetensors" not in name
    ]
    found = fingerprint([list(weights.values()), {name: digest(folder / name) for name in copied}])
    return found != manifest["fingerprint"]


def _papers_of(dataset: Dataset, arm: str) -> tuple[Keys, dict[str, Any]]:
    """The keys of an arm's papers, and what the record says of them."""
    if stored := dataset.manifest.get("identities", {}).get(arm):
        counts = {name: stored[name] for name in ("papers", "without_pmid")}
        return read_keys(dataset.checked(stored["file"])), counts
    # Earlier releases' datasets give one id for each paper, and so do the questions of fine-tuning.
    source = dataset.manifest.get("source", {})
    columns = [pa.array(source.get("papers", ()), pa.string())]
    if (samples := dataset.samples(arm)) is not None:
        columns += [samples[name] for name in ("paper", *PLACES) if name in samples.column_names]
    keys = distinct(*map(keys_of_ids, columns))
    counts = {"papers": len(keys), "without_pmid": int(np.count_nonzero(~is_pmid(keys)))}
    return keys, counts | {key: source[key] for key in ("questions", "conversations") if key in source}
