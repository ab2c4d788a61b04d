"""Finds a model's tokenizer, and keeps what transformers makes of it in the cache.

AutoTokenizer does not always follow tokenizer.json: it rebuilds some tokenizers from their class. So it
alone can say which ids a model expects. It also imports torch if it can, which preparing data must not; run
as a program, this module hides torch from it.
"""

import functools
import gc
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from cite_megatron.dataset.tokens.reference import Reference
from cite_megatron.errors import InputError, one_line
from cite_megatron.folders.cache import cached
from cite_megatron.folders.digests import checksum, checksum_of, fingerprint
from cite_megatron.folders.results import FORMAT_VERSIONS
from cite_megatron.hub import fetch_model
from cite_megatron.workers import open_threads

_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*", "tekken.json")
_FILES = (*_VOCABULARIES, "merges.txt", "config.json", "*token*.json")
# Megatron's own rule for the width of a stored token.
_NARROW_VOCABULARY = 65_500

RULES = "tokenizer.json"  # for the tokenizers library, with no special token to find in text
FAST_RULES = "fast.json"  # the same, in a form that the fast library accepts
FACTS = "facts.json"

# An instruct model's eos_token ends a turn. These end a text.
_TEXT_ENDS = ("<|end_of_text|>", "<|endoftext|>", "<eos>", "</s>")
# SentencePiece's control pieces, which Phi-3 does not mark as special.
_CONTROLS = ("<s>", "</s>")


@dataclass(frozen=True)
class Tokenizer:
    """Light and picklable: the rules themselves stay in `folder`."""

    folder: Path
    fingerprint: str
    vocabulary: int
    begin_ids: list[int] = field(hash=False)
    end_id: int
    specials: dict[str, str] = field(hash=False)  # how the beginning and end tokens are spelled, by id
    joins_words: bool

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.vocabulary < _NARROW_VOCABULARY else "<i4")

    @property
    def rules(self) -> Path:
        return self.folder / RULES

    @property
    def reference(self) -> Reference:
        return Reference(self.rules, self.fingerprint)

    def sample(self, ids: list[int]) -> list[int]:
        """A text's ids between the special tokens that make it a sample."""
        return [*self.begin_ids, *ids, self.end_id]

    @classmethod
    def from_facts(cls, folder: Path, facts: dict[str, Any]) -> "Tokenizer":
        return cls(folder, *(facts[each.name] for each in fields(cls)[1:]))

    def facts(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)[1:]}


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


def is_special(added_token: dict[str, Any]) -> bool:
    return added_token["special"] or added_token["content"] in _CONTROLS


def load_with_transformers(source: Path) -> Any:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        if source.is_file():
            with tempfile.TemporaryDirectory() as bare:
                shutil.copy(
                    source, Path(bare, "tokenizer.json" if source.suffix == ".json" else "tokenizer.model")
                )
                return transformers.TokenizersBackend.from_pretrained(bare)
        if not any((source / name).exists() for name in ("config.json", "tokenizer_config.json")):
            return transformers.TokenizersBackend.from_pretrained(source)
        loaded = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the Rust library raises plain Exception for a malformed file
        raise InputError(f"transformers cannot read it ({one_line(error)})") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if not hasattr(loaded, "backend_tokenizer"):
        raise InputError("it has no tokenizer.json form, which is the only one supported")
    return loaded


def _reads_in_process() -> bool:
    """With torch loaded there is nothing to keep out, and a new process would cost seconds."""
    return "torch" in sys.modules


def _load(name: str, source: Path, cache: str | Path | None) -> Tokenizer:
    files = [source] if source.is_file() else sorted({f for pattern in _FILES for f in source.glob(pattern)})
    contents = {file.name: checksum(file) for file in files}
    key = fingerprint([contents, version("transformers"), FORMAT_VERSIONS["token-cache"]])
    folder = cached("tokenizers", key, functools.partial(_prepare, name, source), cache)
    return Tokenizer.from_facts(folder, json.loads((folder / FACTS).read_bytes()))


def _locate(name: str) -> Path:
    source = fetch_model(name, _FILES)
    if source.is_dir() and not any(file for pattern in _VOCABULARIES for file in source.glob(pattern)):
        raise InputError(f"{name}: holds no tokenizer.json or tokenizer.model; give a model's folder")
    return source


