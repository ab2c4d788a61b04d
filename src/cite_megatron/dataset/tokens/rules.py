"""Asks transformers what a tokenizer's files mean, and writes the answer down.

AutoTokenizer does not always follow tokenizer.json: it rebuilds some tokenizers from their class. So it
alone can say which ids a model expects. It also imports torch if it can, which preparing data must not; run
as a program, this module hides torch from it.
"""

import gc
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from cite_megatron.errors import InputError
from cite_megatron.folders.checksums import checksum_of

RULES = "tokenizer.json"  # for the tokenizers library, with no special token to find in text
FAST_RULES = "fast.json"  # the same, in a form that the fast library accepts
FACTS = "facts.json"

# An instruct model's eos_token ends a turn. These end a text.
_TEXT_ENDS = ("<|end_of_text|>", "<|endoftext|>", "<eos>", "</s>")
# SentencePiece's control pieces, which Phi-3 does not mark as special.
_CONTROLS = ("<s>", "</s>")


def write_rules(source: Path, folder: Path) -> None:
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
        raise InputError(f"transformers cannot read it ({' '.join(str(error).split())[:200]})") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if not hasattr(loaded, "backend_tokenizer"):
        raise InputError("it has no tokenizer.json form, which is the only one supported")
    return loaded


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
        write_rules(Path(sys.argv[1]), Path(sys.argv[2]))
    except (InputError, OSError) as error:
        sys.exit(str(error))
    os._exit(0)  # or it would free them one by one
