"""Random draws of linked and unlinked pairs of sources, in either sample form, and of chains."""

import math
from dataclasses import dataclass, field

import numpy as np

from cite_megatron._native.samples import extend_unlinked, extend_walks, sample_edges, sample_non_edges
from cite_megatron.dataset.sources import Sources
from cite_megatron.dataset.template import Form
from cite_megatron.folders.digests import fingerprint

NO_PAIRS = np.empty((0, 2), np.int64)


@dataclass(frozen=True)
class Pairs:
    """An array of (first, second) for each `arms.Group`. Chains have more columns."""

    linked: np.ndarray
    first_cites: np.ndarray  # for each linked pair
    negatives: np.ndarray
    stand_ins: np.ndarray = field(default_factory=NO_PAIRS.copy)
    spares: np.ndarray = field(default_factory=NO_PAIRS.copy)

    def groups(self) -> list[np.ndarray]:
        return [self.linked, self.negatives, self.stand_ins, self.spares]

    def all(self) -> np.ndarray:
        return np.concatenate([group.reshape(-1, self.linked.shape[1]) for group in self.groups()])


def linked_count(pairs: int, share: float) -> int:
    return math.floor(pairs * share + 0.5)


def repeated(pairs: np.ndarray, count: int) -> np.ndarray:
    """Each as often as any other, give or take one."""
    return np.resize(pairs, (count, pairs.shape[1]))


def subseed(seed: int, purpose: str) -> int:
    return int(fingerprint([seed, purpose])[:16], 16)


def random_words(seed: int, count: int) -> np.ndarray:
    """NumPy keeps a bit generator's raw output the same between releases, but not its distributions."""
    return np.random.PCG64(seed).random_raw(count)


class Draws:
    """Each draw gives `count` distinct pairs of allowed papers in random order, or all if there are fewer."""

    def __init__(self, sources: Sources, form: Form, threads: int) -> None:
        self.sources, self.corpus, self.form, self.threads = sources, sources.corpus, form, threads

    def linked(self, allowed: np.ndarray, count: int, seed: int, damping: float = 0) -> np.ndarray:
        """(citing, cited), where the first is a passage in the passage form."""
        if self.form == "abstracts":
            graph = self.corpus.offsets, self.corpus.targets
            return sample_edges(*graph, allowed, count, damping, seed, self.threads).astype(np.int64)
        passages = self._passages(allowed)
        cited = self.sources.passage_links[passages, 1]
        waits = -np.log1p(-(random_words(seed, len(passages)) >> 11) * 2.0**-53)
        chosen = np.argsort(waits * np.bincount(cited)[cited] ** float(damping), kind="stable")[:count]
        return np.column_stack([passages[chosen] + self.corpus.papers, cited[chosen]])

    def unlinked(self, allowed: np.ndarray, count: int, seed: int) -> np.ndarray:
        papers = np.flatnonzero(allowed)
        firsts = papers if self.form == "abstracts" else self._passages(allowed) + self.corpus.papers
        left, right = self.sources.papers_of(firsts).astype(np.uint32), papers.astype(np.uint32)
        graph = self.corpus.offsets, self.corpus.targets
        places = sample_non_edges(*graph, left, right, count, seed, self.threads)
        return np.column_stack([firsts.take(places[:, 0]), papers.take(places[:, 1])])

    def _passages(self, allowed: np.ndarray) -> np.ndarray:
        return np.flatnonzero(allowed[self.sources.passage_links].all(axis=1))


class ChainDraws(Draws):
    """Samples of more than two papers. Each grows from a pair of its own, so no two are the same."""

    def __init__(self, pairs: Draws, length: int) -> None:
        super().__init__(pairs.sources, pairs.form, pairs.threads)
        self._length = length

    def linked(self, allowed: np.ndarray, count: int, seed: int, damping: float = 0) -> np.ndarray:
        """Walks in which each paper cites the next. Many a citation starts none, so more are drawn."""
        graph, asked = (self.corpus.offsets, self.corpus.targets), count
        while True:
            pairs = super().linked(allowed, asked, seed, damping).astype(np.uint32)
            walks = extend_walks(*graph, allowed, pairs, self._length, seed, self.threads)
            if len(walks) >= count or len(pairs) < asked:
                return walks[:count].astype(np.int64)
            asked = min(int(1.25 * asked * count / max(len(walks), 1)) + 1, self.corpus.edges + 1)

    def unlinked(self, allowed: np.ndarray, count: int, seed: int) -> np.ndarray:
        graph, papers = (self.corpus.offsets, self.corpus.targets), np.flatnonzero(allowed).astype(np.uint32)
        pairs = super().unlinked(allowed, count, seed).astype(np.uint32)
        return extend_unlinked(*graph, papers, pairs, self._length, seed, self.threads).astype(np.int64)


def training_draws(pairs: Draws, papers_per_sample: int) -> Draws:
    return pairs if papers_per_sample == 2 else ChainDraws(pairs, papers_per_sample)
