"""The fused layers give transformers' loss and gradients, with their kernels in Triton's interpreter."""

import numpy as np
import pytest
import torch
from pytest import approx

from tests.model.emulation import emulated_gpu
from tests.train import work
from tests.train.conftest import random_samples
from tests.train.oracles import assert_gradients
from tests.train.tiny import FAMILIES, write_tiny_model

ROW_TOKENS = 72  # more than one tile of the kernels
ROWS = [random_samples(2, seed, longest=36) for seed in (4, 5)]
LIMITS = {"fp32": (1e-6, 1e-4), "bf16": (2e-3, 0.05), "fp8": (1e-2, 0.35)}  # of the loss, and of a gradient


def fused_results(model, rows, execution):
    with emulated_gpu():
        return work.loss_and_gradients(model, rows, {"fused": True, **execution}, ROW_TOKENS)


def assert_like_transformers(model, ranks, processes=1, rows=ROWS, **execution):
    results = ranks.run(processes, fused_results, model, rows, execution)
    samples = [sample for row in rows for sample in row]
    assert_gradients(model, samples, results, *LIMITS[execution.get("precision", "fp32")])


def test_layers_without_rope(tmp_path, ranks):
    assert_like_transformers(write_tiny_model(tmp_path, "smollm3"), ranks, rows=ROWS[:1])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, models, ranks):
    assert_like_transformers(models[family], ranks, rows=ROWS[:1])


def test_widths_that_fill_no_block_and_channels_that_rope_leaves_alone(tmp_path, ranks):
    shape = {"hidden_size": 144, "num_attention_heads": 6, "intermediate_size": 136, "num_hidden_layers": 1}
    rope = {"partial_rotary_factor": 0.75}
    model = write_tiny_model(tmp_path, "phi3", rope_parameters=rope, **shape)
    assert_like_transformers(model, ranks, rows=ROWS[:1])


@pytest.mark.parametrize(
    ("family", "processes", "execution"),
    [
        ("qwen2", 2, {"tensor_parallel": 2}),
        ("qwen3", 2, {"tensor_parallel": 2, "sequence_parallel": True, "recompute_layers": 1}),
        ("llama", 2, {"pipeline_parallel": 2}),
        ("llama", 2, {}),
        ("phi3", 1, {"micro_rows": 2, "recompute_layers": 2}),
    ],
)
def test_each_layout(family, processes, execution, models, ranks):
    assert_like_transformers(models[family], ranks, processes, **execution)


@pytest.mark.parametrize(
    ("processes", "execution"),
    [
        (1, {"precision": "bf16", "cublaslt": True}),
        (1, {"precision": "fp8", "cublaslt": True, "fp8_output_layer": True, "recast_layers": 1}),
        (2, {"precision": "fp8", "tensor_parallel": 2, "sequence_parallel": True}),
    ],
)
def test_each_precision(processes, execution, tmp_path, ranks):
    model = write_tiny_model(tmp_path, "llama", head_dim=16, dtype="bfloat16", num_hidden_layers=1)
    assert_like_transformers(model, ranks, processes, **execution)


def casts(matrix):
    from cite_megatron.model import fp8
    from cite_megatron.model.tuned.cast import quantize

    with emulated_gpu():
        results = [quantize(torch.from_numpy(matrix), cast) for cast in (fp8.VALUES, fp8.GRADIENTS)]
    return [(q.plain.float().numpy(), q.transposed.float().numpy(), q.scale.item()) for q in results]


def test_a_cast_to_fp8_is_torchs_and_keeps_nan(ranks):
    matrix = np.random.default_rng(0).normal(size=(70, 150)).astype(np.float32)
    formats = (torch.float8_e4m3fn, torch.float8_e5m2)
    for dtype, (plain, transposed, scale) in zip(formats, ranks.run(1, casts, matrix)[0], strict=True):
        assert scale == approx(abs(matrix).max() / torch.finfo(dtype).max)
        expected = (torch.from_numpy(matrix) / scale).to(dtype).float().numpy()
        assert (plain == expected).all() and (transposed == expected.T).all()
    for plain, _transposed, scale in ranks.run(1, casts, np.zeros((16, 16), np.float32))[0]:
        assert scale > 0 and not plain.any()
    matrix[3, 5] = np.nan
    for plain, _transposed, _scale in ranks.run(1, casts, matrix)[0]:
        assert np.isnan(plain[3, 5])
