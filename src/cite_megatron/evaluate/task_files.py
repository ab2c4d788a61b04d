"""Finds the benchmarks' files in a folder, and reads their records with the place of each."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cite_megatron.errors import InputError

FOLDER_DEPTH = 6  # MedQA's archive is the deepest, with four levels of its own
FILE_BYTES = 1 << 30  # after inflating; the largest real file, MedMCQA's training split, is far smaller

Record = tuple[str, Any]  # where it stands, for messages, and its value


class TaskFolder:
    """The files below one folder. Names match in any letter case, with or without `.gz`."""

    def __init__(self, root: Path) -> None:
        root = root.expanduser()
        if not root.is_dir():
            raise InputError(f"{root}: no such folder; task_data is the folder of the tasks' files")
        self.root = root
        found = (file for depth in range(FOLDER_DEPTH) for file in root.glob("*/" * depth + "*"))
        # Archives made on macOS hold a hidden twin of every file.
        self.files = sorted(file for file in found if file.is_file() and not file.name.startswith("."))

    def optional(self, name: str, under: str = "", beside: Path | None = None) -> Path | None:
        """The one file whose name fits the regular expression, in a folder whose name holds `under`."""
        fitting = {
            file.resolve(): file
            for file in self.files
            if re.fullmatch(rf"(?:{name})(\.gz)?", file.name.lower())
            and under in f"{self.root.absolute().name}/{file.parent.relative_to(self.root)}".lower()
            and beside in (None, file.parent)
        }
        files = list(fitting.values())
        # `gunzip --keep` leaves both.
        files = [file for file in files if not (file.suffix == ".gz" and file.with_suffix("") in files)]
        if len(files) > 1:
            raise InputError(f"{files[0]} and {files[1]} stand for the same split; keep only one")
        return files[0] if files else None

    def required(self, what: str, name: str, under: str = "", beside: Path | None = None) -> Path:
        file = self.optional(name, under, beside)
        if file is None:
            raise InputError(f"{self.root}: found no {what}; add it, or choose other tasks")
        return file


def read_text(file: Path) -> str:
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            data = bytearray()
            while len(data) <= FILE_BYTES and (block := stream.read(1 << 24)):
                data += block
        if len(data) > FILE_BYTES:
            raise InputError(f"{file}: larger than the {FILE_BYTES >> 20} MiB of a task's file")
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{file}: damaged or cut gzip; download it again") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{file}: not UTF-8 at byte {error.start}; save it as UTF-8") from None


def read_json_records(file: Path) -> Iterator[Record]:
    """JSON lines, or one JSON array."""
    text = read_text(file)
    if text.lstrip().startswith("["):
        for number, record in enumerate(_parse(text, file), 1):
            yield f"{file}, item {number}", record
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{file}, line {number}", _parse(line, file, number)


def read_json_object(file: Path) -> dict[str, Any]:
    value = _parse(read_text(file), file)
    if not isinstance(value, dict):
        raise InputError(f"{file}: expected one JSON object keyed by PMID; use the publisher's file")
    return value


def _parse(text: str, file: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{file}, line {line}: not valid JSON ({error.msg}); fix it") from None
    except (ValueError, RecursionError):
        raise InputError(f"{file}: holds JSON too deep or a number too long to read") from None
