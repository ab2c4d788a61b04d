"""The keys by which a paper is recognised in another corpus: each of its ids, its abstract and its title.

A number such as a PMID is its own key. Any other key is a hash of 48 bits, so that a sorted file of millions
takes about three bytes for each, and a match by chance is rare. Such a match only costs a question.
"""

import string
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cite_megatron._native import graph
from cite_megatron.corpus.files import abstract_keys
from cite_megatron.corpus.ids import ID_KINDS, Keys, id_keys, is_hashed, kinds_of
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.columns import as_strings, buffers
from cite_megatron.folders.files import naming

HELDOUT_KEYS = "heldout/keys.parquet"

_HASHED, _HASH_MASK = np.uint64(1 << 63), np.uint64((1 << 48) - 1)
_SHORTEST_TITLE_BYTES = 24  # "Editorial" and "Alzheimer's disease" are the titles of many papers
_CHUNK_PAPERS = 1 << 16
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_NOT_LETTERS = (string.punctuation + string.whitespace).encode()


def write_identities(
    path_of: Callable[[str], Path],
    corpus: Corpus,
    arms: Mapping[str, np.ndarray],
    heldout: np.ndarray,
    threads: int = 1,
) -> dict[str, Any]:
    """Writes the keys of each arm's papers and of the held-out ones. Returns the entry for the manifest."""
    heldout = np.unique(np.asarray(heldout, np.int64))
    owners, claimed = corpus.id_keys(heldout)
    abstracts, titles = _text_keys(corpus, heldout, threads)
    if len(heldout):
        owners = np.concatenate([owners, heldout, heldout])
        keys = np.concatenate([_shortened(claimed), abstracts, titles * np.isin(titles, _lone(titles))])
        ids = corpus.take(owners[keys != 0], ["id"])["id"]
        with naming(file := path_of(HELDOUT_KEYS)):
            pq.write_table(pa.table({"id": ids, "key": keys[keys != 0]}), file)
    entries: dict[str, Any] = {}
    written: dict[str, np.ndarray] = {}
    for arm, nodes in arms.items():
        held = np.zeros(corpus.papers, bool)
        held[nodes] = True
        if twin := next((name for name, other in written.items() if np.array_equal(held, other)), None):
            entries[arm] = entries[twin]
            continue
        keys, counts = _arm_keys(corpus, np.flatnonzero(held), titles, threads)
        written[arm], entries[arm] = held, {"file": f"{arm}.keys.parquet", **counts}
        write_keys(path_of(entries[arm]["file"]), keys)
    return entries


def keys_of_ids(ids: pa.Array | pa.ChunkedArray) -> Keys:
    """Of ids as a corpus spells them."""
    ids = ids.cast(pa.string())
    return _shortened(id_keys(ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids))


def is_pmid(keys: Keys) -> np.ndarray:
    return kinds_of(keys) == ID_KINDS.index("pmid")


def distinct(*parts: Keys) -> Keys:
    """Ascending, and without the 0 that stands for no key."""
    keys = np.concatenate([np.empty(0, np.uint64), *parts])
    keys.sort()
    return keys[np.concatenate([keys[:1] != 0, keys[1:] != keys[:-1]])]


def write_keys(file: Path, ascending: Keys) -> None:
    options = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED", "compression": "none"}
    with naming(file):
        pq.write_table(pa.table({"key": ascending}), file, **options)


def read_keys(file: Path) -> Keys:
    return pq.read_table(file, columns=["key"])["key"].to_numpy()


def _arm_keys(
    corpus: Corpus, nodes: np.ndarray, heldout_titles: Keys, threads: int
) -> tuple[Keys, dict[str, int]]:
    owners, claimed = corpus.id_keys(nodes)
    has_pmid = np.zeros(corpus.papers, bool)
    has_pmid[owners[is_pmid(claimed)]] = True
    del owners
    abstracts, titles = _text_keys(corpus, nodes, threads)
    # A title that two papers of one corpus share tells neither of them apart.
    titles = _lone(np.concatenate([titles, heldout_titles, heldout_titles]))
    counts = {"papers": len(nodes), "without_pmid": len(nodes) - int(np.count_nonzero(has_pmid))}
    return distinct(_shortened(claimed), abstracts, titles), counts


def _text_keys(corpus: Corpus, ascending: np.ndarray, threads: int) -> tuple[Keys, Keys]:
    """Of each paper's abstract, which must be the same to the letter, and of its title."""
    by_shard = np.split(
        ascending, np.searchsorted(ascending, [each.first_node for each in corpus.shards[1:]])
    )
    abstracts = np.concatenate(
        [
            abstract_keys(shard.path, shard.papers, nodes - shard.first_node)
            for shard, nodes in zip(corpus.shards, by_shard, strict=True)
        ]
    )
    chunks = np.array_split(ascending, 1 + len(ascending) // _CHUNK_PAPERS)
    with ThreadPoolExecutor(threads) as pool:
        titles = list(pool.map(lambda nodes: _title_keys(corpus.take(nodes, ["title"])["title"]), chunks))
    return _shortened(abstracts | _HASHED) * (abstracts != 0), np.concatenate(titles)


def _title_keys(titles: pa.ChunkedArray) -> Keys:
    """Letter case, spaces and punctuation differ between sources, and count for nothing."""
    end = 0xFF  # no byte of UTF-8
    parts = (pa.scalar(part, pa.large_binary()) for part in (b"", bytes([end])))
    _, data = buffers(pc.binary_join_element_wise(as_strings(titles).view(pa.large_binary()), *parts))
    letters = np.frombuffer(data.tobytes().translate(_LOWER_CASE, _NOT_LETTERS), np.uint8)
    bounds = np.append(0, np.flatnonzero(letters == end) + 1).astype(np.int32)
    return _shortened(graph.id_keys(bounds, letters)) * (np.diff(bounds) > _SHORTEST_TITLE_BYTES)


def _shortened(keys: Keys) -> Keys:
    return np.where(is_hashed(keys), keys & _HASH_MASK | _HASHED, keys)


def _lone(keys: Keys) -> Keys:
    values, counts = np.unique(keys, return_counts=True)
    return values[counts == 1]
