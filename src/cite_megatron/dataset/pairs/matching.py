"""Finds unlinked pairs that are as close in topic as linked ones, and sums up how alike each kind is."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cite_megatron._native.matching import TermVectors
from cite_megatron.corpus.store import Corpus, Shard
from cite_megatron.dataset.columns import Ragged, as_strings, buffers
from cite_megatron.dataset.config import MatchConfig
from cite_megatron.progress import progress
from cite_megatron.workers import read_ahead

NodePairs = NDArray[np.uint32]

# A term's rarity is estimated on evenly spread shards that hold about this many papers.
_RARITY_PAPERS = 1_000_000
_BIN_EDGES = np.linspace(0, 1, 51)


class Matcher:
    """Holds a TF-IDF vector of every paper, so that one reading of the corpus serves several matchings."""

    def __init__(self, corpus: Corpus, config: MatchConfig, threads: int) -> None:
        self._corpus, self._config, self._threads = corpus, config, threads
        self._vectors = TermVectors(corpus.papers, config.terms_per_paper, config.mesh_weight)
        shards = [shard for shard in corpus.shards if shard.papers]
        counted = rarity_shards(corpus)
        with progress("indexing topics", sum(shard.papers for shard in counted) + corpus.papers) as advance:
            for shard, texts, headings in read_ahead(_read, counted):
                self._vectors.count(texts, headings, threads)
                advance(shard.papers)
            for shard, texts, headings in read_ahead(_read, shards):
                self._vectors.add(shard.first_node, texts, headings, threads)
                advance(shard.papers)

    def match(
        self,
        linked: NodePairs,
        allowed: NDArray[np.bool_],
        seed: int,
        avoid: NodePairs | None = None,
        keep_first: bool = False,
    ) -> NodePairs:
        """One non-cited pair of allowed papers for each linked pair: all distinct, and none in `avoid`.

        It keeps either paper of the linked pair, or with `keep_first` always the first.
        """
        matched = self._vectors.match(
            self._corpus.offsets,
            self._corpus.targets,
            linked,
            np.flatnonzero(allowed).astype(np.uint32),
            linked[:0] if avoid is None else avoid,
            seed,
            self._config.tolerance,
            self._config.searches,
            self._threads,
            keep_first,
        )
        return matched.reshape(-1, 2)

    def similarities(self, pairs: NodePairs) -> NDArray[np.float32]:
        return self._vectors.similarities(pairs, self._threads)

    def summary(self, linked: NodePairs, matched: NodePairs, uniform: NodePairs) -> dict[str, Any]:
        """The manifest's `similarity`. An AUC of 0.5 means that similarity does not give the label away."""
        pairs = {"linked": linked, "matched": matched, "uniform": uniform}
        cosines = {kind: self.similarities(some) for kind, some in pairs.items() if len(some)}
        others = [kind for kind in cosines if kind != "linked" and "linked" in cosines]
        return {
            "measure": "cosine of TF-IDF over words and MeSH headings",
            "bin_edges": _BIN_EDGES.round(2).tolist(),
            "kinds": {kind: _distribution(values) for kind, values in cosines.items()},
            "auc": {kind: round(_auc(cosines["linked"], cosines[kind]), 4) for kind in others},
        }


def rarity_shards(corpus: Corpus) -> list[Shard]:
    return [shard for shard in corpus.shards if shard.papers][:: max(1, corpus.papers // _RARITY_PAPERS)]


def _distribution(cosines: NDArray[np.float32]) -> dict[str, Any]:
    return {
        "pairs": len(cosines),
        "mean": round(float(cosines.mean(dtype=np.float64)), 4),
        "median": round(float(np.median(cosines)), 4),
        "histogram": np.histogram(cosines, _BIN_EDGES)[0].tolist(),
    }


def _auc(positive: NDArray[np.float32], negative: NDArray[np.float32]) -> float:
    ordered = np.sort(negative)
    below_twice = ordered.searchsorted(positive, "left") + ordered.searchsorted(positive, "right")
    return float(below_twice.mean() / (2 * len(negative)))


def _read(shard: Shard) -> tuple[Shard, Ragged, Ragged]:
    table = shard.read(["text", "mesh"])
    headings = pc.binary_join(table["mesh"].cast(pa.list_(pa.string())), "\n")
    return shard, buffers(as_strings(table["text"])), buffers(as_strings(headings))
