"""Digests of files, of values, and of all that decides a result.

XXH3 is faster than the disk, and `xxhsum -H2` prints the same digits.
"""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import xxhash

from cite_megatron.folders.files import cache_folder

_WORTH_REMEMBERING_BYTES = 1 << 20
# File systems keep times in steps of up to 2 s, and a second change within one step leaves them as they are.
_SETTLED_NS = 3 * 10**9


def new_checksum(start: Any = b"") -> xxhash.xxh3_128:
    """For bytes that come in pieces: `update` with each, then `hexdigest`."""
    return xxhash.xxh3_128(start)


def checksum_of(content: Any) -> str:
    """Of bytes, or of any other buffer."""
    return xxhash.xxh3_128_hexdigest(content)


def checksum(file: Path) -> str:
    """Reads the file every time, and so also finds damage that left its times alone."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, new_checksum).hexdigest()


def digest(file: Path, cache: str | Path | None = None) -> str:
    """The file's `checksum`, which the cache remembers for as long as the file's size and times stay."""
    began_ns, status = time.time_ns(), file.stat()
    if status.st_size < _WORTH_REMEMBERING_BYTES:
        return checksum(file)
    note = cache_folder(cache) / "digests" / fingerprint(str(file.resolve())) / "digest"
    stamp = _stamp(status)
    with suppress(OSError, ValueError):
        # The seal also fails for a note that is damaged, or that another process has half written.
        remembered, seal = note.read_text(encoding="ascii").split()
        if seal == fingerprint([stamp, remembered]):
            return remembered
    found = checksum(file)
    if began_ns - status.st_ctime_ns > _SETTLED_NS and _stamp(file.stat()) == stamp:
        with suppress(OSError):  # the cache is full or read-only
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(f"{found} {fingerprint([stamp, found])}", encoding="ascii")
    return found


def _stamp(status: os.stat_result) -> list[int]:
    """`cp -p` and `touch` can restore the time of modification, but not that of the last change."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def sampled_digest(file: Path) -> str:
    """What earlier releases stored of a large file. It misses most edits, so it only recognises theirs."""
    size, piece = file.stat().st_size, 16 << 10
    sample = hashlib.sha256(str(size).encode())
    with file.open("rb") as stream:
        for start in range(0, size, max(piece, size // 256)):
            stream.seek(start)
            sample.update(stream.read(piece))
    return sample.hexdigest()


def fingerprint(value: Any) -> str:
    """A short digest of JSON values, for telling whether settings or inputs changed."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What decides a result, in JSON values. One function of each stage returns it, which the study,
    the resume check and the caches all call to ask whether a result is still valid.

    `settings` are resolved, defaults and `auto` included. Left out are those that only say how the work is
    carried out, and a later release's setting while it has the value that gives the earlier result.
    `inputs` are fingerprints of content, never paths. `versions` holds the stage's own number, which rises
    when a change to the code changes the result, and those of the libraries that can change it.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return fingerprint(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Equal to a copy that was stored as JSON."""
        return json.loads(json.dumps(asdict(self)))

    def difference(self, stored: Mapping[str, Any]) -> tuple[str, str, Any, Any] | None:
        """The first change since `stored`, an earlier `to_dict`: its part, its name, then, and now."""
        for part, now in self.to_dict().items():
            then = stored.get(part, {})
            for name in {**now, **then}:
                if then.get(name) != now.get(name):
                    return part, name, then.get(name), now.get(name)
        return None


def library_versions(*names: str) -> dict[str, str | None]:
    """Of these distributions, without importing them. One that is not installed has None."""
    return {name: _installed(name) for name in names}


def _installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
