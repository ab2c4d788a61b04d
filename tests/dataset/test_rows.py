"""Packing, and the files as megatron-core reads them."""

import io
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cite_megatron._native.samples import pack_rows
from cite_megatron.dataset.store.reader import Dataset, Index
from cite_megatron.dataset.store.writer import write_token_dataset, write_tokens
from cite_megatron.dataset.tokens.texts import Layout, Pools, Runs
from cite_megatron.errors import CiteMegatronError
from tests.dataset import made, oracles


@given(st.lists(st.integers(1, 200), max_size=300), st.integers(0, 400), st.integers(0, 2**63))
def test_every_sample_is_in_one_row_that_holds_it(lengths, spare, seed):
    lengths = np.array(lengths, np.int32)
    row_tokens = int(lengths.max(initial=1)) + spare
    order, bounds = pack_rows(lengths, row_tokens, seed)
    assert sorted(order) == list(range(len(lengths)))
    assert (bounds[0], bounds[-1]) == (0, len(lengths))
    assert all(0 < lengths[order[a:b]].sum() <= row_tokens for a, b in zip(bounds, bounds[1:], strict=False))


@pytest.mark.parametrize("abstracts", [1, 2])
@pytest.mark.parametrize("median", [180, 320, 450])
def test_rows_are_full_and_nothing_drifts(abstracts, median):
    """Lengths are skewed as PubMed's are, and arrive sorted, which is the worst case for drift."""
    drawn = np.random.default_rng(0).lognormal(np.log(median), 0.4, (50_000, abstracts))
    lengths = np.sort(drawn.sum(axis=1).clip(1, 4096)).astype(np.int32)
    order, bounds = pack_rows(lengths, 4096, 0)
    assert lengths.sum() / (4096 * (len(bounds) - 1)) >= 0.995
    row_means = np.add.reduceat(lengths[order], bounds[:-1]) / np.diff(bounds)
    assert stats.kruskal(*np.array_split(row_means, 20)).pvalue > 0.001
    assert stats.wilcoxon(lengths[order[bounds[:-1]]] - lengths[order[bounds[1:] - 1]]).pvalue > 0.001


def test_labels_do_not_drift_and_order_hides_direction(build, papers):
    rows = oracles.read_table(build(pairs=4000, row_tokens=512), "aware")
    linked = np.array([row["kind"] == "linked" for row in rows]).reshape(20, -1)
    assert stats.chi2_contingency([linked.sum(axis=1), (~linked).sum(axis=1)]).pvalue > 0.001
    edges = oracles.edges_of(papers)
    ways = [((row["first"], row["second"]) in edges, (row["second"], row["first"]) in edges) for row in rows]
    forward = [way[0] for way in ways if way[0] != way[1]]
    assert stats.binomtest(sum(forward), len(forward)).pvalue > 0.001


def test_a_document_is_a_row_of_whole_samples(build):
    folder = build(row_tokens=256)
    manifest = json.loads((folder / "manifest.json").read_text())
    for arm, samples in (("aware", 400), ("unaware", 800)):
        dataset = oracles.open_arm(folder, arm)
        rows = np.add.reduceat(dataset.sequence_lengths, dataset.document_indices[:-1])
        assert len(dataset) == dataset.document_indices[-1] == samples
        assert rows.max() <= 256
        counts = manifest["arms"][arm]
        assert (counts["samples"], counts["rows"], counts["tokens"]) == (samples, len(rows), rows.sum())
        assert counts["fill"] == pytest.approx(rows.mean() / 256, abs=1e-6)


def test_the_stock_gpt_dataset_reads_an_arm(build, tmp_path):
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import Split
    from megatron.core.tokenizers import MegatronTokenizer

    folder = build()
    stored = oracles.read_samples(folder, "aware")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=64,
        path_to_cache=str(tmp_path / "megatron"),
        tokenizer=MegatronTokenizer.from_pretrained(metadata_path={"library": "null"}, vocab_size=600),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    indices = np.arange(len(stored), dtype=np.int32)
    stock = GPTDataset(
        oracles.open_arm(folder, "aware"), str(folder / "aware"), indices, None, Split.train, config
    )
    windows = [stock[int(number)]["tokens"].tolist() for number in np.argsort(stock.shuffle_index)]
    stream = [id for sample in stock.document_index for id in stored[sample]]
    assert len(windows) == (len(stream) - 1) // 64
    assert [id for window in windows for id in window] == stream[: 64 * len(windows)]


@pytest.mark.parametrize(("vocabulary", "dtype"), [(65_499, "uint16"), (65_500, "int32"), (128_256, "int32")])
def test_the_highest_id_survives_in_megatron_s_dtype(build, tmp_path, vocabulary, dtype):
    from megatron.core.datasets.indexed_dataset import DType

    folder = build(
        tokenizer=made.write_byte_tokenizer(tmp_path / "tokenizer", vocabulary=vocabulary), pairs=10
    )
    assert oracles.open_arm(folder, "aware")[0].dtype == DType.optimal_dtype(vocabulary) == np.dtype(dtype)
    assert {sample[-1] for sample in oracles.read_samples(folder, "aware")} == {vocabulary - 1}


class SparseFile(io.FileIO):
    """Leaves holes for zeros, so that gigabytes take no disk."""

    def open(self, mode):
        return self

    def write(self, block):
        if np.frombuffer(block, np.uint32).max(initial=0):
            return super().write(block)
        return self.seek(len(block), os.SEEK_CUR)


def test_samples_past_2_to_the_31_and_32_bytes(tmp_path):
    dtype, filler_tokens = np.dtype("<i4"), 1 << 17
    pools = Pools(dtype)
    distinct = pools.add_lists([np.zeros(filler_tokens), [7, 128_255, 8], [128_255, 9]])
    fillers = [0] * (2**31 // (4 * filler_tokens))
    runs = Runs.side_by_side([distinct[np.array([*fillers, 1, *fillers, 2])]])
    layout = Layout(np.arange(len(runs), dtype=np.uint32), np.arange(len(runs) + 1))
    index = Index(dtype, runs.sample_lengths(), layout.bounds)
    index.write(tmp_path / "large.idx")
    write_tokens(
        SparseFile(tmp_path / "large.bin", "w"), pools.splicer(runs), layout, index, 1, lambda _: None
    )

    dataset = oracles.open_arm(tmp_path, "large")
    assert dataset.index.sequence_pointers[-1] == 2**32 + 12
    assert dataset[len(fillers)].tolist() == [7, 128_255, 8]
    assert dataset[len(runs) - 1].tolist() == [128_255, 9]


def test_ready_made_samples_keep_their_loss_starts(byte_tokenizer, tmp_path):
    samples = [[number] * (2 + number % 7) for number in range(50)]
    options = {"tokenizer": byte_tokenizer, "source": {}}
    starts = [number % 3 for number in range(50)]
    write_token_dataset(tmp_path, "task", samples, row_tokens=16, loss_starts=starts, **options)
    found = oracles.read_samples(tmp_path, "task")
    assert sorted(found) == samples
    assert Dataset.open(tmp_path).loss_starts("task").tolist() == [sample[0] % 3 for sample in found]
    with pytest.raises(CiteMegatronError, match="8 tokens cannot go in a row of 7"):
        write_token_dataset(tmp_path, "task", samples, row_tokens=7, **options)
