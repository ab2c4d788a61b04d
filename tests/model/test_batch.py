"""Packing keeps each sample's tokens, positions and targets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cite_megatron.model.batch import NO_TARGET, Row, count_work, pack
from cite_megatron.pretrained.architecture import read_architecture
from tests.model.test_architecture import SHAPE

# Token 0 both pads and, as here, occurs in real samples.
SAMPLES = st.tuples(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.integers(0, 7))


@given(st.lists(st.lists(SAMPLES, min_size=1, max_size=3), max_size=3), st.integers(1, 60), st.integers(1, 8))
def test_targets_are_each_samples_next_tokens(rows, padded_tokens, multiple):
    batch = pack([Row.of(*zip(*row, strict=True)) for row in rows], padded_tokens, multiple)
    tokens, positions, bounds, expected = [], [], [0], []
    for sample, loss_start in (sample for row in rows for sample in row):
        expected += [(len(tokens) + n - 1, sample[n]) for n in range(max(loss_start, 1), len(sample))]
        tokens += sample
        positions += range(len(sample))
        bounds.append(len(tokens))

    assert batch.tokens[: len(tokens)].tolist() == tokens
    assert batch.positions[: len(tokens)].tolist() == positions
    assert batch.bounds.tolist() == bounds + [padded_tokens] * (padded_tokens > len(tokens))
    pairs = zip(batch.predictors.tolist(), batch.targets.tolist(), strict=True)
    assert [pair for pair in pairs if pair[1] != NO_TARGET] == expected
    assert len(batch.targets) % multiple == 0


@pytest.mark.parametrize("window", [None, 3])
def test_flops_count_real_tokens_and_attended_pairs(window):
    architecture = read_architecture(SHAPE | {"model_type": "mistral", "sliding_window": window}, "")
    lengths = [5, 2, 7]
    pairs = sum(0 <= q - k < (window or 99) for n in lengths for q in range(n) for k in range(n))
    matrices = 2 * (2 * 48 * 48 + 2 * 48 * 16 + 3 * 48 * 80) + 101 * 48
    # A GEMM costs 2 FLOPs a term forward and 4 backward, and a pair is in two GEMMs in each layer.
    expected = 6 * matrices * 14 + 6 * 2 * 2 * 48 * pairs
    assert count_work(architecture, [Row.of([[0] * n for n in lengths])]) == (14, expected)
