"""The sources of general text that a run mixes in. Text is tokenised once, into a Megatron dataset in the
cache; a Megatron dataset is used where it lies."""

import functools
import itertools
import re
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cite_megatron.dataset.store.reader import Index
from cite_megatron.dataset.tokens.chat import ChatEncoder, chat_fingerprint
from cite_megatron.dataset.tokens.tokenizer import Tokenizer
from cite_megatron.errors import InputError
from cite_megatron.folders.cache import cached
from cite_megatron.folders.digests import Provenance, checksum_of, digest, fingerprint, library_versions
from cite_megatron.folders.files import files_under
from cite_megatron.folders.results import read_manifest, staged, write_manifest
from cite_megatron.progress import counted, log, progress
from cite_megatron.run.config import Blend
from cite_megatron.tables.delimited import is_text
from cite_megatron.tables.rows import Row, format_of, stream_rows
from cite_megatron.tables.streams import open_streams

if TYPE_CHECKING:
    from cite_megatron.processes import Processes

_HELD_OUT_ONE_IN = 50
_BLOCK_TOKENS = 16 << 20
_KIND = "blend-cache"
_TRAINING, _HELDOUT = "training", "heldout"
_BATCH_DOCUMENTS = 1024
_DATA = re.compile(r".*\.((jsonl|ndjson|json)(\.(gz|zst|zstd|xz|bz2))?|parquet)", re.IGNORECASE)
# What the Hub, the datasets library and Spark put beside the data.
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.(md|txt|rst|cff))?|dataset_infos?\.json|_success", re.IGNORECASE
)


@dataclass(frozen=True)
class BlendSource:
    name: str
    prefix: str  # of the .bin and .idx to train on
    heldout_prefix: str | None = None

    def read_through(self, dtype: np.dtype, vocabulary: int, processes: "Processes") -> str:
        """A checksum of all the tokens, which must be the model's. The ranks share the reading."""

        def read_share() -> list[str]:
            tokens = np.memmap(f"{self.prefix}.bin", dtype, "r")
            starts = range(0, len(tokens), _BLOCK_TOKENS)[processes.rank :: processes.count]
            blocks = (tokens[start : start + _BLOCK_TOKENS] for start in starts)
            return [checksum_of(within_vocabulary(block, vocabulary, self.prefix)) for block in blocks]

        in_order = itertools.chain(*itertools.zip_longest(*processes.each(read_share)))
        return fingerprint(list(filter(None, in_order)))


def open_blend(
    blend: Sequence[Blend], contents: list[str], tokenizer: Tokenizer, model: Path
) -> list[BlendSource]:
    """`contents` are their fingerprints, and the chat template in `model` writes the conversations."""
    names = [Path(source.data).name.split(".")[0] or "text" for source in blend]
    sources = []
    for number, (source, name, content) in enumerate(zip(blend, names, contents, strict=True), 1):
        name = name if names.count(name) == 1 else f"{name}-{number}"
        if _text_files(source):
            if others := _passed_over(source):
                log.info("blend: not data, and so not read: %s", ", ".join(map(str, others)))
            sources.append(_tokenised(source, name, content, tokenizer, model))
        else:
            sources.append(BlendSource(name, _megatron_prefix(source)))
    return sources


def blend_fingerprint(source: Blend, model: Path | None = None) -> str:
    """Of the content, wherever it lies, and for conversations of the chat template in the `model` folder."""
    if files := _text_files(source):
        column = _column_of(source, files)
        first = next((value for file in files for _, value in _documents(file, column)), None)
        chat = [chat_fingerprint(model)] if model and isinstance(first, list) else []
        return fingerprint([[digest(file) for file in files], column, *chat])
    prefix = _megatron_prefix(source)
    return fingerprint([digest(Path(f"{prefix}.idx")), digest(Path(f"{prefix}.bin"))])


def within_vocabulary(tokens: np.ndarray, vocabulary: int, prefix: object) -> np.ndarray:
    for token in (tokens.min(), tokens.max()):
        if not 0 <= token < vocabulary:
            raise InputError(
                f"{prefix}.bin: holds the token {token}, and the model has {vocabulary}; "
                "build it again with the model's tokenizer"
            )
    return tokens


def _text_files(source: Blend) -> list[Path]:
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


def _passed_over(source: Blend) -> list[Path]:
    """What a source's folder holds beside its `_text_files`: descriptions, and hidden files and folders."""
    path = Path(source.data).expanduser()
    files = files_under(path) if path.is_dir() else []
    folders = {folder for file in files for folder in file.relative_to(path).parents}
    hidden = {entry for folder in folders for entry in (path / folder).glob(".*")}
    return sorted({*hidden, *(file for file in files if _DESCRIPTION.fullmatch(file.name))})


