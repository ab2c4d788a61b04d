"""The rules of a stage's folder: one writer at a time, no result without a manifest, and no file of the
user's removed or overwritten.

`staged` suits a stage that makes its result in one go. A stage that keeps work between attempts holds
`locked`, and writes through `publish`, `claim` or `place`. Manifests hold no times or host names, so that
the same work gives the same bytes.
"""

import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from cite_megatron.errors import DamagedError, InputError, InUseError, NewerFormatError
from cite_megatron.folders.digests import fingerprint
from cite_megatron.folders.files import naming, sync, write_json
from cite_megatron.folders.ownership import (
    LEDGER,
    Ledger,
    collisions,
    edited_ledger,
    files_in,
    inside,
    move_files,
    refuse_collisions,
    remove_files,
    remove_scratch,
    scratch,
)
from cite_megatron.progress import log

MANIFEST = "manifest.json"

# The newest version of each kind of folder. Every older version must stay readable.
FORMAT_VERSIONS = {
    "download": 1,
    "corpus": 2,
    "token-cache": 1,
    "blend-cache": 1,
    "dataset": 2,
    "run": 2,
    "checkpoint": 1,
    "model": 2,
    "export": 1,  # for another tool, and never read back
    "scores": 2,
    "report": 1,
    "study": 2,
}

_SEAL_KEYS = {"corpus": "checksum", "dataset": "seal"}  # every other kind calls its seal `fingerprint`
_PARTIAL = ".partial"  # being written: thrown away by the next writer
_COMPLETE = ".complete"  # whole, and being moved into place: the next writer finishes the move


def read_manifest(folder: Path, kind: str | None = None) -> dict[str, Any]:
    """The manifest of a finished folder, which must be of this `kind` if one is given."""
    file = folder / MANIFEST
    wanted = kind or "result"
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder; give the path of a {wanted}")
    if not file.is_file():
        raise InputError(
            f"{folder}: not a finished {wanted} (no {MANIFEST}); run the command that writes it again"
        )
    try:
        manifest = json.loads(file.read_bytes())
        found, version = manifest["kind"], manifest["format_version"]
        newer = version > FORMAT_VERSIONS[found]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedError(f"{file}: damaged, or not written by cite-megatron") from None
    if kind not in (None, found):
        raise InputError(f"{folder}: holds a {found}, not a {kind}; give another folder")
    if newer:
        raise NewerFormatError(
            f"{folder}: {found} format version {version} is newer than this release reads "
            f"({FORMAT_VERSIONS[found]}); upgrade cite-megatron"
        )
    return manifest


def kind_of(folder: Path) -> str | None:
    """What cite-megatron wrote or began in the folder, even if that is damaged or of a later release.

    Other tools also write a manifest.json, which gives None.
    """
    content = (folder / MANIFEST).read_bytes() if (folder / MANIFEST).is_file() else b""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        if "format_version" in (manifest := json.loads(content)) and manifest["kind"] in FORMAT_VERSIONS:
            return manifest["kind"]
    opened = [kind for kind in FORMAT_VERSIONS if content.startswith(_opening(kind))]
    begun = [kind for kind in FORMAT_VERSIONS if _lock_file(folder, kind).exists()]
    return next(iter(opened + begun), None)


def write_manifest(folder: Path, kind: str, body: Mapping[str, Any]) -> None:
    if _lock_file(folder, kind).exists():  # `locked` has made sure that any earlier manifest is ours
        with edited_ledger(folder) as ledger:
            ledger.kept.add(MANIFEST)
    write_json(folder / MANIFEST, {"kind": kind, "format_version": FORMAT_VERSIONS[kind], **body})


def write_sealed(folder: Path, kind: str, body: Mapping[str, Any]) -> str:
    """Writes a manifest that ends in a digest of `body`, its seal, and returns the seal."""
    seal = fingerprint(body)
    write_manifest(folder, kind, {**body, _SEAL_KEYS.get(kind, "fingerprint"): seal})
    return seal


