"""The tokenised texts of one build, as runs of tokens that are not copied until they are written."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from cite_megatron._native.samples import POOL_SHIFT, Splicer, cut_sizes
from cite_megatron.dataset.columns import (
    Ragged,
    Strings,
    as_strings,
    buffers,
    from_buffers,
    sizes,
    slices,
    spill,
)
from cite_megatron.dataset.sources import Sources
from cite_megatron.dataset.tokens.cache import TokenCache, encode_texts
from cite_megatron.dataset.tokens.encoder import Encoder
from cite_megatron.errors import SettingsError

WHOLE = -1

# A record for each text, so that looking one up is one cache miss.
_TEXT = np.dtype(
    [
        ("address", np.int64),
        ("tokens", np.int32),
        ("head_tokens", np.int32),
        ("tail_tokens", np.int32),
        ("head", np.int32),  # in `words`
        ("tail", np.int32),
    ]
)
# Tokens are not spread evenly over a text, so a cut removes this share of what seems needed, and looks again.
_CUT_STEP = 0.8


@dataclass(frozen=True)
class Runs:
    """Runs of tokens in `Pools`: one per item, or, with two dimensions, the pieces of each sample."""

    addresses: np.ndarray  # int64
    lengths: np.ndarray  # int32

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: np.ndarray | slice) -> "Runs":
        return Runs(self.addresses[index], self.lengths[index])

    def __setitem__(self, index: np.ndarray, runs: "Runs") -> None:
        self.addresses[index] = runs.addresses
        self.lengths[index] = runs.lengths

    @classmethod
    def side_by_side(cls, columns: Sequence["Runs"]) -> "Runs":
        """Samples whose pieces are these columns. A column of one run stands in every sample."""
        addresses = np.broadcast_arrays(*(column.addresses for column in columns))
        lengths = np.broadcast_arrays(*(column.lengths for column in columns))
        return cls(np.stack(addresses, axis=1), np.stack(lengths, axis=1))

    def sample_lengths(self) -> np.ndarray:
        return np.einsum("ij->i", self.lengths)


@dataclass(frozen=True)
class Layout:
    """Where samples stand in a file. Row r holds samples order[bounds[r]:bounds[r + 1]]."""

    order: np.ndarray
    bounds: np.ndarray
    borrowed: np.ndarray | None = None  # for each place, as `Dataset.borrowed`


class Pools:
    """The arrays of tokens that runs point into."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._pools: list[np.ndarray] = []

    def add(self, offsets: np.ndarray, tokens: np.ndarray) -> Runs:
        """Run i is tokens[offsets[i]:offsets[i + 1]]."""
        base = len(self._pools) << POOL_SHIFT
        self._pools.append(np.ascontiguousarray(tokens, self.dtype).view(np.uint8))
        return Runs(offsets[:-1].astype(np.int64) + base, np.diff(offsets).astype(np.int32))

    def add_lists(self, lists: Sequence[Sequence[int]]) -> Runs:
        offsets = np.cumsum([0, *map(len, lists)])
        return self.add(offsets, np.concatenate([np.asarray(ids, self.dtype) for ids in lists]))

    def splicer(self, samples: Runs) -> Splicer:
        return Splicer(self._pools, self.dtype.itemsize, samples.addresses, samples.lengths)

    def read(self, samples: Runs) -> list[list[int]]:
        """The ids of a few samples."""
        ends = np.cumsum(samples.sample_lengths())
        tokens = np.empty(samples.lengths.sum(), self.dtype)
        self.splicer(samples).splice(np.arange(len(samples), dtype=np.uint32), tokens.view(np.uint8), 1)
        return [part.tolist() for part in np.split(tokens, ends)[:-1]]