def _column_of(source: Blend, files: list[Path]) -> str:
    """A `text` beside `messages` is mostly the same conversation with its turn markers spelled out."""
    if source.column is not None:
        return source.column
    first = next((record for file in files for _, record in _records(file, "messages")), {})
    return "messages" if "messages" in first else "text"


def _documents(file: Path, column: str) -> Iterator[tuple[str, str | list[Any]]]:
    """Each text or conversation, with its place. Those that are null or blank are left out."""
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


def _megatron_prefix(source: Blend) -> str:
    prefix = str(Path(source.data).expanduser()).removesuffix(".bin").removesuffix(".idx")
    if not (Path(f"{prefix}.bin").is_file() and Path(f"{prefix}.idx").is_file()):
        raise InputError(
            f"blend: {source.data} is no .jsonl or .parquet file, nor a folder of them; "
            "give one, or give the prefix of a Megatron dataset"
        )
    return prefix


def _tokenised(source: Blend, name: str, content: str, tokenizer: Tokenizer, model: Path) -> BlendSource:
    provenance = Provenance(
        inputs={"text": content, "tokenizer": tokenizer.fingerprint, "chat": chat_fingerprint(model)},
        versions={"blend": 1, **library_versions("tokenizers")},
    )

    def make(entry: Path) -> None:
        with staged(entry, _KIND) as unfinished:
            _write_tokens(source, tokenizer, model, unfinished)

    folder = cached("blend", provenance.key, make)
    heldout = str(folder / _HELDOUT) if read_manifest(folder)["documents"][_HELDOUT] else None
    return BlendSource(name, str(folder / _TRAINING), heldout)


def _write_tokens(source: Blend, tokenizer: Tokenizer, model: Path, folder: Path) -> None:
    """A document is held out by its text alone, so its copies are too, and every run holds out the same."""
    files = _text_files(source)
    column = _column_of(source, files)
    lengths = {part: array("i") for part in (_TRAINING, _HELDOUT)}
    with ExitStack() as opened:
        streams = {part: opened.enter_context((folder / f"{part}.bin").open("wb")) for part in lengths}
        for text, ids in _encoded(source.data, files, column, tokenizer, model):
            part = _TRAINING if zlib.crc32(text.encode()) % _HELD_OUT_ONE_IN else _HELDOUT
            streams[part].write(np.array(ids, tokenizer.dtype).data)
            lengths[part].append(len(ids))
    if not lengths[_TRAINING]:
        raise InputError(f"blend: {source.data} holds too little text in {column!r} to train on")
    for part, each in lengths.items():
        Index(tokenizer.dtype, np.array(each), np.arange(len(each) + 1)).write(folder / f"{part}.idx")
    counts = {part: len(each) for part, each in lengths.items()}
    log.info("%s: %s, and %d held out", source.data, counted(counts[_TRAINING], "document"), counts[_HELDOUT])
    write_manifest(folder, _KIND, {"documents": counts})


def _encoded(
    name: str, files: list[Path], column: str, tokenizer: Tokenizer, model: Path
) -> Iterator[tuple[str, list[int]]]:
    """Each document's text and ids. A conversation's text is the same whatever the template."""
    chat = functools.cache(lambda: ChatEncoder(model))
    with progress(f"tokenising {name}", len(files)) as advance:
        for file in files:
            found = _documents(file, column)
            while batch := list(itertools.islice(found, _BATCH_DOCUMENTS)):
                texts = [value for _, value in batch if isinstance(value, str)]
                yield from zip(texts, map(tokenizer.sample, tokenizer.reference.ids(texts)), strict=True)
                if chats := [(value, place) for place, value in batch if isinstance(value, list)]:
                    ids = chat().encode([chat().render(*each) for each in chats])
                    said = (ascii([message.get("content") for message in each]) for each, _ in chats)
                    yield from zip(said, ids, strict=True)
            advance(1)


def _records(file: Path, column: str) -> Iterator[Row]:
    with closing(open_streams(file)) as streams:
        for stream in streams:
            # The one line of a failed download would pass for a table's header, with no rows.
            if format_of(stream) == "delimited" and (stream.start or file.suffix.lower() == ".parquet"):
                raise InputError(f"{stream.name}: holds neither JSON objects nor Parquet; fetch it again")
            yield from stream_rows(stream, only=column)
