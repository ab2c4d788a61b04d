"""The command that shows and trims the cache."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from cite_megatron.cli import Json
from cite_megatron.errors import InputError, SettingsError

commands = typer.Typer()


@commands.command()
def cache(
    folder: Annotated[
        Path | None, typer.Argument(help="By default $CITE_MEGATRON_CACHE, or ~/.cache/cite_megatron.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that no running command uses.")] = False,
    keep: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Keep the latest used entries, up to a size such as 20GB."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what the cache holds, or trim it."""
    from rich.filesize import decimal

    from cite_megatron.folders.cache import MEANINGS, cache_entries, trim_cache
    from cite_megatron.folders.files import cache_folder
    from cite_megatron.progress import log

    if clear and keep is not None:
        raise SettingsError("give either --clear or --keep SIZE")
    root = cache_folder(folder)
    if folder and not root.is_dir():
        raise InputError(f"{root}: no such folder; give the path of a cache")
    if clear or keep is not None:
        removed, in_use = trim_cache(root, 0 if keep is None else _bytes(keep))
        log.info("removed %s", decimal(sum(entry.size for entry in removed)))
        if in_use:
            log.warning("kept %s that running commands use", decimal(sum(entry.size for entry in in_use)))
    entries = cache_entries(root)
    sizes = {kind: [entry.size for entry in entries if entry.kind == kind] for kind in MEANINGS}
    total = sum(entry.size for entry in entries)
    if as_json:
        kinds = {kind: {"entries": len(each), "bytes": sum(each)} for kind, each in sizes.items()}
        print(json.dumps({"folder": str(root), "bytes": total, "kinds": kinds}))
        return
    print(f"{root}: {decimal(total)}")
    for kind, each in sizes.items():
        if each:
            print(f"  {kind:<11}{decimal(sum(each)):>10} in {len(each):<4} {MEANINGS[kind]}")


def _bytes(size: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])(i?)b?|b)", size.strip().lower())
    if size == "0":
        return 0
    if not found:  # a bare 20 is more likely a forgotten GB than 20 bytes
        raise SettingsError(f"--keep is {size}; give a size with its unit, such as 500MB, 20GB or 1.5TiB")
    number, prefix, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
