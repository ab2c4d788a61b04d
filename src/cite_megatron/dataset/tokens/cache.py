"""Keeps each paper's tokens on disk, so that it is tokenised once for all arms and all later builds.

A segment holds some papers of one shard of the corpus, and lies at tokens/TOKENIZER/SHARD/CHECKSUM.arrow. It
is never changed, and it takes its name only when whole. So builds that run at once need no lock, and an
interrupted build keeps every shard that it finished.
"""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from cite_megatron._native.samples import outer_seams
from cite_megatron.corpus.store import Corpus, Shard
from cite_megatron.dataset.columns import Strings, as_strings, buffers, sizes, slices
from cite_megatron.dataset.sources import paper_columns, write_papers
from cite_megatron.dataset.template import Template
from cite_megatron.dataset.tokens.encoder import Encoder
from cite_megatron.errors import InputError
from cite_megatron.folders.cache import cache_entry
from cite_megatron.folders.digests import Provenance, library_versions, new_checksum
from cite_megatron.folders.files import naming
from cite_megatron.folders.results import FORMAT_VERSIONS
from cite_megatron.progress import log
from cite_megatron.workers import open_executor, open_threads, run_tasks

# A shard's last segment takes all its remaining papers, which bounds the files that a build must map.
_SEGMENTS_PER_SHARD = 8
# The tokenizers use every core themselves. These threads read and write the other shards meanwhile.
_MOST_THREADS = 4
_ABANDONED_SECONDS = 24 * 3600
_OWN_NAME = "[0-9a-f]" * 32  # any other file in the cache is the user's


def encode_texts(encoder: Encoder, texts: Strings) -> dict[str, pa.Array]:
    """Each text's tokens, and its two ends, which alone can change beside other text.

    `head` is the text before the first seam, and `tail` the text from the last seam on. `head_tokens` and
    `tail_tokens` count their tokens; `head_tokens` is -1 for a text with no seam.
    """
    bounds, tokens = encoder.encode(texts)
    first, last = outer_seams(*buffers(texts)).T
    size = sizes(texts)
    heads = slices(texts, 0, np.maximum(first, 0)).dictionary_encode()
    tails = slices(texts, np.where(last < 0, size, last), size).dictionary_encode()
    head_tokens = np.diff(encoder.encode(heads.dictionary)[0])[heads.indices.to_numpy()]
    tail_tokens = np.diff(encoder.encode_continued(tails.dictionary)[0])[tails.indices.to_numpy()]
    head_tokens[(first < 0) | (head_tokens + tail_tokens > np.diff(bounds))] = -1
    return {
        "tokens": pa.LargeListArray.from_arrays(bounds, tokens),
        "head": heads,
        "tail": tails,
        "head_tokens": pa.array(head_tokens, pa.int32()),
        "tail_tokens": pa.array(tail_tokens, pa.int32()),
    }


class TokenCache:
    def __init__(self, root: Path, encoder: Encoder, template: Template, workers: int, scheduler: str | None):
        self._folder = cache_entry("tokens", _provenance(encoder, template).key, root)
        self._encoder, self._template = encoder, template
        self._workers, self._scheduler = workers, scheduler

    def segments(self, corpus: Corpus, wanted: np.ndarray) -> Iterator[tuple[Shard, pa.RecordBatch]]:
        """Memory-mapped segments that together hold every wanted paper, after tokenising those that lack."""
        lacking = {shard: wanted[shard.first_node :][: shard.papers].copy() for shard in corpus.shards}
        shards, tasks = [shard for shard, rows in lacking.items() if rows.any()], []
        with open_threads(self._workers) as threads:
            found = list(threads.map(lambda shard: [*_open_segments(self._folder / shard.checksum)], shards))
        for shard, segments in zip(shards, found, strict=True):
            if len(segments) >= _SEGMENTS_PER_SHARD - 1:
                lacking[shard][:] = True
            for segment in segments:
                lacking[shard][segment["row"].to_numpy()] = False
                yield shard, segment
            if lacking[shard].any():
                tasks.append((shard, np.flatnonzero(lacking[shard]).astype(np.int32)))
        if tasks:
            papers = sum(len(rows) for _, rows in tasks)
            cached = max(wanted.sum() - papers, 0)
            log.info("tokenising %s papers; %s were cached", f"{papers:,}", f"{cached:,}")
            yield from self._tokenised(corpus, tasks)

    def _tokenised(
        self, corpus: Corpus, tasks: list[tuple[Shard, np.ndarray]]
    ) -> Iterator[tuple[Shard, pa.RecordBatch]]:
        job = _Job(corpus.path, corpus.fingerprint, self._encoder, self._template, self._folder)
        here = open_threads(1 if self._workers == 1 else _MOST_THREADS)
        with open_executor(scheduler=self._scheduler) if self._scheduler else here as executor:
            files = run_tasks(executor, job.write_segment, tasks, "tokenising shards")
        with open_threads(self._workers) as threads:
            segments = list(threads.map(_open_segment, files))
        for (shard, _), file, segment in zip(tasks, files, segments, strict=True):
            if segment is None:
                raise InputError(f"{file}: not as a worker wrote it; set `cache` to a folder that all share")
            yield shard, segment


