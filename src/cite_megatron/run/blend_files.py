"""Lists the files of a blended source, and reads their documents."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from cite_megatron.errors import InputError
from cite_megatron.folders.walking import files_under
from cite_megatron.run.config import Blend

BATCH_DOCUMENTS = 1024
_MAX_LINE_BYTES = 64 << 20
_DATA = re.compile(r".*\.((jsonl|ndjson|json)(\.(gz|zst|zstd|xz|bz2))?|parquet)", re.IGNORECASE)
# What the Hub, the datasets library and Spark put beside the data.
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.(md|txt|rst|cff))?|dataset_infos?\.json|_success", re.IGNORECASE
)


def text_files(source: Blend) -> list[Path]:
    """None of a Megatron dataset. A file in a folder that is neither data nor its description is refused."""
    path = Path(source.data).expanduser()
    if Path(f"{path}.idx").is_file():
        return []
    if not path.is_dir():
        return [path] if _DATA.fullmatch(path.name) and path.is_file() else []
    files = [file for file in files_under(path) if not _DESCRIPTION.fullmatch(file.name)]
    for file in files:
        if not file.is_file():
            raise InputError(f"blend: {file} is a broken link; mend it, or remove it")
        if not _DATA.fullmatch(file.name):
            raise InputError(
                f"blend: {file} is no .jsonl or .parquet file; convert it, or move it out of {source.data}"
            )
    return files


def passed_over(source: Blend) -> list[Path]:
    """What a source's folder holds beside its `text_files`: descriptions, and hidden files and folders."""
    path = Path(source.data).expanduser()
    files = files_under(path) if path.is_dir() else []
    folders = {folder for file in files for folder in file.relative_to(path).parents}
    hidden = {entry for folder in folders for entry in (path / folder).glob(".*")}
    return sorted({*hidden, *(file for file in files if _DESCRIPTION.fullmatch(file.name))})


def column_of(source: Blend, files: list[Path]) -> str:
    """A `text` beside `messages` is mostly the same conversation with its turn markers spelled out."""
    if source.column is not None:
        return source.column
    first = next((record for file in files for _, record in _records(file, "messages")), {})
    return "messages" if "messages" in first else "text"


def documents(file: Path, column: str) -> Iterator[tuple[str, str | list[Any]]]:
    """Each text or conversation, with its place. Those that are null or blank are left out."""
    from cite_megatron.tables.delimited import is_text

    for place, record in _records(file, column):
        if column not in record:
            others = ", ".join(map(repr, record))[:200] or "none"
            raise InputError(f"{place}: has no {column!r}; set the blend's `column` to the text's: {others}")
        match value := record[column]:
            case str() if is_text(value.replace("\0", "")):
                if value.strip():
                    yield place, value
            case [dict(), *_]:
                yield place, value
            case _ if value not in (None, []):
                raise InputError(f"{place}: {column!r} is not valid text; fix it, or give another `column`")


def _records(file: Path, column: str) -> Iterator[tuple[str, dict[str, Any]]]:
    return _parquet_records(file, column) if file.suffix.lower() == ".parquet" else _json_records(file)


def _json_records(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    from cite_megatron.tables.streams import open_streams

    for stream in open_streams(file):
        for number, line in enumerate(iter(partial(stream.file.readline, _MAX_LINE_BYTES), b""), 1):
            if not line.removeprefix(codecs.BOM_UTF8).strip():
                continue
            try:
                record = json.loads(line.decode("utf-8-sig"))
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{file}, line {number}: not JSON of one object in UTF-8, or over "
                    f"{_MAX_LINE_BYTES >> 20} MiB; give one object on each line"
                )
            yield f"{file}, line {number}", record


def _parquet_records(file: Path, column: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Only `column` is read. Without it, the one record has the names of the others."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(file) as table:
            if column not in table.schema_arrow.names:
                yield str(file), dict.fromkeys(table.schema_arrow.names)
                return
            batches = table.iter_batches(BATCH_DOCUMENTS, columns=[column])
            for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{file}, row {number}", record
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file}: cannot be read ({' '.join(str(error).split())}); fetch it again") from None
