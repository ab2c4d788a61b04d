"""Draws the questions of the ranking probe: a scored paper, five papers that it cites, and 25 others.

The candidates are papers that training may hold, since held-out papers cite too few of each other. Nothing
here looks at the training pairs, so datasets that differ only in those ask the same questions.
"""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.dataset.pairs.draws import Draws, random_words, subseed
from cite_megatron.dataset.pairs.plan import PairPlan
from cite_megatron.dataset.store.reader import HELDOUT, HELDOUT_CANDIDATES, HELDOUT_RANKINGS
from cite_megatron.dataset.store.writer import DatasetWriter

CITED, OTHERS = 5, 25  # as in SciDocs

_MOST_QUERIES = 2000
_POOL_PAPERS = 1 << 20  # of a larger corpus, the others come from so many evenly spread papers
_TRIES = 8 * OTHERS  # a query that they give too few others is linked with most of a tiny corpus
_CHUNK_EDGES = 1 << 18
_SIEVE_PAPERS = 1 << 20  # stays in the processor's cache, as a flag for each paper would not


def write_rankings(writer: DatasetWriter, draws: Draws, plan: PairPlan, config: BuildConfig) -> int:
    """With the candidates' texts, so that evaluation needs no corpus. Returns the number of queries."""
    sources, wanted = draws.sources, min(config.heldout_pairs // 2, _MOST_QUERIES)
    drawn = _questions(draws.corpus, plan.scored.papers, plan.allowed, subseed(config.seed, "rankings"))
    rows = np.array(list(itertools.islice(drawn, wanted)), np.int64)
    if not len(rows):
        return 0
    papers, places = np.unique(rows[:, 1:].ravel(), return_inverse=True)
    places = places.reshape(len(rows), -1)
    questions = [sources.ids(rows[:, 0]), places[:, :CITED].tolist(), places[:, CITED:].tolist()]
    writer.write_table(f"{HELDOUT}/rankings", pa.table(questions, schema=HELDOUT_RANKINGS))
    citations = _citations(draws.corpus, papers, plan.allowed, draws.threads)
    candidates = [sources.ids(papers), sources.texts(papers), citations]
    writer.write_table(f"{HELDOUT}/candidates", pa.table(candidates, schema=HELDOUT_CANDIDATES))
    return len(rows)


def _questions(corpus: Corpus, queries: np.ndarray, allowed: np.ndarray, seed: int) -> Iterator[list[int]]:
    """Each is a query, its cited papers, and then the others."""

    def references(paper: int) -> np.ndarray:
        return corpus.targets[corpus.offsets[paper] : corpus.offsets[paper + 1]]

    step = max(1, int(np.count_nonzero(allowed)) // _POOL_PAPERS)
    pool = seed % step + step * np.flatnonzero(allowed[seed % step :: step])
    for query in _shuffled(queries, seed):
        known = np.unique(references(query))
        if len(cited := known[allowed[known]]) < CITED:
            continue
        tried = pool[random_words(subseed(seed, f"others {query}"), _TRIES) % np.uint64(len(pool))]
        uncited = dict.fromkeys(tried[~np.isin(tried, known)].tolist())
        strangers = (paper for paper in uncited if query not in references(paper))
        if len(others := list(itertools.islice(strangers, OTHERS))) == OTHERS:
            yield [query, *_shuffled(cited, subseed(seed, f"cited {query}"))[:CITED], *others]


def _shuffled(papers: np.ndarray, seed: int) -> list[int]:
    return papers[np.argsort(random_words(seed, len(papers)), kind="stable")].tolist()


def _citations(corpus: Corpus, ascending: np.ndarray, citing: np.ndarray, threads: int) -> np.ndarray:
    """How many of the papers that `citing` marks cite each of these."""
    sieve = np.zeros(_SIEVE_PAPERS, bool)
    sieve[ascending % _SIEVE_PAPERS] = True

    def count(starts: range) -> np.ndarray:
        counts = np.zeros(len(ascending), np.int64)
        for start in starts:
            cited = corpus.targets[start : start + _CHUNK_EDGES]
            edges = np.flatnonzero(sieve.take(cited & (_SIEVE_PAPERS - 1)))
            places = np.searchsorted(ascending, cited[edges]).clip(max=len(ascending) - 1)
            found = ascending[places] == cited[edges]
            owners = np.searchsorted(corpus.offsets, start + edges[found], "right") - 1
            np.add.at(counts, places[found][citing[owners]], 1)
        return counts

    starts = range(0, corpus.edges, _CHUNK_EDGES)
    with ThreadPoolExecutor(threads) as pool:
        return np.sum(list(pool.map(count, (starts[each::threads] for each in range(threads)))), axis=0)
