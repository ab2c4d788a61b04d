"""Reads PubMed XML. The stream is cut between records into small documents, which csrc/pubmed.cpp reads.

A document of half a megabyte stays in cache while it is inflated, parsed and walked.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from cite_megatron._native.graph import PubmedRecords
from cite_megatron.corpus.batches import SKIP_ADVICE, Batch, sample_edges
from cite_megatron.corpus.ids import Keys, clean_ids, id_keys, is_hashed
from cite_megatron.corpus.inputs import is_input_name
from cite_megatron.corpus.readers.reading import Reading
from cite_megatron.errors import InputError
from cite_megatron.tables.streams import MAX_RECORD_BYTES, Stream, open_streams, root_tag

_ROOTS = ("PubmedArticleSet", "PubmedBookArticleSet", "PubmedArticle", "PubmedBookArticle")
_BLOCK_BYTES = 1 << 19
_BATCH_XML_BYTES = 256 << 20
_RECORD_ENDS = (b"</PubmedArticle>", b"</PubmedBookArticle>")
_RECORD_BOUND = re.compile(rb"<(/?)(?:PubmedArticle|PubmedBookArticle|DeleteCitation)(?:>|\s)")
_NO_RECORD = re.compile(rb"(?:\xef\xbb\xbf|\s|<[?!][^<>]*+>|</?Pubmed(?:Book)?ArticleSet[^<>]*+>)*+")
_TOO_LARGE = f"the next record is over {MAX_RECORD_BYTES >> 20} MiB; remove it"


def is_pubmed(head: bytes) -> bool:
    return root_tag(head) in _ROOTS


def read_pubmed(stream: Stream, reading: Reading) -> Iterator[Batch]:
    reading.expect_papers(stream.name)

    def fault(offset: int, cause: str) -> InputError:
        return InputError(f"{_place(stream, _line_at(stream, offset), offset)}: {cause}")

    root = root_tag(stream.start)
    start_tag, end_tag = (f"<{root}>".encode(), f"</{root}>".encode()) if root.endswith("Set") else (b"", b"")
    records = PubmedRecords()
    sieve = _Sieve(stream, reading) if reading.options.skip_bad else None
    unread, done_bytes, batch_start = b"", 0, 0
    finished = False
    while not finished:
        # Doubling keeps the work linear when a record spans many blocks.
        wanted = min(max(_BLOCK_BYTES, len(unread)), MAX_RECORD_BYTES + 1 - len(unread))
        block = stream.file.read(wanted)
        finished = len(block) < wanted
        unread += block
        cut = len(unread) if finished else _after_last_record(unread)
        opening = start_tag if done_bytes else b""
        document = b"".join([opening, memoryview(unread)[:cut], b"" if finished else end_tag])
        try:
            if not ((cut or opening and finished) and records.read(document, may_be_cut=not finished)):
                cut = 0
            elif sieve:
                sieve.keep(document)
        except ValueError as error:
            cause, offset = error.args
            is_cut_short = finished and not unread.rstrip().endswith(end_tag or _RECORD_ENDS)
            if is_cut_short and (sieve or document.find(b"<", offset + 1) < 0):
                cause, offset = "cut short: the XML ends before its elements are closed", len(document)
            # There is no knowing how many records a file has lost with its end.
            if is_cut_short or not sieve:
                offset = done_bytes + max(0, min(offset - len(opening), cut))
                advice = "" if is_cut_short else SKIP_ADVICE
                raise fault(offset, f"{cause}; download or export the file again{advice}") from None
            sieve.sift(unread[:cut], done_bytes)
        if len(unread) - cut > MAX_RECORD_BYTES:
            if not sieve:
                raise fault(done_bytes, _TOO_LARGE + SKIP_ADVICE)
            cut = _after_last_record(unread) or len(unread) - len(_RECORD_ENDS[1])
            sieve.sift(unread[:cut], done_bytes, is_unfinished=not unread.endswith(_RECORD_ENDS, 0, cut))
        if sieve:
            sieve.line += unread.count(b"\n", 0, cut)
        unread, done_bytes = unread[cut:], done_bytes + cut
        if finished or done_bytes - batch_start >= _BATCH_XML_BYTES:
            yield _batch(sieve.sound(records) if sieve else records)
            records, batch_start = PubmedRecords(), done_bytes


class _Sieve:
    """For --skip-bad. A fault leaves half a record in a batch, so sound XML is kept to be read again."""

    def __init__(self, stream: Stream, reading: Reading):
        self.line = 1  # of the next XML
        self._stream, self._reading = stream, reading
        self._documents: list[bytes] = []
        self._has_sifted = self._is_in_large_record = False

    def keep(self, document: bytes) -> None:
        self._documents.append(document)

    def sift(self, xml: bytes, offset: int, is_unfinished: bool = False) -> None:
        """Tries each record on its own. `is_unfinished` says that the last is too large, and goes on."""
        bounds = [
            0,
            *(each.end() if each[1] else each.start() for each in _RECORD_BOUND.finditer(xml)),
            len(xml),
        ]
        line = self.line
        for start, end in itertools.pairwise(bounds):
            piece, is_reported = xml[start:end], self._is_in_large_record
            self._is_in_large_record = is_unfinished and end == len(xml)
            if not is_reported and not _NO_RECORD.fullmatch(piece):
                try:
                    if self._is_in_large_record:
                        raise ValueError(_TOO_LARGE, 0)
                    PubmedRecords().read(piece, may_be_cut=False)
                    self.keep(piece)
                except ValueError as error:
                    cause, at = error.args[0], max(error.args[1], 0)
                    place = _place(self._stream, line + piece.count(b"\n", 0, at), offset + start + at)
                    self._reading.bad(place, cause)
            line += piece.count(b"\n")
        self._has_sifted = True

    def sound(self, records: PubmedRecords) -> PubmedRecords:
        if self._has_sifted:
            records = PubmedRecords()
            for document in self._documents:
                records.read(document, may_be_cut=False)
        self._documents, self._has_sifted = [], False
        return records


def _place(stream: Stream, line: int, offset: int) -> str:
    return f"{stream.name}, line {line:,} (byte {offset:,})"


def _line_at(stream: Stream, offset: int) -> int:
    """Reads the stream again, so that sound files do not pay for counting lines."""
    line = 1
    with closing(open_streams(stream.path, wanted=is_input_name)) as streams:
        file = next(each.file for each in streams if each.name == stream.name)
        while offset and (block := file.read(min(offset, 1 << 20))):
            offset -= len(block)
            line += block.count(b"\n")
    return line


def _after_last_record(xml: bytes) -> int:
    """0 if no record ends in `xml`."""
    cut = 0
    for end in _RECORD_ENDS:
        found = xml.rfind(end, cut)
        cut = found + len(end) if found >= 0 else cut
    return cut


def _batch(records: PubmedRecords) -> Batch:
    dropped = Counter(no_id=records.references_without_id, malformed=records.references_malformed)
    found = records.take_columns()
    bounds, references = found["references"][0], _strings(found["references"][1])
    table = pa.table(
        {
            **{name: _strings(found[name]) for name in ("id", "text", "title", "doi", "pmcid")},
            "year": pa.array(found["year"], mask=found["year"] == 0),
            **{
                name: pa.ListArray.from_arrays(found[name][0], _strings(found[name][1]))
                for name in ("languages", "publication_types", "mesh")
            },
            "references": pa.ListArray.from_arrays(bounds, _reference_keys(references)),
            "version": found["version"],
            "retracted": found["retracted"].astype(bool),
            "deletion": found["version"] == 0,
        }
    )
    samples = sample_edges(table["id"], bounds, references)
    return Batch(records=table if len(table) else None, dropped_references=dropped, sample_edges=samples)


def _reference_keys(ids: pa.Array) -> Keys:
    """Most are PMIDs, which are clean."""
    keys = id_keys(ids)
    others = np.flatnonzero(is_hashed(keys))
    keys[others] = id_keys(clean_ids(ids.take(others), []))
    return keys


def _strings(buffers: tuple[Any, Any]) -> pa.Array:
    offsets, data = buffers
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
