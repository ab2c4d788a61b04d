"""Turns columns of text into ids: by gigatoken where it agrees with Hugging Face's library, else by that."""

import functools
import importlib
import threading
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from cite_megatron._native.samples import beyond_ascii
from cite_megatron.dataset.columns import Ragged, Strings, as_strings, buffers
from cite_megatron.dataset.template import Template
from cite_megatron.dataset.tokens.reference import Reference
from cite_megatron.dataset.tokens.tokenizer import FAST_RULES, Tokenizer

_REFERENCE_BATCH = 1024  # its encodings are a hundred bytes a token
_PARALLEL_FROM_BYTES = 1 << 20
_fast_in_use = threading.Lock()  # its objects serve one call at a time


@dataclass(frozen=True)
class Encoder:
    """Adds no special token, and finds none in the text. Picklable: each process loads the rules once."""

    tokenizer: Tokenizer
    fast: bool
    parallel: bool = False  # whether the fast library may use every core, as the other always does

    @classmethod
    def fastest(cls, tokenizer: Tokenizer, parallel: bool = False) -> "Encoder":
        with _fast_in_use:
            return cls(tokenizer, _fast(tokenizer) is not None, parallel)

    def encode(self, texts: Strings) -> Ragged:
        if not self.fast or len(texts) == 0:
            return self._encode_slowly(texts)
        bounds, tokens = self._encode_fast(texts)
        doubtful = _has_new_characters(texts)
        if tokens.max(initial=0) >= self.tokenizer.vocabulary:  # a stand-in for a byte with no token
            stand_ins = np.flatnonzero(tokens >= self.tokenizer.vocabulary)
            doubtful[np.searchsorted(bounds, stand_ins, "right") - 1] = True
        if doubtful.any():
            bounds, tokens = _replaced(bounds, tokens, doubtful, self._encode_slowly(texts.filter(doubtful)))
        return bounds, tokens.view(np.int32).astype(self.tokenizer.dtype, copy=False)

    def encode_continued(self, texts: Strings) -> Ragged:
        """The ids that texts which begin with a space have when they follow other text."""
        first, second, both = self.ids(["a", " b", "a b"])
        # SentencePiece puts a space of its own before every text.
        return self.encode(texts if first + second == both else pc.utf8_replace_slice(texts, 0, 1, ""))

    def ids(self, texts: list[str]) -> list[list[int]]:
        bounds, tokens = self.encode(as_strings(texts))
        return [part.tolist() for part in np.split(tokens, bounds[1:])[:-1]]

    def sample_ids(self, texts: list[str]) -> list[list[int]]:
        """Whole samples, with their special tokens."""
        return list(map(self.tokenizer.sample, self.ids(texts)))

    def _encode_fast(self, texts: Strings) -> Ragged:
        import awkward as ak

        bounds, data = buffers(texts)
        characters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
        layout = ak.contents.ListOffsetArray(
            ak.index.Index64(bounds), characters, parameters={"__array__": "string"}
        )
        # None leaves it to the library, which stays on one core in a worker process or after a fork.
        parallel = None if self.parallel and len(data) > _PARALLEL_FROM_BYTES else False
        with _fast_in_use:
            ids = _fast(self.tokenizer).encode_batch(ak.Array(layout), parallel=parallel).layout
        return ids.offsets.data, ids.content.data

    def _encode_slowly(self, texts: Strings) -> Ragged:
        lists = [np.empty(0, self.tokenizer.dtype)]
        for start in range(0, len(texts), _REFERENCE_BATCH):
            batch = texts.slice(start, _REFERENCE_BATCH).to_pylist()
            lists += [np.array(ids, self.tokenizer.dtype) for ids in self.tokenizer.reference.ids(batch)]
        return np.cumsum([len(ids) for ids in lists]), np.concatenate(lists)


def find_labels(
    reference: Reference, template: Template, samples: Sequence[tuple[list[str], str]]
) -> np.ndarray:
    """[sample, label, (start, stop)]: the tokens that hold any of each label.

    A sample is its texts and its label. The first token of a sample's text is number 0.
    """
    spans = []
    wholes = [template.chain(*sample) for sample in samples]
    for (texts, label), offsets in zip(samples, reference.offsets(wholes), strict=True):
        starts, stops = np.array(offsets).T
        ends = np.array([len(template.chain(texts[:count], label)) for count in range(2, len(texts) + 1)])
        spans.append(
            np.column_stack([stops.searchsorted(ends - len(label), "right"), starts.searchsorted(ends)])
        )
    return np.array(spans, np.int32)


def label_shifts(reference: Reference, template: Template, papers: int, labels: Sequence[str]) -> np.ndarray:
    """As `find_labels`, for each of `labels`, but counted from the end of a sample that stops at that label.

    That is the same whatever the papers, if the template sets its labels apart.
    """
    chains = [
        find_labels(reference, template, [(["a"] * count, label) for label in labels])
        for count in range(2, papers + 1)
    ]
    lengths = np.column_stack([spans[:, -1, 1] + 1 for spans in chains])  # with the end token
    return chains[-1] - lengths[:, :, None]


def import_fast_library() -> None:
    """For a caller that would else wait idle. Arrow, too, imports more at its first use."""
    importlib.import_module("awkward")
    as_strings([])


@functools.lru_cache(maxsize=4)
def _fast(tokenizer: Tokenizer) -> Any:
    """None if gigatoken does not support the tokenizer."""
    import gigatoken

    try:
        return gigatoken.Tokenizer.from_json((tokenizer.folder / FAST_RULES).read_bytes())
    except (RuntimeError, ValueError):
        return None


def _has_new_characters(texts: Strings) -> np.ndarray:
    """The two libraries follow different releases of Unicode, and disagree on its newest letters."""
    present = set(beyond_ascii(buffers(texts)[1]).tobytes().decode())
    new = "".join(character for character in present if unicodedata.category(character) == "Cn")
    if not new:
        return np.zeros(len(texts), bool)
    return np.array(pc.match_substring_regex(texts, f"[{new}]"))


def _replaced(bounds: np.ndarray, tokens: np.ndarray, chosen: np.ndarray, others: Ragged) -> Ragged:
    """With `others` in the place of the chosen items."""
    items = np.split(tokens, bounds[1:-1])
    for place, item in zip(np.flatnonzero(chosen), np.split(others[1], others[0][1:-1]), strict=True):
        items[place] = item.astype(tokens.dtype)
    return np.cumsum([0, *map(len, items)]), np.concatenate(items)
