"""Where the cache lies, and which files a user's folder holds."""

import os
from collections.abc import Iterator
from pathlib import Path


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
