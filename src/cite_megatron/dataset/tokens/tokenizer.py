"""Finds a model's tokenizer, and keeps what transformers makes of it in the cache."""

import json
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from cite_megatron.dataset.tokens.rules import FACTS, FAST_RULES, RULES, write_rules
from cite_megatron.errors import InputError
from cite_megatron.folders.cache import cache_entry
from cite_megatron.folders.checksums import checksum, fingerprint
from cite_megatron.folders.durable import naming
from cite_megatron.folders.results import FORMAT_VERSIONS
from cite_megatron.hub import fetch_model
from cite_megatron.workers import open_threads

_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*", "tekken.json")
_FILES = (*_VOCABULARIES, "merges.txt", "config.json", "*token*.json")
# Megatron's own rule for the width of a stored token.
_NARROW_VOCABULARY = 65_500


@dataclass(frozen=True)
class Tokenizer:
    """Light and picklable: the rules themselves stay in `folder`."""

    folder: Path
    fingerprint: str
    vocabulary: int
    begin_ids: tuple[int, ...]
    end_id: int
    specials: tuple[tuple[int, str], ...]
    joins_words: bool

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.vocabulary < _NARROW_VOCABULARY else "<i4")

    @property
    def rules(self) -> Path:
        return self.folder / RULES

    def sample(self, ids: list[int]) -> list[int]:
        """A text's ids between the special tokens that make it a sample."""
        return [*self.begin_ids, *ids, self.end_id]

    @classmethod
    def from_facts(cls, folder: Path, facts: dict[str, Any]) -> "Tokenizer":
        return cls(
            folder=folder,
            fingerprint=facts["fingerprint"],
            vocabulary=facts["vocabulary"],
            begin_ids=tuple(facts["begin_ids"]),
            end_id=facts["end_id"],
            specials=tuple((int(id), text) for id, text in facts["specials"].items()),
            joins_words=facts["joins_words"],
        )

    def facts(self) -> dict[str, Any]:
        return {
            "fingerprint": self.fingerprint,
            "vocabulary": self.vocabulary,
            "begin_ids": list(self.begin_ids),
            "end_id": self.end_id,
            "specials": {str(id): text for id, text in self.specials},
            "joins_words": self.joins_words,
        }


def tokenizer_fingerprint(name_or_dir: str | Path) -> str:
    """Equal for two tokenizers that give the same ids, however their files were saved."""
    return load_tokenizer(name_or_dir).fingerprint


def load_tokenizer(name: str | Path, cache: str | Path | None = None) -> Tokenizer:
    """`name` is a model on the Hugging Face Hub, a model's folder, or a bare tokenizer file."""
    return _load(str(name), _locate(str(name)), cache)


@contextmanager
def loading_tokenizer(name: str, cache: Path) -> Iterator[Future[Tokenizer]]:
    """A first reading takes seconds in a process of its own, which can run beside the block."""
    source = _locate(name)
    with open_threads(1 if _reads_in_process() else 2) as threads:
        yield threads.submit(_load, name, source, cache)


def _reads_in_process() -> bool:
    """With torch loaded there is nothing to keep out, and a new process would cost seconds."""
    return "torch" in sys.modules


def _load(name: str, source: Path, cache: str | Path | None) -> Tokenizer:
    files = [source] if source.is_file() else sorted({f for pattern in _FILES for f in source.glob(pattern)})
    contents = {file.name: checksum(file) for file in files}
    key = fingerprint([contents, version("transformers"), FORMAT_VERSIONS["token-cache"]])
    folder = cache_entry("tokenizers", key, cache)
    if not _is_whole(folder):
        with filelock.FileLock(folder.with_suffix(".lock")), naming(folder):
            if not _is_whole(folder):
                _prepare(name, source, folder)
    return Tokenizer.from_facts(folder, json.loads((folder / FACTS).read_bytes()))


def _locate(name: str) -> Path:
    source = fetch_model(name, _FILES)
    if source.is_dir() and not any(file for pattern in _VOCABULARIES for file in source.glob(pattern)):
        raise InputError(f"{name}: holds no tokenizer.json or tokenizer.model; give a model's folder")
    return source


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / "checksums").read_text() == _checksums(folder)
    except (FileNotFoundError, UnicodeDecodeError):
        return False


def _prepare(name: str, source: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    try:
        if _reads_in_process():
            write_rules(source, folder)
        else:
            command = [sys.executable, "-P", "-m", write_rules.__module__, str(source), str(folder)]
            child = subprocess.run(command, capture_output=True, text=True)
            if child.returncode != 0:
                raise InputError((child.stderr.strip() or "reading it was stopped").splitlines()[-1])
    except InputError as error:
        raise InputError(f"{name}: cannot use this tokenizer: {error}") from None
    (folder / "checksums").write_text(_checksums(folder))


def _checksums(folder: Path) -> str:
    return "\n".join(checksum(folder / name) for name in (FACTS, FAST_RULES, RULES))
