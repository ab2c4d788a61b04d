"""Writes a dataset's samples for other trainers: as text, or as rows for Megatron's `GPTDataset`."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from cite_megatron._native.samples import pack_rows
from cite_megatron.dataset.store.reader import Dataset, Index, stem
from cite_megatron.dataset.tokens.tokenizer import RULES
from cite_megatron.errors import InputError, UnsupportedError
from cite_megatron.folders.files import naming
from cite_megatron.folders.results import MANIFEST, read_manifest, staged, write_manifest
from cite_megatron.progress import progress
from cite_megatron.settings import checked

Format = Literal["jsonl", "megatron"]

_CHUNK = 2048  # samples or rows


def export_dataset(dataset: str | Path, output: str | Path, *, format: Format = "jsonl") -> Path:
    """Every arm, and its held-out samples. Returns `output`."""
    write = {"jsonl": _write_text, "megatron": _write_rows}[checked("format", format, Format)]
    source = Dataset.open(dataset)
    parts = source.parts()
    if any(source.loss_starts(*part) is not None for part in parts):
        raise UnsupportedError(f"{dataset}: trains on part of each sample, which neither format can say")
    total = sum(len(source.index(*part).lengths) for part in parts)
    with staged(Path(output), "export") as folder, progress("exporting", total) as advance:
        if (Path(output) / MANIFEST).exists() and "run" in read_manifest(Path(output)):
            raise InputError(f"{output}: holds a trained model; give another folder for the dataset's export")
        for part in parts:
            source.checked(f"{stem(*part)}.bin", thorough=True)
            (prefix := folder / stem(*part)).parent.mkdir(exist_ok=True)
            for samples in write(source, *part, prefix):
                advance(samples)
        facts = {"row_tokens": source.row_tokens, "end_id": source.tokenizer.end_id}
        write_manifest(folder, "export", {"format": format, "dataset": source.fingerprint, **facts})
    return Path(output)


def _write_text(dataset: Dataset, arm: str, heldout: bool, prefix: Path) -> Iterator[int]:
    """Without the beginning and end tokens, which a trainer adds in its own way."""
    dataset.checked(RULES)
    decode, begin = dataset.tokenizer.reference.library().decode_batch, len(dataset.tokenizer.begin_ids)
    stored, table = dataset.whole_samples(arm, heldout), dataset.samples(arm, heldout)
    numbers = range(len(stored.lengths))
    with naming(file := prefix.with_suffix(".jsonl")), file.open("w", encoding="utf-8") as stream:
        for first in numbers[::_CHUNK]:
            ids = [stored[number][begin:-1].tolist() for number in numbers[first : first + _CHUNK]]
            facts = [{}] * len(ids) if table is None else table.slice(first, _CHUNK).to_pylist()
            for text, fact in zip(decode(ids, skip_special_tokens=False), facts, strict=True):
                named = {key: value for key, value in fact.items() if not key.endswith("_bytes")}
                stream.write(json.dumps({"text": text, **named}) + "\n")
            yield len(ids)


def _write_rows(dataset: Dataset, arm: str, heldout: bool, prefix: Path) -> Iterator[int]:
    """Each row is one document of exactly `row_tokens`, filled up with the end-of-text token."""
    index, stored = dataset.index(arm, heldout), dataset.whole_samples(arm, heldout)
    width = dataset.row_tokens
    order, bounds = np.arange(len(index.lengths)), index.bounds
    if dataset.borrowed(arm, heldout) is not None:  # other trainers share nothing, so they get whole pairs
        order, bounds = pack_rows(stored.lengths, width, dataset.manifest["settings"]["seed"])
    rows = len(bounds) - 1
    Index(index.dtype, np.full(rows, width), np.arange(rows + 1)).write(prefix.with_suffix(".idx"))
    with naming(file := prefix.with_suffix(".bin")), file.open("wb") as stream:
        padding = np.full(width, dataset.tokenizer.end_id, index.dtype)
        for start, end in itertools.pairwise(bounds):
            tokens = np.concatenate([stored[number] for number in order[start:end].tolist()])
            stream.write(tokens.data)
            stream.write(padding[len(tokens) :].data)
            yield int(end - start)
