"""The papers of a corpus that are most like each query, by the matcher's TF-IDF over title and abstract."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cite_megatron._native.matching import Nearest, TermVectors
from cite_megatron.corpus.store import Corpus, Shard
from cite_megatron.dataset.columns import Ragged, as_strings, buffers, joined
from cite_megatron.dataset.pairs.matching import rarity_shards
from cite_megatron.evaluate.links.queries import Query
from cite_megatron.progress import progress
from cite_megatron.workers import read_ahead, worker_count

_TERMS = 256  # the most that a vector takes; only the queries' are held
_COPIES = 8  # spare places, for the query itself and its copies under other ids
_REVISED_SIMILARITY = 0.5  # above this, a paper with the query's title is the query with another abstract
_ANY_YEAR, _NEVER = np.iinfo(np.int16).max - 1, np.iinfo(np.int16).max
_CHUNK_PAPERS = 1 << 15


def shortlists(
    corpus: Corpus, queries: Sequence[Query], count: int, titled_only: bool = False
) -> Iterator[list[tuple[Query, pa.Table]]]:
    """Reads the corpus, and then yields the queries in order, some at a time, each with its papers.

    These have `id`, `title`, `text` and `similarity`, and the most similar is first. If some papers share a
    word with a query but too few, the oldest of the others make up the count.
    """
    searched = min(count + _COPIES, max(1, corpus.papers))
    nearest, years = _search(corpus, queries, searched, titled_only)
    oldest, size = np.argsort(years, kind="stable")[:searched], max(1, _CHUNK_PAPERS // searched)

    def filled(query: Query, nodes: np.ndarray, cosines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        spare = oldest[(years[oldest] <= (query.year or _ANY_YEAR)) & ~np.isin(oldest, nodes)]
        spare = spare[: searched - len(nodes)]
        return np.append(nodes, spare), np.pad(cosines, (0, len(spare)))

    def chunk(start: int) -> list[tuple[Query, pa.Table]]:
        some = queries[start : start + size]
        found = [filled(query, *nearest.of(at)) for at, query in enumerate(some, start)]
        papers = corpus.take(np.concatenate([nodes for nodes, _ in found]), ["id", "title", "text"])
        lists, first = [], 0
        for query, (nodes, cosines) in zip(some, found, strict=True):
            own = papers.slice(first, len(nodes)).append_column("similarity", pa.array(cosines))
            others = ~_is_query(query, nodes, own)
            lists.append((query, own.filter(others).slice(0, count if cosines[others].any() else 0)))
            first += len(nodes)
        return lists

    return map(chunk, range(0, len(queries), size))


def _search(
    corpus: Corpus, queries: Sequence[Query], count: int, titled_only: bool
) -> tuple[Nearest, np.ndarray]:
    """Also gives the first year in which each paper may be suggested."""

    def read(shard: Shard) -> tuple[Shard, tuple[Ragged, Ragged], np.ndarray]:
        papers = shard.read(["title", "text", "year"])
        years = papers["year"].fill_null(0).to_numpy()
        if titled_only:
            years = np.where(pc.binary_length(as_strings(papers["title"])).to_numpy(), years, _NEVER)
        return shard, _terms(papers), years.astype(np.int16)

    threads, counted = worker_count(None), rarity_shards(corpus)
    vectors = TermVectors(len(queries), _TERMS, 0)
    with progress("searching the corpus", sum(shard.papers for shard in counted) + corpus.papers) as advance:
        for shard, terms, _ in read_ahead(read, counted):
            vectors.count(*terms, threads)
            advance(shard.papers)
        asked = pa.Table.from_pylist([{"title": query.title, "text": query.text} for query in queries])
        vectors.add(0, *_terms(asked), threads)
        last_years = np.array([query.year or _ANY_YEAR for query in queries], np.int16)
        nearest, all_years = Nearest(vectors, last_years, count, threads), np.zeros(corpus.papers, np.int16)
        for shard, terms, years in read_ahead(read, [shard for shard in corpus.shards if shard.papers]):
            nearest.offer(shard.first_node, *terms, years)
            all_years[shard.first_node :][: shard.papers] = years
            advance(shard.papers)
    return nearest, all_years


def _terms(papers: pa.Table) -> tuple[Ragged, Ragged]:
    """The words, and no MeSH headings, since a new paper has none yet."""
    words = joined(as_strings(papers["title"]), " ", as_strings(papers["text"]))
    return buffers(words), buffers(as_strings([""] * len(papers)))


def _is_query(query: Query, nodes: np.ndarray, papers: pa.Table) -> np.ndarray:
    """Letter case, accents, spaces and punctuation differ between sources, and count for nothing."""

    def equal(column: str, text: str) -> np.ndarray:
        both = pa.concat_arrays([as_strings([text]), as_strings(papers[column])])
        letters = pc.replace_substring_regex(
            pc.utf8_lower(pc.utf8_normalize(both, "NFKD")), r"[^\pL\pN]+", ""
        )
        return pc.equal(letters[1:], letters[0]).to_numpy(zero_copy_only=False) & bool(text)

    revised = equal("title", query.title) & (papers["similarity"].to_numpy() > _REVISED_SIMILARITY)
    return (nodes == query.node) | equal("text", query.text) | revised
