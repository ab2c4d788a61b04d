"""Opens an input as streams of plain bytes: one for a file, or one for each member of an archive.

Faults of compression are reported here, with their position, and so is a file that inflates without end.
"""

import codecs
import io
import lzma
import re
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

from backports.zstd import ZstdError
from isal.igzip_lib import IsalError
from xopen import xopen

from cite_megatron.errors import InputError
from cite_megatron.tables.delimited import OnFault, refuse

MAX_RECORD_BYTES = 32 << 20
# PubMed inflates 6 to 11 times.
MAX_INFLATION = 200
ALWAYS_ALLOWED_BYTES = 128 << 20

# Of the names that are read in a folder or an archive.
SUFFIXES = (
    *("parquet", "json", "jsonl", "ndjson", "xml", "nxml", "nbib", "medline", "ris", "ciw", "bib", "bibtex"),
    *("csv", "tsv", "tab", "txt", "zip", "tar", "tgz", "gz", "bz2", "xz", "zst"),
)
# What publishers, and `download`, keep beside their data.
COMPANION = re.compile(
    r"(readme|licen[cs]e|release_notes)(\.\w+)?|manifest(\.json)?|.*\.md5|.*_stats\.html|.*\.filelist\.\w+",
    re.IGNORECASE,
)

Wanted = Callable[[PurePath], bool]

_DATA = re.compile(rf"(?!\.|~\$).*\.({'|'.join(SUFFIXES)})", re.IGNORECASE | re.DOTALL)
_HEAD_BYTES = 1 << 16
_PATIENCE_SECONDS = 0.5
# The first tag, after any declaration, comments and document type.
_ROOT = re.compile(rb"(?:<!--.*?-->|<[?!][^<>]*+>?|[^<]++)*+<([A-Za-z_][\w.:-]*)", re.DOTALL)
_DAMAGE: tuple[Any, ...] = (  # isal's stubs take its error class for an instance
    EOFError,
    OSError,
    IsalError,
    ZstdError,
    lzma.LZMAError,
    zlib.error,
    tarfile.TarError,
    zipfile.BadZipFile,
)


class StreamFault(InputError):
    """The stream of this name cannot be read on. If it is an archive's member, the others may be sound."""

    def __init__(self, stream: str, cause: str):
        super().__init__(f"{stream}: {cause}")
        self.stream, self.cause = stream, cause


class TooInflated(InputError):
    def __init__(self, name: str):
        super().__init__(
            f"{name}: inflates to over {MAX_INFLATION} times its size; if it is sound, ingest it uncompressed"
        )


@dataclass(frozen=True)
class Stream:
    name: str  # for messages
    file: IO[bytes]
    head: bytes  # the first bytes, which `file` has yet to give
    path: Path  # of the stored file
    member: str | None = None  # its name in an archive

    @property
    def start(self) -> bytes:
        """`head` without a byte-order mark and white space."""
        return self.head.removeprefix(codecs.BOM_UTF8).lstrip()


def root_tag(head: bytes) -> str:
    """With its prefix, if it has one. Empty if these first bytes are not XML's."""
    found = _ROOT.match(head) if head.startswith(b"<") else None
    return found[1].decode() if found else ""


def inflation_limit(path: Path) -> int:
    return max(ALWAYS_ALLOWED_BYTES, MAX_INFLATION * path.stat().st_size)


def is_data_name(path: PurePath) -> bool:
    """Whether a file that was found in a folder or an archive, rather than named, should be read."""
    return bool(_DATA.fullmatch(path.name)) and not COMPANION.fullmatch(path.name)


def open_streams(
    path: Path, on_fault: OnFault = refuse, wanted: Wanted = is_data_name
) -> Generator[Stream, None, None]:
    """Each stream must be finished with before the next is asked for.

    `on_fault` is told of an archive's member that cannot be opened.
    """
    return _streams(path, on_fault, wanted, watched=True)


def open_member(path: Path, on_fault: OnFault) -> Iterator[Stream]:
    """The stream of a file that is one record among many, as an archive's member is."""
    with io.BufferedReader(io.FileIO(path), _HEAD_BYTES) as stored:
        head = stored.peek(_HEAD_BYTES)
        if head.startswith((b"<", b"{")):  # looking for compression costs as much as a small file
            yield Stream(str(path), stored, head, path, path.name)
        else:
            yield from _Source(path, stored, on_fault, is_data_name, watched=True).member(
                stored, path.name, str(path)
            )


def _streams(path: Path, on_fault: OnFault, wanted: Wanted, watched: bool) -> Generator[Stream, None, None]:
    with path.open("rb") as stored:
        source = _Source(path, stored, on_fault, wanted, watched)
        if stored.peek(4).startswith(b"PK\x03\x04"):
            yield from _zip_members(source)
            return
        stream = source.inflated(stored, str(path))
        if stream.head[257:262] == b"ustar":
            yield from _tar_members(source, stream)
        else:
            yield stream


