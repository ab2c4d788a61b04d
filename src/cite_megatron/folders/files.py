"""Lists a folder's files, and writes files so that they survive a kill or a power cut."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def cache_folder(chosen: str | Path | None = None) -> Path:
    folder = chosen or os.environ.get("CITE_MEGATRON_CACHE") or "~/.cache/cite_megatron"
    return Path(folder).expanduser().absolute()


def files_under(folder: Path) -> list[Path]:
    """All at any depth, sorted, and also through links to folders, which `rglob` passes over.

    Names that begin with a dot are left out. A broken link is listed, so that reading it names the fault.
    """
    return list(_walk(folder, ()))


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """`above` are the folders that led here, to which a link may point back."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")):
        if entry.is_dir():
            yield from _walk(entry, (*above, real))
        elif entry.is_file() or not entry.exists():  # reading a pipe would never end
            yield entry


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The system names no file when a write to an open one fails, so such an error is given `path`."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def atomic_file(file: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the name `file` only if the block succeeds."""
    partial = file.with_name(f".{file.name}.partial")
    try:
        with naming(file):
            yield partial
            sync(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def write_json(file: Path, value: Any) -> None:
    with atomic_file(file) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def sync(path: Path) -> None:
    """Waits until a file, or a folder and all in it, is on disk."""
    for entry in [*path.rglob("*"), path] if path.is_dir() else [path]:
        descriptor = os.open(entry, os.O_RDONLY)
        try:
            with naming(entry):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