def _prepare(name: str, source: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    try:
        if _reads_in_process():
            _write_rules(source, folder)
        else:
            command = [sys.executable, "-P", "-m", __name__, str(source), str(folder)]
            child = subprocess.run(command, capture_output=True, text=True)
            if child.returncode != 0:
                raise InputError((child.stderr.strip() or "reading it was stopped").splitlines()[-1])
    except InputError as error:
        raise InputError(f"{name}: cannot use this tokenizer: {error}") from None


def _write_rules(source: Path, folder: Path) -> None:
    """Fills `folder` from a model's folder, or from a bare tokenizer.json or SentencePiece file."""
    loaded = load_with_transformers(source)
    rules = json.loads(loaded.backend_tokenizer.to_str())
    vocabulary = loaded.backend_tokenizer.get_vocab()
    added = rules["added_tokens"]
    specials = {t["content"]: t["id"] for t in added if is_special(t)}
    ends = [loaded.eos_token] if loaded.eos_token in _TEXT_ENDS else [t for t in _TEXT_ENDS if t in specials]
    end = ends[0] if ends else loaded.eos_token
    if end is None:
        raise InputError("it has no end-of-text token; set eos_token in its tokenizer_config.json")
    marked, plain = loaded.encode("a"), loaded.encode("a", add_special_tokens=False)
    byte_level = "ByteLevel" in json.dumps(rules["pre_tokenizer"])

    rules.update(truncation=None, padding=None, post_processor=None)
    rules["added_tokens"] = [token for token in added if token["content"] not in specials]
    if rules["model"]["type"] == "BPE":
        _keep_added_ids(rules, added)
        rules["model"]["dropout"] = None
    facts = {
        "vocabulary": max(vocabulary.values()) + 1,
        "begin_ids": marked[: marked.index(plain[0])] if plain else [],
        "end_id": vocabulary[end],
        "specials": {str(id): text for text, id in specials.items() if id in (*marked, vocabulary[end])},
        "joins_words": _joins_words(vocabulary, rules["added_tokens"], byte_level),
    }
    meaning = [rules[key] for key in ("normalizer", "pre_tokenizer", "added_tokens")]
    meaning += [{key: value for key, value in rules["model"].items() if value}, facts["begin_ids"]]
    facts["fingerprint"] = checksum_of(json.dumps([meaning, facts["end_id"]]).encode())

    _write(folder / RULES, rules)
    if byte_level and rules["model"]["type"] == "BPE":
        _add_missing_bytes(rules["model"]["vocab"], facts["vocabulary"])
    _respell_leading_space(rules)
    _write(folder / FAST_RULES, rules)
    _write(folder / FACTS, facts)


def _joins_words(vocabulary: dict[str, int], added: list[dict[str, Any]], byte_level: bool) -> bool:
    """Whether a token can reach across the space between two words.

    Such a token may be so rare that a build's spot check would miss it: `of▁the` in the vocabulary, or an
    added token, which takes the spaces beside it or makes SentencePiece put in one of its own.
    """
    if any(token["lstrip"] or token["rstrip"] or not byte_level for token in added):
        return True
    across = re.compile("[!-~][ Ġ]" if byte_level else "[!-~][ ▁]")
    return any(map(across.search, vocabulary))


def _keep_added_ids(rules: dict[str, Any], added: list[dict[str, Any]]) -> None:
    """The library numbers added tokens by counting, so removing the special ones would renumber the rest."""
    if rules["added_tokens"]:
        for token in added:
            rules["model"]["vocab"].setdefault(token["content"], token["id"])


def _add_missing_bytes(vocabulary: dict[str, int], first_id: int) -> None:
    """The fast library wants a token for every byte, which SmolLM2 lacks."""
    from tokenizers.pre_tokenizers import ByteLevel

    missing = sorted(set(ByteLevel.alphabet()) - set(vocabulary))
    vocabulary.update({byte: first_id + number for number, byte in enumerate(missing)})


def _respell_leading_space(rules: dict[str, Any]) -> None:
    """A bare SentencePiece model gets its leading space from a regex, which the fast library refuses."""
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    doubled = {"type": "Replace", "pattern": {"Regex": "\\A▁"}, "content": "▁▁"}
    leading = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
    steps = (
        (rules["normalizer"] or {}).get("normalizers"),
        (rules["pre_tokenizer"] or {}).get("pretokenizers"),
    )
    if steps == ([spaces, doubled], [leading]) and not rules["added_tokens"]:
        rules["normalizer"]["normalizers"] = [{"type": "Prepend", "prepend": "▁"}, spaces]
        rules["pre_tokenizer"] = None


def _write(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")), encoding="utf-8")


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    gc.disable()  # it would walk the vocabulary's half a million objects again and again
    try:
        _write_rules(Path(sys.argv[1]), Path(sys.argv[2]))
    except (InputError, OSError) as error:
        sys.exit(str(error))
    os._exit(0)  # or it would free them one by one
