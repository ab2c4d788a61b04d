"""Decides what becomes of a dataset that is already in the output folder.

A run resumes only on the very bytes that it began with. So a dataset stays while a run that uses it is under
way, and so does one of format 1, which knows nothing of its runs and which this release cannot make again.
"""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq

from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.config import BuildConfig, deciding_settings
from cite_megatron.dataset.pairs.eligible import find_excluded
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.errors import DamagedError, InputError
from cite_megatron.folders.results import MANIFEST
from cite_megatron.progress import log

_RUNS = ".runs"  # a line of JSON for each run that was started on the dataset


def note_run(dataset: Dataset, run: Path) -> None:
    """Tells later builds that this run needs the dataset. A read-only folder is safe without that."""
    if "corpus" not in dataset.manifest:  # `build` did not make it
        return
    line = json.dumps([dataset.fingerprint, str(run.resolve())])
    with suppress(OSError), (dataset.path / _RUNS).open("a+", errors="replace") as notes:
        notes.seek(0)
        if line not in notes.read().splitlines():
            notes.write(line + "\n")


def is_built_from(
    dataset: Dataset, config: BuildConfig, corpus: Corpus | None, tokenizer_fingerprint: str
) -> bool:
    """Whether the dataset answers this request, whichever release built it.

    What a release decides for itself does not count: how it draws, and for format 1 whether PubMedQA's papers
    are left out. Without `corpus`, neither the papers nor the exclusions are compared.
    """
    manifest = dataset.manifest
    if "settings" not in manifest or dataset.tokenizer_fingerprint != tokenizer_fingerprint:
        return False
    stored, released = BuildConfig.of_manifest(manifest), manifest["format_version"] == 1
    if released:
        stored = replace(stored, keep_pubmedqa=config.keep_pubmedqa)
    if deciding_settings(stored) != deciding_settings(config):
        return False
    if corpus is None:
        return True
    then = manifest["corpus"]
    # Another release stores the same papers in other bytes.
    same_size = released and (then["papers"], then["edges"]) == (corpus.papers, corpus.edges)
    if not (same_size or then["fingerprint"] == corpus.fingerprint):
        return False

    def left_out(files: tuple[str, ...], keep_pubmedqa: bool) -> set[str]:
        return set(corpus.take(find_excluded(corpus, files, keep_pubmedqa)[0], ["id"])["id"].to_pylist())

    listed = "excluded.parquet" in manifest["files"]
    before = set(pq.read_table(dataset.checked("excluded.parquet"))["id"].to_pylist()) if listed else set()
    ignored = left_out((), False) if released else set()
    return before - ignored == left_out(config.exclude, config.keep_pubmedqa) - ignored


def stays(output: Path, config: BuildConfig, corpus: Corpus, tokenizer_fingerprint: str) -> bool:
    """Whether the dataset at `output` must stay. Raises if it must, and is not the one asked for."""
    if not (output / MANIFEST).exists():
        return False
    try:
        dataset = Dataset.open(output)
        if runs := _runs_under_way(dataset):
            reason = f"the unfinished run {runs[0]} needs it"
        elif dataset.manifest["format_version"] == 1:
            reason = "an earlier release built it, and a run that uses it could not go on with a new one"
        else:
            return False
        if not is_built_from(dataset, config, corpus, tokenizer_fingerprint):
            raise InputError(
                f"{output}: holds a dataset of other papers or settings, and {reason}; "
                "give another output, or add --replace"
            )
        dataset.check_all()
    except DamagedError:  # no run could go on with it
        return False
    log.warning("%s: kept as it is, since %s; add --replace to build it anew", output, reason)
    return True


def _runs_under_way(dataset: Dataset) -> list[Path]:
    """A run's folder has its manifest once it is finished."""
    notes, runs = dataset.path / _RUNS, []
    for line in notes.read_bytes().splitlines() if notes.exists() else ():
        with suppress(ValueError, TypeError, OSError):  # a line that was cut short, or a run that is gone
            fingerprint, run = json.loads(line)
            still_its_data = fingerprint in Path(run, "start", MANIFEST).read_text()
            if fingerprint == dataset.fingerprint and still_its_data and MANIFEST not in os.listdir(run):
                runs.append(Path(run))
    return runs
