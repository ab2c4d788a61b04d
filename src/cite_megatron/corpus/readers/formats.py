"""Tells an input's format from its content, and hands it to that format's reader."""

from collections.abc import Iterator
from pathlib import Path

from cite_megatron.corpus.batches import Batch, ReadOptions
from cite_megatron.corpus.ids import SpoiltId
from cite_megatron.corpus.inputs import InputFile, article_files, is_article_folder, is_input_name
from cite_megatron.corpus.readers.bibliographies import is_bibtex, is_tagged, read_bibtex, read_tagged
from cite_megatron.corpus.readers.jats import is_jats, read_jats
from cite_megatron.corpus.readers.pubmed import is_pubmed, read_pubmed
from cite_megatron.corpus.readers.reading import Reading
from cite_megatron.corpus.readers.tables import (
    is_delimited,
    is_json,
    is_parquet,
    read_delimited,
    read_json,
    read_parquet,
)
from cite_megatron.errors import InputError
from cite_megatron.progress import printable
from cite_megatron.tables.streams import Stream, StreamFault, open_member, open_streams, root_tag

# Raise it whenever some file would give other batches than before: stored parts are then made again.
READER_VERSION = 5

# The first that recognises a file's start reads it.
FORMATS = (
    (is_parquet, read_parquet),
    (is_json, read_json),
    (is_pubmed, read_pubmed),
    (is_jats, read_jats),
    (is_tagged, read_tagged),
    (is_bibtex, read_bibtex),
    (is_delimited, read_delimited),
)


def read_file(file: InputFile, options: ReadOptions) -> Iterator[Batch]:
    reading = Reading(options)
    try:
        for stream in _group_streams(file, reading) if file.members else _file_streams(file.path, reading):
            try:
                yield from _read_stream(stream, reading)
                reading.refuse_counts(stream.name)
            except StreamFault as fault:
                # A member is one record of many. A whole file that is cut short has lost an unknown number.
                if stream.member is None or fault.stream != stream.name:
                    raise
                reading.bad(fault.stream, fault.cause)
            yield from reading.take(only_if_full=True)
        yield from reading.take()
    except SpoiltId as error:
        raise InputError(printable(f"{file.path}: {error}")) from None
    except InputError as error:
        raise InputError(printable(str(error))) from None


def _file_streams(path: Path, reading: Reading) -> Iterator[Stream]:
    stream = None
    for stream in open_streams(path, reading.bad, is_input_name):
        yield stream
    if stream is None:
        raise InputError(f"{path}: the archive holds no input files")


def _group_streams(group: InputFile, reading: Reading) -> Iterator[Stream]:
    for member in group.members:
        paths = article_files(group.path, member)
        if is_article_folder(member) and not any("xml" in path.name for path in paths):
            reading.bad(str(group.path / member), f"has no {member}.xml, so gives no paper", known=True)
        for path in paths:
            yield from open_member(path, reading.bad)


def _read_stream(stream: Stream, reading: Reading) -> Iterator[Batch]:
    head = stream.start
    if not head:
        raise StreamFault(stream.name, "is empty; download or export the file again")
    if head.startswith(b"PK\x03\x04") or stream.head[257:262] == b"ustar":
        raise InputError(f"{stream.name}: is an archive inside an archive; unpack the outer one first")
    for recognises, read in FORMATS:
        if recognises(head):
            return read(stream, reading)
    if b"\0" in head[:100]:
        cause = "holds NUL bytes, so is neither UTF-8 text nor a known format; save it as UTF-8"
    else:
        root = root_tag(head)
        what = "a web page" if root.lower() == "html" else f"XML whose first element is <{root[:40]}>"
        cause = f"is {what}, not PubMed XML or JATS; download or export the file again"
    raise StreamFault(stream.name, cause)