def _check_inflation(path: Path, wanted: Wanted) -> None:
    """Inflates the whole file without parsing it. Other faults are left for its reader to meet."""
    with suppress(StreamFault):
        for stream in _streams(path, lambda place, cause: None, wanted, watched=False):
            with suppress(StreamFault):
                while stream.file.read(1 << 20):
                    pass


def _zip_members(source: "_Source") -> Iterator[Stream]:
    with source.reporting(str(source.path)), zipfile.ZipFile(source.stored) as archive:
        if {"[Content_Types].xml", "content.xml"} & set(archive.namelist()):
            raise StreamFault(str(source.path), "is an office document; save the sheet as 'CSV UTF-8'")
        for member in archive.infolist():
            if not member.is_dir() and source.wanted(PurePosixPath(member.filename)):
                try:
                    content = archive.open(member)
                except (RuntimeError, ValueError):
                    cause = "encrypted, or packed by a rare method; unzip it first"
                    source.on_fault(f"{source.path}: {member.filename}", cause)
                else:
                    yield from source.member(content, member.filename)


def _tar_members(source: "_Source", stream: Stream) -> Iterator[Stream]:
    with source.reporting(stream.name), tarfile.open(fileobj=stream.file, mode="r|") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep an entry for each member
            if member.isfile() and source.wanted(PurePosixPath(member.name)):
                content = archive.extractfile(member)
                assert content is not None
                yield from source.member(content, member.name)
        # tarfile takes a damaged or missing header for the end, and stops short of gzip's checksum.
        rest = archive.fileobj
        assert rest is not None
        padding = 0
        while block := rest.read(_HEAD_BYTES):
            padding += len(block)
            if block.strip(b"\0"):
                raise tarfile.ReadError("a damaged header")
        if not padding:
            raise EOFError


class _Source:
    """A stored file, and how many bytes may still come out of it."""

    def __init__(
        self, path: Path, stored: "io.BufferedReader[Any]", on_fault: OnFault, wanted: Wanted, watched: bool
    ):
        self.path, self.stored, self.on_fault, self.wanted = path, stored, on_fault, wanted
        self._allowed_bytes = inflation_limit(path)
        # The time, the bytes still allowed and the stored bytes read, when the rate was last looked at.
        self._last_look = (time.thread_time(), self._allowed_bytes, 0) if watched else None

    def inflated(self, packed: IO[bytes], name: str, member: str | None = None) -> Stream:
        with self.reporting(name):
            # With no name to go by, xopen goes by content: browsers unpack files and keep the ".gz".
            plain = xopen(io.BufferedReader(_Nameless(packed)), "rb", threads=0)
        file = io.BufferedReader(_Metered(plain, name, self), _HEAD_BYTES)
        return Stream(name, file, file.peek(_HEAD_BYTES), self.path, member)

    def member(self, packed: IO[bytes], member: str, name: str | None = None) -> Iterator[Stream]:
        name = name or f"{self.path}: {member}"
        try:
            stream = self.inflated(packed, name, member)
        except StreamFault as fault:
            if fault.stream != name:
                raise
            self.on_fault(name, fault.cause)
        else:
            yield stream

    def count(self, inflated_bytes: int, name: str) -> None:
        """Parsing up to the limit could take hours, so a file that is heading past it is measured at once."""
        self._allowed_bytes -= inflated_bytes
        if self._allowed_bytes < 0:
            raise TooInflated(name)
        if self._last_look and time.thread_time() > self._last_look[0] + _PATIENCE_SECONDS:
            _, allowed_bytes, position = self._last_look
            self._last_look = time.thread_time(), self._allowed_bytes, self.stored.tell()
            if allowed_bytes - self._allowed_bytes > MAX_INFLATION // 2 * (self.stored.tell() - position):
                self._last_look = None
                _check_inflation(self.path, self.wanted)

    @contextmanager
    def reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            at = f"byte {self.stored.tell():,}"
            cause = f"cut short at {at}" if isinstance(error, EOFError) else f"damaged before {at} ({error})"
            raise StreamFault(name, f"{cause}; download or copy the file again") from None


class _Nameless(io.RawIOBase):
    def __init__(self, inner: Any):
        self._inner = inner

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._inner.readinto(buffer)


class _Metered(_Nameless):
    def __init__(self, inner: Any, name: str, source: _Source):
        super().__init__(inner)
        self._name, self._source = name, source

    def readinto(self, buffer: Any) -> int:
        with self._source.reporting(self._name):
            count = self._inner.readinto(buffer)
        self._source.count(count, self._name)
        return count