def read_sealed(folder: Path, kind: str, advice: str) -> dict[str, Any]:
    """The manifest, if it is as `write_sealed` left it. `advice` tells the user what to do if not."""
    damaged = DamagedError(f"{folder / MANIFEST}: damaged or edited; {advice}")
    try:
        manifest = read_manifest(folder, kind)
    except DamagedError:
        raise damaged from None
    key = _SEAL_KEYS.get(kind, "fingerprint")
    body = {k: v for k, v in manifest.items() if k not in ("kind", "format_version", "entries", key)}
    if fingerprint(body) != manifest.get(key):
        raise damaged
    return manifest


@contextmanager
def locked(
    folder: Path,
    kind: str,
    *,
    replace: bool = False,
    released: Callable[[Path], Iterable[Path]] | None = None,
) -> Iterator[None]:
    """Makes the folder and holds it for writing. Refuses one in use, or one that holds something else.

    With `replace`, a damaged manifest of ours is no obstacle. Release 0.1 kept no ledger, so for a folder
    that has none, `released(folder)` may name the files that the stage wrote there in place.
    """
    lock_file = _lock_file(folder, kind)
    made, used_before = not folder.exists(), lock_file.exists() or (folder / MANIFEST).exists()
    # A copy of an unfinished run may lack the hidden files, and is known by the record of its start.
    if kind == "run" and not used_before and released and any(released(folder)):
        used_before = True
    else:
        _refuse_another_folder(folder, kind, replace)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InUseError(
            f"{folder}: another command is writing here; wait for it, or give another folder"
        ) from None
    try:
        with naming(folder):
            if used_before and Ledger.read(folder) == Ledger():
                _enter_unrecorded(folder, released)
            for name in Ledger.read(folder).scratch:
                remove_scratch(folder, name)
            _move_into_place(folder)
            yield
    finally:
        with suppress(OSError):
            if list(folder.iterdir()) == [lock_file]:
                lock_file.unlink()
                if made:
                    folder.rmdir()
        lock.release()


