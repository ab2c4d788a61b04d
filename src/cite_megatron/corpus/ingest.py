"""Reads input files into a corpus or adds them to one, unless a stored corpus holds them already.

Each file is read once, by any worker, into a part (merge/parts.py). The parts are then merged in file order,
so the corpus does not depend on which worker finished first, nor on how many runs it took.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cite_megatron.corpus.inputs import in_pubmed_order, warn_of_gaps
from cite_megatron.corpus.merge.parts import PARTS, Part, load_part, remove_parts, write_part
from cite_megatron.corpus.merge.write import merge_parts
from cite_megatron.corpus.origin import (
    Input,
    Paths,
    added_to,
    distinct,
    given_inputs,
    record_inputs,
    stored_inputs,
    with_stamps,
)
from cite_megatron.corpus.readers.formats import read_file
from cite_megatron.corpus.store import Corpus, checked_manifest
from cite_megatron.errors import DamagedError, InputError, SettingsError
from cite_megatron.folders.cache import cached
from cite_megatron.folders.digests import fingerprint
from cite_megatron.folders.ownership import scratch
from cite_megatron.folders.results import MANIFEST, locked, own_files, publish
from cite_megatron.progress import counted, log, printable
from cite_megatron.settings import checked
from cite_megatron.workers import open_executor, run_tasks, worker_count

_READING = ".reading"  # parts that are not yet whole
# Below this, starting workers takes longer than reading the files.
_SMALL_JOB_BYTES = 24 << 20
_ARTICLE_BYTES = 100_000


def ingest(
    inputs: Paths,
    output: str | Path,
    *,
    citations: Paths = (),
    columns: Mapping[str, str] | None = None,
    id_prefix: str = "",
    skip_bad: bool = False,
    replace: bool = False,
    keep_retracted: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Reads `inputs` (files, folders or globs) into the corpus at `output`, and returns its summary.

    `citations` are tables of further edges. `columns` names the tables' columns by field, as in
    `{"id": "patent_id"}`, and `id_prefix` is put before the numbers that tables give their own papers.
    With `skip_bad`, a bad record is left out and listed, and is no error.
    If `output` is a corpus already, the files are added to it, unless `replace`, which leaves only these
    files in it. Either way, a file is parsed again only if it or its reader has changed.
    """
    folder = Path(output).expanduser().absolute()
    given = given_inputs(inputs, citations, folder, columns, skip_bad, keep_retracted, id_prefix)
    return _ingest(given, folder, checked("replace", replace, bool), workers, scheduler)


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
    given = given_inputs(inputs, citations, folder, columns, skip_bad)
    if corpus := _corpus_of(given, folder, workers):
        return corpus
    _make(given, folder, workers, scheduler)
    return Corpus.open(folder)


def cached_corpus(
    inputs: Sequence[str | Path], cache: Path, workers: int | None = None, scheduler: str | None = None
) -> Corpus:
    """Changed files get another folder, so a build never has its corpus replaced under it."""
    given = given_inputs(inputs, (), cache)
    key = fingerprint([[each.label, each.file.stamp(), each.provenance().key] for each in given if each.file])
    return Corpus.open(cached("corpora", key, lambda folder: _make(given, folder, workers, scheduler), cache))


def _ingest(
    given: Sequence[Input], folder: Path, replace: bool, workers: int | None, scheduler: str | None
) -> dict[str, Any]:
    threads = worker_count(workers)
    with locked(folder, "corpus", replace=True):  # without `replace`, a damaged manifest is refused below
        _refuse_own_files(given, folder)
        earlier = [] if replace else _earlier_inputs(folder, given[0].keep_retracted)
        wanted = in_pubmed_order(added_to(earlier, with_stamps(given, earlier)), lambda each: each.name)
        if kept := len(wanted) - len(given):
            log.info("keeping the corpus's earlier files (%d); --replace would drop them", kept)
        warn_of_gaps(each.name for each in wanted)
        processes = 1 if workers is None and _is_small(wanted) else min(threads, len(wanted))
        with open_executor(processes, scheduler) as executor:
            read, parts = _read_inputs(wanted, {each.content for each in earlier}, folder, executor)
            with publish(folder) as partial:
                origin = {"keep_retracted": given[0].keep_retracted, "inputs": record_inputs(partial, read)}
                summary = merge_parts(parts, partial, origin, executor, threads)
        remove_parts(folder / PARTS, but={part.name for part in parts})
    if summary["shared_ids"]:
        log.info("ids that two papers claim, and that link neither: %s", f"{summary['shared_ids']:,}")
    if not summary["edges"]:
        log.warning("no paper cites another in this corpus; add edges with --citations FILE")
    return summary


