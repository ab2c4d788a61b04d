"""The graph builder against scipy, and the keys of ids."""

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from cite_megatron._native.graph import ABSENT, IdIndex
from cite_megatron.corpus.files import OFFSETS, TARGETS
from cite_megatron.corpus.ids import id_keys
from cite_megatron.corpus.merge.write import write_graph


@pytest.mark.parametrize(
    ("papers", "edges"), [(1, 5), (2, 0), (40, 6000), (300, 38_000), (4097, 20_000), (200_000, 400_000)]
)
@pytest.mark.parametrize("threads", [1, 3])
def test_the_graph_equals_scipys(tmp_path, papers, edges, threads):
    rng = np.random.default_rng(papers)
    citing, cited = rng.integers(0, papers, (2, edges), np.uint32)
    citing[: edges // 10] = papers - 1  # a hub
    citing[rng.random(edges) < 0.05] = ABSENT
    cited[rng.random(edges) < 0.05] = ABSENT
    batches = zip(np.array_split(citing, 3), np.array_split(cited, 3), strict=True)
    graph, dropped = write_graph(tmp_path, np.arange(papers, dtype=np.uint64), batches, threads)

    present = (citing != ABSENT) & (cited != ABSENT)
    kept = present & (citing != cited)
    expected = scipy.sparse.coo_array((np.ones(kept.sum()), (citing[kept], cited[kept])), (papers, papers))
    expected = expected.tocsr()
    assert np.array_equal(np.fromfile(tmp_path / OFFSETS, "<i8"), expected.indptr)
    assert np.array_equal(np.fromfile(tmp_path / TARGETS, "<u4"), expected.indices)
    assert graph["edges"] == expected.nnz
    assert dropped == {
        "citing_absent": np.sum(citing == ABSENT),
        "cited_absent": np.sum((citing != ABSENT) & (cited == ABSENT)),
        "self": np.sum(present & ~kept),
        "repeated": kept.sum() - expected.nnz,
    }


def test_the_index_finds_the_first_of_each_key():
    rng = np.random.default_rng(0)
    keys, asked = (rng.integers(0, 100_000, size, np.uint64) << np.uint64(30) for size in (80_000, 150_000))
    first = {key: at for at, key in reversed(list(enumerate(keys.tolist())))}
    assert IdIndex(keys).find(asked, 2).tolist() == [first.get(key, ABSENT) for key in asked.tolist()]


def test_keys_are_distinct_and_as_the_format_says():
    ids = ["1", "01", "W1", "w1", "A1", "1a", "", "9" * 17, "9" * 18, "abcdefgh", "abcdefgh\x01", "é"]
    ids += [f"10.1000/{number}" for number in range(50_000)]
    keys = dict(zip(ids, id_keys(pa.array(["sliced off", *ids])[1:]).tolist(), strict=True))
    assert len(set(keys.values())) == len(ids)
    assert (keys["1"], keys["9" * 17], keys["W1"]) == (1, 10**17 - 1, 23 << 57 | 1)
    assert keys["01"] >> 63 == keys["9" * 18] >> 63 == 1
