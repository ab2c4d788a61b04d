"""Writes a made-up corpus of any size with array operations, for benchmarks.

A paper's topic is its number modulo the number of topics. Its words are drawn by Zipf's law, some from the
whole vocabulary and some from its topic's own; MeSH terms likewise. Most citations stay within a topic, and
go to earlier papers, the earliest most often, which makes hubs.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cite_megatron.corpus.batches import Batch
from cite_megatron.corpus.merge.parts import Part, write_part
from cite_megatron.corpus.merge.write import merge_parts
from cite_megatron.folders.ownership import scratch
from cite_megatron.folders.results import locked, publish
from cite_megatron.workers import open_executor, run_tasks, worker_count

_PAPERS_PER_TOPIC = 1000
_VOCABULARY, _TOPIC_WORDS = 200_000, 300
_MESH_TERMS, _TOPIC_TERMS = 30_000, 20
_TOPICAL_WORDS, _TOPICAL_CITATIONS = 0.3, 0.8  # shares
_BATCH_PAPERS, _PART_PAPERS = 1 << 15, 1 << 18


def write_synthetic_corpus(
    output: str | Path,
    papers: int,
    edges: int,
    seed: int = 0,
    *,
    words: int = 40,
    mesh_terms: int = 8,
    workers: int | None = None,
) -> dict[str, Any]:
    """Returns the summary. Ids are 1 to `papers`, and abstracts have from half to 1.5 times `words` words.

    `edges` citations are drawn; those that repeat, about 1 in 20 at 20 a paper, are dropped as in any corpus.
    """
    folder = Path(output).absolute()
    with locked(folder, "corpus"), scratch(folder, folder / ".synthetic") as made:
        parts = write_synthetic_parts(made, papers, edges, seed, words, mesh_terms, workers)
        with publish(folder) as partial, open_executor(1) as executor:
            origin = {"synthetic": {"seed": seed}, "keep_retracted": False, "inputs": []}
            return merge_parts(parts, partial, origin, executor, worker_count(workers))


def write_synthetic_parts(
    folder: Path,
    papers: int,
    edges: int,
    seed: int = 0,
    words: int = 40,
    mesh_terms: int = 8,
    workers: int | None = None,
    dois: bool = False,
) -> list[Part]:
    """With `dois`, every paper has a DOI, and every fourth a PMC id."""
    folder.mkdir(exist_ok=True)
    starts = range(0, papers, _PART_PAPERS)
    calls = [(folder / str(start), start, papers, edges, seed, words, mesh_terms, dois) for start in starts]
    with open_executor(workers if len(calls) > 1 else 1) as executor:
        return run_tasks(executor, _write_part, calls, "making papers")


def _write_part(
    folder: Path, start: int, papers: int, edges: int, seed: int, words: int, mesh_terms: int, dois: bool
) -> Part:
    topics = max(8, papers // _PAPERS_PER_TOPIC)
    vocabulary = _vocabulary()

    def batches() -> Iterator[Batch]:
        for first in range(start, min(start + _PART_PAPERS, papers), _BATCH_PAPERS):
            rng = np.random.default_rng([seed, first])
            nodes = np.arange(first, min(first + _BATCH_PAPERS, papers))
            topic, count = nodes % topics, len(nodes)
            lengths = rng.integers(max(1, words // 2), words * 3 // 2 + 1, count)
            text = _terms(rng, vocabulary, topic, lengths, _TOPIC_WORDS, _TOPICAL_WORDS)
            mesh = _terms(rng, vocabulary[:_MESH_TERMS], topic, np.full(count, mesh_terms), _TOPIC_TERMS, 0.6)
            drawn = edges * (first + count) // papers - edges * first // papers
            ids = pa.array(nodes + 1).cast(pa.string())
            others = {"doi": pc.binary_join_element_wise("10.5555/j.synthetic.", ids, "")} if dois else {}
            others |= {"pmcid": pc.if_else(nodes % 4 == 0, ids, "")} if dois else {}
            yield Batch(
                pa.table(
                    {
                        "id": ids,
                        **others,
                        "text": pc.binary_join_element_wise(pc.binary_join(text, " "), ".", ""),
                        "title": pa.repeat("A synthetic paper.", count),
                        "year": (1975 + 50 * nodes // papers).astype(np.int16),
                        "languages": pa.repeat(["eng"], count),
                        "publication_types": pa.repeat(["Journal Article"], count),
                        "mesh": mesh,
                        "references": _references(rng, nodes, topics, drawn),
                        "version": np.ones(count, np.uint16),
                        "retracted": np.zeros(count, bool),
                        "deletion": np.zeros(count, bool),
                    }
                )
            )

    return write_part(folder, batches(), keep_retracted=False)


def _vocabulary() -> pa.Array:
    """Pronounceable words, the commonest shortest."""
    syllables = [consonant + vowel for consonant in "tnsrldmpcgbv" for vowel in "aeiou"]
    words = ("".join(each) for length in (1, 2, 3) for each in itertools.product(syllables, repeat=length))
    return pa.array(list(itertools.islice(words, _VOCABULARY)))


def _lists(lengths: NDArray[np.int64], values: Any) -> pa.Array:
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), values)


def _terms(
    rng: np.random.Generator,
    vocabulary: pa.Array,
    topic: NDArray[np.int64],
    lengths: NDArray[np.int64],
    topic_terms: int,
    topical_share: float,
) -> pa.Array:
    topical = rng.random(int(lengths.sum()), np.float32) < topical_share
    # The exponential of a uniform number has density 1/x, which is Zipf's law.
    spans = np.where(topical, np.float32(np.log(topic_terms)), np.float32(np.log(len(vocabulary))))
    ranks = np.exp(rng.random(len(topical), np.float32) * spans).astype(np.uint32) - 1
    scattered = (np.repeat(topic.astype(np.uint32), lengths) * topic_terms + ranks) * np.uint32(2654435761)
    return _lists(lengths, vocabulary.take(np.where(topical, scattered, ranks) % len(vocabulary)))


def _references(rng: np.random.Generator, nodes: NDArray[np.int64], topics: int, drawn: int) -> pa.Array:
    weights = rng.exponential(size=len(nodes)) * np.minimum(nodes // topics, 100) + 1e-9
    lengths = rng.multinomial(drawn, weights / weights.sum())
    citing = np.repeat(nodes, lengths)
    earlier = (citing * rng.random(drawn, np.float32) ** 1.5).astype(np.int64)
    cited = np.where(
        rng.random(drawn, np.float32) < _TOPICAL_CITATIONS,
        citing - (citing - earlier) // topics * topics,
        earlier,
    )
    return _lists(lengths, (cited + 1).astype(np.uint64))
