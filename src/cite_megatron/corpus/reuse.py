"""Gives a study or a build the corpus of some input files, and reads them only if it has to."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from cite_megatron.corpus.ingest import ingest_inputs
from cite_megatron.corpus.inputs import in_pubmed_order
from cite_megatron.corpus.origin import Input, Paths, distinct, given_inputs, stored_inputs, with_stamps
from cite_megatron.corpus.store import Corpus
from cite_megatron.errors import DamagedError
from cite_megatron.folders.cache import cache_entry
from cite_megatron.folders.digests import fingerprint
from cite_megatron.folders.results import MANIFEST
from cite_megatron.progress import log
from cite_megatron.workers import worker_count


def stored_corpus(
    inputs: Paths,
    output: str | Path,
    *,
    citations: Paths = (),
    columns: Mapping[str, str] | None = None,
    skip_bad: bool = False,
    workers: int | None = None,
) -> Corpus | None:
    """The corpus at `output`, if it is sound and holds exactly these files, whichever release read them."""
    folder = Path(output).expanduser().absolute()
    given = given_inputs(inputs, citations, folder, columns, skip_bad)
    return _corpus_of(given, folder, workers, any_reader=True)


def current_corpus(
    inputs: Paths,
    output: str | Path,
    *,
    citations: Paths = (),
    columns: Mapping[str, str] | None = None,
    skip_bad: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Corpus:
    """The corpus at `output`, which is made again unless it is sound and is today's reading of the files."""
    folder = Path(output).expanduser().absolute()
    return _current(given_inputs(inputs, citations, folder, columns, skip_bad), folder, workers, scheduler)


def cached_corpus(
    inputs: Sequence[str | Path], cache: Path, workers: int | None = None, scheduler: str | None = None
) -> Corpus:
    """Changed files get another folder, so a build never has its corpus replaced under it."""
    given = given_inputs(inputs, (), cache)
    stamps = [[each.label, each.file.stamp()] for each in given if each.file]
    folder = cache_entry("corpora", fingerprint(stamps), cache)
    with filelock.FileLock(folder.with_suffix(".lock")):
        return _current(given, folder, workers, scheduler)


def _current(given: Sequence[Input], folder: Path, workers: int | None, scheduler: str | None) -> Corpus:
    if corpus := _corpus_of(given, folder, workers):
        return corpus
    log.info("reading the input files into a corpus at %s", folder)
    ingest_inputs(given, folder, True, workers, scheduler)
    return Corpus.open(folder)


def _corpus_of(
    given: Sequence[Input], folder: Path, workers: int | None, any_reader: bool = False
) -> Corpus | None:
    if not (folder / MANIFEST).exists():
        return None
    try:
        corpus = Corpus.open(folder)
        stored = stored_inputs(folder, corpus.manifest)
        with ThreadPoolExecutor(worker_count(workers)) as threads:
            ordered = in_pubmed_order(with_stamps(given, stored), lambda each: each.name)
            wanted = distinct(threads.map(Input.as_it_is_now, ordered))
        if [(each.content, each.provenance().settings) for each in wanted] != [
            (each.content, each.provenance().settings) for each in stored
        ]:
            return None
        corpus.verify(everything=True)
    except DamagedError as error:
        log.warning("the stored corpus is damaged, so it is made again (%s)", error)
        return None
    has_bad = any(corpus.manifest[what]["dropped"].get("bad") for what in ("records", "references"))
    if has_bad and not given[0].options.skip_bad:
        return None
    return corpus if any_reader or all(each.is_current for each in stored) else None
