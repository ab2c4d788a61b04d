"""Which files in a stage's folder are ours. No other file is ever removed or overwritten.

A file is entered in the folder's ledger before it is written, so a kill leaves none of ours unrecorded. Only
the process that holds the folder's lock may change the ledger. Every path given here begins with `folder`.
"""

import dataclasses
import json
import os
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from cite_megatron.errors import InputError, NewerFormatError
from cite_megatron.folders.files import write_json

LEDGER = ".own-files.json"
_VERSION = 1
_editing = threading.RLock()


@dataclass
class Ledger:
    """Names relative to the folder."""

    result: set[str] = field(default_factory=set)  # published together, and replaced together
    incoming: set[str] = field(default_factory=set)  # the next result, while it is moved into place
    kept: set[str] = field(default_factory=set)  # written in place, and kept until their stage removes them
    scratch: set[str] = field(default_factory=set)  # folders that are ours with all that they hold

    @property
    def files(self) -> set[str]:
        return self.result | self.kept

    @classmethod
    def read(cls, folder: Path) -> "Ledger":
        """A missing or damaged ledger proves nothing to be ours."""
        try:
            stored = json.loads((folder / LEDGER).read_bytes())
            if (version := stored.pop("format_version")) > _VERSION:
                raise NewerFormatError(
                    f"{folder / LEDGER}: format version {version} is newer than this release reads; "
                    "upgrade cite-megatron"
                )
            return cls(**{part: inside(names) for part, names in stored.items()})
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return cls()


@contextmanager
def edited_ledger(folder: Path) -> Iterator[Ledger]:
    with _editing:
        ledger = Ledger.read(folder)
        before = dataclasses.asdict(ledger)
        yield ledger
        after = dataclasses.asdict(ledger)
        if not any(after.values()):
            (folder / LEDGER).unlink(missing_ok=True)
        elif after != before:
            parts = {part: sorted(names) for part, names in after.items() if names}
            write_json(folder / LEDGER, {"format_version": _VERSION, **parts})


def claim(folder: Path, *files: Path) -> None:
    """Records files that are about to be written in place. Refuses if one is there and is not ours."""
    names = {_name(folder, file) for file in files}
    with edited_ledger(folder) as ledger:
        refuse_collisions(folder, names, ledger.files)
        ledger.kept |= names


def remove_own(folder: Path, path: Path) -> None:
    """Removes our files at or under `path`, and the folders that this leaves empty."""
    with edited_ledger(folder) as ledger:
        names = _under(ledger.files, _name(folder, path))
        remove_files(folder, names)
        ledger.result -= names
        ledger.kept -= names


def place(folder: Path, source: Path, target: Path) -> None:
    """Moves a finished file or folder to `target`, in place of our earlier files there.

    A folder arrives in one step, unless the user keeps files in `target`.
    """
    if not source.is_dir():
        claim(folder, target)
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
        return
    names = files_in(source)
    claim(folder, *(target / name for name in names))  # a collision is refused before anything goes
    remove_own(folder, target)
    claim(folder, *(target / name for name in names))
    if target.exists():
        move_files(source, target, sorted(names))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)


@contextmanager
def scratch(folder: Path, path: Path) -> Iterator[Path]:
    """Makes `path` an empty folder of ours, and afterwards removes it with all that it then holds."""
    name = _name(folder, path)
    with edited_ledger(folder) as ledger:
        if name not in ledger.scratch:
            refuse_collisions(folder, [name], ())
        ledger.scratch.add(name)
    try:
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        yield path
    finally:
        remove_scratch(folder, name)


def remove_scratch(folder: Path, name: str) -> None:
    shutil.rmtree(folder / name, ignore_errors=True)
    if not (folder / name).exists():
        with edited_ledger(folder) as ledger:
            ledger.scratch.discard(name)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Removes exactly these files, and the sub-folders that this leaves empty."""
    names = inside(names)
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError):
            if (folder / name).is_symlink() or not (folder / name).is_dir():
                (folder / name).unlink()
    _prune(folder, names)


def move_files(source: Path, target: Path, names: Collection[str]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)
        (source / name).unlink(missing_ok=True)  # renaming does nothing if both are links to one file
    _prune(source, names)


def files_in(folder: Path) -> set[str]:
    return {_name(folder, path) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}


def inside(names: Iterable[str]) -> set[str]:
    """A stored name is followed only if it stays within its folder."""
    paths = {name: PurePosixPath(name) for name in names}
    return {name for name, path in paths.items() if path.name and not path.root and ".." not in path.parts}


def collisions(folder: Path, names: Iterable[str], own: Collection[str]) -> list[str]:
    """What is not ours, and stands where one of `names`, or a folder above one, must go."""
    names = set(names)
    found = {name for name in _parents(names) if not (folder / name).is_dir() and name not in own}
    for name in names:
        if (folder / name).is_dir():
            held = {f"{name}/{inner}" for inner in files_in(folder / name)}
            if not held or not all(inner in own for inner in held):
                found.add(name)
        elif name not in own:
            found.add(name)
    return sorted(name for name in found if os.path.lexists(folder / name))


def refuse_collisions(folder: Path, names: Iterable[str], own: Collection[str]) -> None:
    if found := collisions(folder, names, own):
        others = f" (nor are {len(found) - 1} more)" if found[1:] else ""
        raise InputError(
            f"{folder / found[0]}: is not a file of cite-megatron's{others}, and would be overwritten; "
            "move it away, or give another output folder"
        )


def _name(folder: Path, path: Path) -> str:
    return path.relative_to(folder).as_posix()


def _under(names: Iterable[str], top: str) -> set[str]:
    return {name for name in names if top in (".", name) or name.startswith(f"{top}/")}


def _parents(names: Iterable[str]) -> set[str]:
    return {str(parent) for name in names for parent in PurePosixPath(name).parents[:-1]}


def _prune(folder: Path, names: Iterable[str]) -> None:
    for parent in sorted(_parents(names), reverse=True):
        with suppress(OSError):  # it holds something else
            (folder / parent).rmdir()
