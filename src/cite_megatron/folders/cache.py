"""The cache: results that are only kept to save time, each in a folder CACHE/KIND/KEY."""

import fcntl
import json
import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import filelock

from cite_megatron.errors import NewerFormatError
from cite_megatron.folders.digests import digest
from cite_megatron.folders.files import cache_folder, files_under, naming, write_json
from cite_megatron.folders.ownership import LEDGER, files_in, remove_files
from cite_megatron.folders.results import MANIFEST, own_files
from cite_megatron.progress import log

Kind = Literal["corpora", "tokens", "tokenizers", "blend", "finetune", "exports", "digests"]
MEANINGS: dict[Kind, str] = {
    "corpora": "input files that `build` read",
    "tokens": "papers' tokens",
    "tokenizers": "tokenizers' rules",
    "blend": "general text's tokens",
    "finetune": "packed training questions",
    "exports": "runs that were given as a model",
    "digests": "large files' checksums",
}

_DIGESTS = ".digests.json"  # of an entry's files, and written last
_DIGEST = "[0-9a-f]{32}"
# Files that are written with no ledger, and are known by their names.
_UNRECORDED = {
    "corpora": rf"parts/{_DIGEST}/(index|\d{{5}}\.\w+\.parquet)",
    "tokens": rf"{_DIGEST}/{_DIGEST}\.(arrow|partial)",
    "tokenizers": r"checksums|(facts|fast|tokenizer)\.json",
    "digests": "digest",
}
# A process holds a shared lock on one byte of this file for each entry that it has used.
_IN_USE = ".in-use.lock"
_descriptors: dict[Path, int] = {}


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    size: int  # of our own files, in bytes
    last_used: float

    @property
    def kind(self) -> str:
        return self.folder.parent.name


def cached(kind: Kind, key: str, make: Callable[[Path], object], chosen: str | Path | None = None) -> Path:
    """The entry's folder, which `make(folder)` fills unless it is whole. One process makes it; others wait.

    The folder may not exist yet, or may hold a damaged or unfinished attempt, which `make` must replace.
    """
    entry = cache_entry(kind, key, chosen)
    if not _is_whole(entry, chosen):
        with filelock.FileLock(entry.with_suffix(".lock")), naming(entry):
            if not _is_whole(entry, chosen):
                if (entry / _DIGESTS).exists():
                    log.warning("%s: damaged, so it is made again", entry)
                    (entry / _DIGESTS).unlink()
                make(entry)
                files = {str(file.relative_to(entry)): digest(file, chosen) for file in files_under(entry)}
                write_json(entry / _DIGESTS, {"format_version": 1, "files": files})
    return entry


def cache_entry(kind: Kind, key: str, chosen: str | Path | None = None) -> Path:
    """The entry's folder, which may not exist yet. No other process trims it while this one lives."""
    entry = cache_folder(chosen) / kind / key
    entry.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # a read-only cache can still be read, and a new entry has no time to set
        _lock(entry, fcntl.LOCK_SH)
        os.utime(entry)
    return entry


def cache_entries(cache: Path) -> list[CacheEntry]:
    """The one that was used longest ago comes first."""
    entries = []
    for folder in (folder for kind in MEANINGS for folder in cache.glob(f"{kind}/*/")):
        if re.fullmatch(_DIGEST, folder.name) and not folder.is_symlink():
            # A running command may remove a file, and a later release's entry is not ours to judge.
            with suppress(FileNotFoundError, NewerFormatError):
                if sizes := [(folder / name).lstat().st_size for name in _own_files(folder)]:
                    entries.append(CacheEntry(folder, sum(sizes), folder.stat().st_mtime))
    return sorted(entries, key=lambda entry: entry.last_used)


def trim_cache(cache: Path, keep_bytes: int) -> tuple[list[CacheEntry], list[CacheEntry]]:
    """Removes entries, oldest first, until the rest fit. Returns those removed, and those found in use."""
    entries, removed, in_use = cache_entries(cache), [], []
    excess = sum(entry.size for entry in entries) - keep_bytes
    for entry in entries:
        if excess <= 0 and keep_bytes:
            break
        try:
            _lock(entry.folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            in_use.append(entry)
            continue
        try:
            _remove(entry.folder)
        finally:
            _lock(entry.folder, fcntl.LOCK_UN)
        removed.append(entry)
        excess -= entry.size
    return removed, in_use


def _is_whole(entry: Path, chosen: str | Path | None) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        files = json.loads((entry / _DIGESTS).read_bytes())["files"]
        return all(digest(entry / name, chosen) == files[name] for name in files)
    return False


def _own_files(entry: Path) -> set[str]:
    pattern = re.compile(_UNRECORDED.get(entry.parent.name, ""))
    recorded = own_files(entry) | {LEDGER, _DIGESTS}
    return {name for name in files_in(entry) if name in recorded or pattern.fullmatch(name)}


def _remove(entry: Path) -> None:
    """Writes nothing, since the disk may be full. The records go last, so a kill orphans no file."""
    own = _own_files(entry)
    remove_files(entry, own - {MANIFEST, LEDGER})
    remove_files(entry, own & {MANIFEST, LEDGER})
    left = files_in(entry)
    if all(re.fullmatch(r"\.[a-z-]+\.lock", name) for name in left):
        remove_files(entry, left)
        entry.with_suffix(".lock").unlink(missing_ok=True)
        with suppress(OSError):  # it holds a folder of the user's
            entry.rmdir()


def _lock(entry: Path, operation: int) -> None:
    file = entry.parent.parent.resolve() / _IN_USE
    if file not in _descriptors or not file.exists():  # closing a descriptor would drop all the locks
        _descriptors[file] = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
    fcntl.lockf(_descriptors[file], operation, 1, zlib.crc32(os.fsencode(entry.name)) >> 1)