def _refuse_own_files(given: Sequence[Input], folder: Path) -> None:
    own, home = own_files(folder), folder.resolve()
    for path in (each.file.path.resolve() for each in given if each.file):
        if os.path.relpath(path, home) in own:
            raise InputError(
                f"{path}: is a file of this corpus, and would be replaced; give another --output"
            )


def _earlier_inputs(folder: Path, keep_retracted: bool) -> list[Input]:
    if not (folder / MANIFEST).exists():
        return []
    manifest = checked_manifest(folder)
    if manifest["keep_retracted"] != keep_retracted:
        raise SettingsError(
            f"{folder}: was made {'without' if keep_retracted else 'with'} --keep-retracted; "
            "do the same now, or give all the inputs again with --replace"
        )
    return stored_inputs(folder, manifest)


def _is_small(inputs: Sequence[Input]) -> bool:
    files = (each.file for each in inputs if each.file and each.file.path.exists())
    return (
        sum(len(file.members) * _ARTICLE_BYTES or file.path.stat().st_size for file in files)
        < _SMALL_JOB_BYTES
    )


def _read_inputs(
    wanted: Sequence[Input], earlier: set[str | None], folder: Path, executor: Executor
) -> tuple[list[Input], list[Part]]:
    """The distinct inputs, and the part of each. `earlier` are the contents that the corpus holds."""
    with scratch(folder, folder / _READING):
        results = run_tasks(executor, _read_input, [(each, folder) for each in wanted], "reading files")
    parts = {each.part: result for each, result in results if isinstance(result, Part)}
    read = distinct(each for each, result in results if isinstance(result, Part))
    # A file that has moved is not missed where it lay.
    found = {each.content for each, result in results if isinstance(result, Part)}
    failed = [(each, result) for each, result in results if isinstance(result, InputError)]
    if faults := [fault for each, fault in failed if each.is_given or each.content not in found]:
        for fault in faults[1:]:
            log.warning("%s", fault)
        others = f"; {len(faults)} files were refused in all" if faults[1:] else ""
        raise InputError(f"{faults[0]}{others}{' (the work on the other files is kept)' if parts else ''}")
    if outdated := [each.name for each in read if not each.is_current]:
        log.warning(
            "%s, such as %s, had an earlier release's reader and could not be read again; "
            "give them again to have this release's fixes",
            counted(len(outdated), "earlier file"),
            outdated[0],
        )
    return read, [
        dataclasses.replace(
            parts[each.part], path=each.place, label=each.label, is_earlier=each.content in earlier
        )
        for each in read
    ]


def _read_input(source: Input, corpus: Path) -> tuple[Input, Part | InputError]:
    """A worker's task. A fault in the file is returned, not raised, so that the other files are finished."""
    stored = load_part(corpus / PARTS / source.part) if source.part else None
    if stored and source.is_current:
        return source, stored
    try:
        now = source.as_it_is_now() if source.is_given else _if_unchanged(source)
        if now:
            source = now
            return source, _part_of(source, corpus)
    except InputError as error:
        return source, InputError(str(error))
    return source, stored or InputError(
        f"{source.label}: not found as it was, and the corpus holds no sound copy; "
        "give the file again, or use --replace"
    )


def _if_unchanged(earlier: Input) -> Input | None:
    if not earlier.file or not earlier.file.path.exists():
        return None
    try:
        now = earlier.as_it_is_now()
    except FileNotFoundError:  # one file of a group
        return None
    return now if now.content == earlier.content else None


def _part_of(source: Input, corpus: Path) -> Part:
    assert source.file and source.part
    folder = corpus / PARTS / source.part
    part = load_part(folder)
    if part and (source.options.skip_bad or not part.has_bad_records):
        return part
    batches = read_file(source.file, source.options)
    return write_part(folder, batches, source.keep_retracted, corpus / _READING, printable(source.place))


def _make(given: Sequence[Input], folder: Path, workers: int | None, scheduler: str | None) -> None:
    log.info("reading the input files into a corpus at %s", folder)
    _ingest(given, folder, True, workers, scheduler)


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