@dataclass(frozen=True)
class _Job:
    """What a worker needs, small enough to send with each task."""

    corpus: Path
    fingerprint: str
    encoder: Encoder
    template: Template
    folder: Path

    def write_segment(self, shard: Shard, rows: np.ndarray) -> Path:
        corpus = Corpus.open(self.corpus)
        if corpus.fingerprint != self.fingerprint:
            raise InputError(f"{self.corpus}: changed during the build; run it again")
        papers = corpus.take(shard.first_node + rows.astype(np.int64), ["id", *paper_columns(self.template)])
        columns = encode_texts(self.encoder, write_papers(self.template, papers))
        segment = pa.record_batch({"row": rows, "id": as_strings(papers["id"]), **columns})
        return _store(segment, self.folder / shard.checksum)


@dataclass
class _Digesting:
    """As much of a file as Arrow needs to write to it."""

    stream: BinaryIO
    digest: Any
    closed: bool = False

    def write(self, content: pa.Buffer) -> None:
        self.digest.update(content)
        self.stream.write(content)


def _provenance(encoder: Encoder, template: Template) -> Provenance:
    """What decides a paper's cached tokens, beside the content of its shard."""
    library = library_versions("gigatoken" if encoder.fast else "tokenizers")
    return Provenance(
        settings={"paper": template.paper, "max_words": template.max_words},
        inputs={"tokenizer": encoder.tokenizer.fingerprint},
        versions={"token-cache": FORMAT_VERSIONS["token-cache"], **library},
    )


def _store(segment: pa.RecordBatch, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        with naming(partial), partial.open("wb") as stream:
            sink = _Digesting(stream, _new_digest(folder))
            with pa.ipc.new_file(sink, segment.schema) as writer:
                writer.write(segment)
        file = folder / f"{sink.digest.hexdigest()}.arrow"
        partial.replace(file)  # with no fsync: after a power cut, the checksum finds what was lost
    finally:
        partial.unlink(missing_ok=True)
    return file


def _new_digest(folder: Path) -> Any:
    """It covers the segment's place too, so one that was moved there by mistake is not believed."""
    return new_checksum(f"{folder.parent.name}/{folder.name}".encode())


def _open_segments(folder: Path) -> Iterator[pa.RecordBatch]:
    for partial in folder.glob(f"{_OWN_NAME}.partial"):
        with suppress(FileNotFoundError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()
    for file in sorted(folder.glob(f"{_OWN_NAME}.arrow")):
        segment = _open_segment(file)
        if segment is None:
            log.warning("%s: damaged, so its papers are tokenised again", file)
            file.unlink(missing_ok=True)
        else:
            yield segment


def _open_segment(file: Path) -> pa.RecordBatch | None:
    try:
        with pa.memory_map(os.fspath(file)) as mapped:
            content = mapped.read_buffer()
    except FileNotFoundError:
        return None
    digest = _new_digest(file.parent)
    digest.update(content)
    return pa.ipc.open_file(content).get_batch(0) if digest.hexdigest() == file.stem else None