@contextmanager
def publish(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, manifest included; its files then replace the earlier result.

    The caller holds `locked(folder)`. Until the block succeeds the earlier result is untouched. Its files
    that the new one lacks are removed, and anything else in `folder` stays.
    """
    with scratch(folder, folder / _PARTIAL) as partial:
        yield partial
        entries = sorted(entry.name for entry in partial.iterdir() if entry.name != MANIFEST)
        write_json(partial / MANIFEST, {**read_manifest(partial), "entries": entries})
        sync(partial)
        with edited_ledger(folder) as ledger:
            ledger.incoming = files_in(partial)
            if (folder / MANIFEST).exists() and MANIFEST not in ledger.files:
                _set_aside(folder, collisions(folder, ledger.incoming, ledger.files))
            refuse_collisions(folder, [*ledger.incoming, _COMPLETE], ledger.files)
            _refuse_links(folder, entries)
        partial.rename(folder / _COMPLETE)
    _move_into_place(folder)


@contextmanager
def staged(folder: Path, kind: str) -> Iterator[Path]:
    """`locked` and `publish` in one."""
    with locked(folder, kind, replace=True), publish(folder) as partial:
        yield partial


def own_files(folder: Path) -> set[str]:
    """The names of the files that are recorded as ours, for a caller that changes nothing."""
    return Ledger.read(folder).files or _listed_files(folder)


def _lock_file(folder: Path, kind: str) -> Path:
    return folder / f".{kind}.lock"


def _opening(kind: str) -> bytes:
    return f'{{\n  "kind": "{kind}",\n'.encode()


def _refuse_another_folder(folder: Path, kind: str, replace: bool) -> None:
    if (folder / MANIFEST).exists():
        try:
            read_manifest(folder, kind)
        except DamagedError:
            if not (replace and _was_our_manifest(folder, kind)):
                raise
    elif folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file; give a folder for the {kind}")
    elif folder.exists() and not _lock_file(folder, kind).exists() and any(folder.iterdir()):
        raise InputError(f"{folder}: holds other files; give a new or empty folder for the {kind}")


def _was_our_manifest(folder: Path, kind: str) -> bool:
    content, opening = (folder / MANIFEST).read_bytes(), _opening(kind)
    recorded = MANIFEST in Ledger.read(folder).files or opening.startswith(content)
    return content.startswith(opening) or (recorded and _lock_file(folder, kind).exists())


def _refuse_links(folder: Path, entries: Iterable[str]) -> None:
    """A linked folder may lie on another disk, or be shared with another result."""
    for name in entries:
        if (folder / name).is_symlink() and (folder / name).is_dir():
            raise InputError(f"{folder / name}: is a link to a folder; remove it, or give another output")


def _set_aside(folder: Path, names: list[str]) -> None:
    """With no ledger and a damaged manifest, nothing says whose these files are."""
    places = (folder / f"set-aside-{number}" for number in itertools.count(1))
    aside = next(path for path in places if not path.exists())
    move_files(folder, aside, sorted(names, key=lambda name: name == MANIFEST))
    log.warning("%s: holds the files that were replaced, since their manifest was damaged", aside)


def _move_into_place(folder: Path) -> None:
    """Safe to repeat after a kill at any point; `folder` has a manifest only while it is whole."""
    complete, ledger = folder / _COMPLETE, Ledger.read(folder)
    if not ledger.incoming:
        return
    if (complete / MANIFEST).exists():
        waiting = files_in(complete)
        refuse_collisions(folder, waiting, ledger.files)
        (folder / MANIFEST).unlink(missing_ok=True)
        remove_files(folder, ledger.result - ledger.incoming)
        for empty in (path for path in complete.iterdir() if path.is_dir()):
            (folder / empty.name).mkdir(exist_ok=True)
        move_files(complete, folder, sorted(waiting - {MANIFEST}))
        with edited_ledger(folder) as ledger:
            ledger.result, ledger.kept = set(ledger.incoming), ledger.kept - ledger.incoming
        move_files(complete, folder, [MANIFEST])
    if not files_in(complete):
        shutil.rmtree(complete, ignore_errors=True)
    with edited_ledger(folder) as ledger:
        ledger.incoming = set()


def _enter_unrecorded(folder: Path, released: Callable[[Path], Iterable[Path]] | None) -> None:
    """Starts the ledger of a folder that release 0.1 wrote, or left half-written."""
    complete = folder / _COMPLETE
    if (complete / ".outdated").exists():
        (complete / ".outdated").rename(folder / MANIFEST)
    with edited_ledger(folder) as ledger:
        ledger.result = _listed_files(folder)
        ledger.kept = {path.relative_to(folder).as_posix() for path in (released(folder) if released else ())}
        if (complete / MANIFEST).exists():
            ledger.incoming = _listed_files(folder, complete) | files_in(complete)
        elif complete.is_dir() and not files_in(complete):
            shutil.rmtree(complete)
        if (folder / _PARTIAL).is_dir():
            ledger.scratch.add(_PARTIAL)


def _listed_files(folder: Path, manifest_folder: Path | None = None) -> set[str]:
    """The files that a manifest names. Its `entries` alone say nothing of what a sub-folder holds."""
    try:
        manifest = read_manifest(manifest_folder or folder)
        names = [MANIFEST, *manifest.get("entries", ())]
        match manifest["kind"]:
            case "corpus":
                tables = [*manifest["shards"], *manifest["passage_files"], *manifest.get("id_files", ())]
                names += [*manifest["graph"], *(table["file"] for table in tables)]
            case "dataset":
                names += manifest["files"]
            case "scores":
                names += [f"outcomes/{task}.jsonl" for task in manifest["outcomes"]]
            case "model" if "additional_chat_templates" in names:
                templates = folder.glob("additional_chat_templates/*.jinja")
                names += [file.relative_to(folder).as_posix() for file in templates]
        return {name for name in inside(names) if (folder / name).is_file()} - {LEDGER}
    except (InputError, DamagedError, KeyError, TypeError):
        return set()
