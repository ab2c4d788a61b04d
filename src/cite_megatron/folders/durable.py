"""Writes that survive a kill or a power cut, and that name their file when they fail."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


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