class Texts:
    """Papers and passages, numbered in the corpus's order, and then cut copies, as they are added."""

    def __init__(self, sources: Sources, encoder: Encoder, scratch: Path) -> None:
        self.sources, self.encoder, self.scratch = sources, encoder, scratch
        self.pools = Pools(encoder.tokenizer.dtype)
        self.records = np.empty(0, _TEXT)
        self.source = np.empty(0, np.int64)
        self.ids = as_strings([])  # of each text's paper
        self.words = as_strings([])
        self._whole_texts = 0  # cut ones come after these
        self._kept_bytes = np.empty(0, np.int32)

    def load(self, groups: list[np.ndarray], cache: TokenCache) -> list[np.ndarray]:
        """Adds every source in the groups, and returns the groups as numbers of texts."""
        corpus = self.sources.corpus
        wanted = np.zeros(max(corpus.papers, *(group.max(initial=0) + 1 for group in groups)), bool)
        for group in groups:
            wanted[group] = True
        parts = []
        for shard, segment in cache.segments(corpus, wanted[: corpus.papers].copy()):
            nodes = segment["row"].to_numpy().astype(np.int64) + shard.first_node
            rows = np.flatnonzero(wanted[nodes])
            wanted[nodes] = False  # builds that ran at once may have cached a paper twice
            tokens = segment["tokens"]
            runs = self.pools.add(tokens.offsets.to_numpy(), tokens.values.to_numpy())
            parts.append((nodes[rows], runs[rows], segment.drop_columns(["row", "tokens"]).take(rows)))
        self._append(parts)
        # The segments' order depends on earlier builds, so it must not reach the numbers.
        order = np.argsort(self.source, kind="stable")
        self.records, self.source, self.ids = self.records[order], self.source[order], self.ids.take(order)
        if len(passages := np.flatnonzero(wanted)):
            chunks = (texts for _, texts in self.sources.chunks(passages))
            self._encode(passages, self.sources.ids(passages), chunks)
        self._whole_texts = len(self.source)
        numbers = np.empty(len(wanted), np.int32)
        numbers[self.source] = np.arange(len(self.source), dtype=np.int32)
        return [numbers.take(group) for group in groups]

    def cut(self, numbers: np.ndarray, budgets: np.ndarray) -> np.ndarray:
        """Adds a copy of each text that ends early enough to have at most its budget of tokens."""
        keys = self.source[numbers] << 25 | budgets
        _, chosen, copies = np.unique(keys, return_index=True, return_inverse=True)
        numbers, budgets = numbers[chosen], budgets[chosen]
        tokens = self.records["tokens"][numbers]
        kept = np.empty(len(numbers), np.int32)

        def shortened() -> Iterator[Strings]:
            for part, texts in self._chunks(numbers):
                kept[part] = self._fitting_sizes(texts, tokens[part], budgets[part])
                yield slices(texts, 0, kept[part])

        first = len(self.records)
        self._encode(self.source[numbers], self.ids.take(numbers), shortened())
        self._kept_bytes = np.concatenate([self._kept_bytes, kept])
        return first + copies

    def kept_bytes(self, numbers: np.ndarray) -> np.ndarray:
        """How much is left of each text that was cut, and WHOLE for the others."""
        kept = np.full(numbers.shape, WHOLE, np.int32)
        cut = numbers >= self._whole_texts
        kept[cut] = self._kept_bytes[numbers[cut] - self._whole_texts]
        return kept

    def read(self, numbers: np.ndarray) -> tuple[Strings, np.ndarray]:
        """The distinct texts, read from the corpus, and the place of each number among them."""
        distinct, places = np.unique(numbers, return_inverse=True)
        order = np.argsort(self.source[distinct], kind="stable")
        chunks = (buffers(texts) for _, texts in self._chunks(distinct[order]))
        found = from_buffers(*spill(chunks, np.dtype(np.uint8), self.scratch))
        return found, np.argsort(order)[places].reshape(numbers.shape)

    def _chunks(self, numbers: np.ndarray) -> Iterator[tuple[slice, Strings]]:
        for part, texts in self.sources.chunks(self.source[numbers]):
            kept = self.kept_bytes(numbers[part])
            yield part, slices(texts, 0, np.where(kept == WHOLE, sizes(texts), kept))

    def _fitting_sizes(self, texts: Strings, tokens: np.ndarray, budgets: np.ndarray) -> np.ndarray:
        kept = sizes(texts)
        over = np.arange(len(texts))
        while len(over):
            spare_bytes = np.ceil(_CUT_STEP * kept[over] * (1 - budgets[over] / tokens)).astype(np.int64)
            shorter = cut_sizes(*buffers(texts), kept[over] - spare_bytes)
            if (shorter == kept[over]).any():
                raise SettingsError("a row has no room for two papers and the template; raise --row-tokens")
            kept[over] = shorter
            texts = slices(texts, 0, shorter)
            tokens = np.diff(self.encoder.encode(texts)[0])
            still = tokens > budgets[over]
            over, texts, tokens = over[still], texts.filter(still), tokens[still]
        return kept

    def _encode(self, sources: np.ndarray, ids: Strings, chunks: Iterable[Strings]) -> None:
        ends: list[pa.RecordBatch] = []

        def tokens() -> Iterator[Ragged]:
            for texts in chunks:
                columns = encode_texts(self.encoder, texts)
                lists = columns.pop("tokens")
                ends.append(pa.record_batch(columns))
                yield lists.offsets.to_numpy(), lists.values.to_numpy()

        runs = self.pools.add(*spill(tokens(), self.pools.dtype, self.scratch))
        self._append([(sources, runs, pa.concat_batches(ends).append_column("id", ids))])

    def _append(self, parts: list[tuple[np.ndarray, Runs, pa.RecordBatch]]) -> None:
        records = np.empty(len(self.records) + sum(len(runs) for _, runs, _ in parts), _TEXT)
        start = len(self.records)
        records[:start] = self.records
        # One numbering of all the ends, so that each distinct word is tokenised once beside the template.
        lists = [ends[end].dictionary for _, _, ends in parts for end in ("head", "tail")]
        words = pa.concat_arrays([self.words, *lists]).dictionary_encode()
        word_numbers = words.indices.to_numpy()[len(self.words) :]
        for _, runs, ends in parts:
            new = records[start : start + len(runs)]
            new["address"], new["tokens"] = runs.addresses, runs.lengths
            for end in ("head", "tail"):
                new[f"{end}_tokens"] = ends[f"{end}_tokens"].to_numpy()
                new[end] = word_numbers.take(ends[end].indices.to_numpy())
                word_numbers = word_numbers[len(ends[end].dictionary) :]
            start += len(runs)
        self.records, self.words = records, words.dictionary
        self.source = np.concatenate([self.source, *(sources for sources, _, _ in parts)])
        self.ids = pa.concat_arrays([self.ids, *(ends["id"] for _, _, ends in parts)])
