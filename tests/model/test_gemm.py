"""Each way to run a GEMM gives the fp64 result."""

import re
import sys
from pathlib import Path

import pytest
import torch

from cite_megatron.model import gemm
from cite_megatron.model.execution import Execution
from cite_megatron.model.tuned import cublaslt
from tests.model.emulation import HEADER, emulated_cublaslt

CPU = torch.device("cpu")


def assert_three_gemms(gemms, dtype, tokens, error):
    torch.manual_seed(0)
    shapes = (tokens, 32), (48, 32), (tokens, 48), (tokens, 48)
    # The sizes differ, so that a scale in the wrong place shows.
    inputs, weight, gradient, residual = (
        size * torch.randn(shape, dtype=dtype) for size, shape in zip((3, 0.1, 40, 1), shapes, strict=True)
    )
    weight.main_grad = torch.full((48, 32), 500.0)
    left, back = gemms.operand(inputs, gemms.input_cast), gemms.operand(gradient, gemms.gradient_cast)
    gemms.accumulate(weight, back.T, left.T)
    exact = weight.double()
    for actual, expected in (
        (gemms.multiply(left, gemms.weight(weight)), inputs.double() @ exact.T),
        (gemms.multiply(left, gemms.weight(weight), residual), residual + inputs.double() @ exact.T),
        (gemms.multiply(back, gemms.weight(weight, transposed=True)), gradient.double() @ exact),
        (weight.main_grad, 500 + gradient.double().T @ inputs.double()),
    ):
        assert (actual - expected).norm() < error * expected.norm()


@pytest.mark.quick
@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("tokens", [1, 37])
def test_a_layers_three_gemms(onednn, dtype, error, tokens, monkeypatch):
    monkeypatch.setattr(gemm, "_USE_ONEDNN", onednn)
    monkeypatch.setattr(gemm, "_ONEDNN_FROM_TERMS", 1)
    assert_three_gemms(gemm.Gemms(Execution(CPU), in_fp8=False), dtype, tokens, error)


@pytest.mark.parametrize("keeps_weight", [True, False])
def test_in_fp8(keeps_weight):
    gemms = gemm.Gemms(Execution(CPU), in_fp8=True)
    gemms.keeps_fp8_weight = keeps_weight
    assert_three_gemms(gemms, torch.bfloat16, 64, 0.08)
    changed = torch.full((48, 32), 1000.0, dtype=torch.bfloat16)
    gemms.forget_weight()
    quantized = gemms.weight(changed)
    torch.testing.assert_close(quantized.plain.float() * quantized.scale, changed.float())


@pytest.mark.parametrize(("in_fp8", "calls", "error"), [(False, 1, 0.01), (True, 4, 0.08)])
def test_through_cublaslt(in_fp8, calls, error):
    with emulated_cublaslt() as library:
        assert_three_gemms(gemm.Gemms(Execution(CPU, cublaslt=True), in_fp8), torch.bfloat16, 64, error)
    assert library.calls == calls


def test_cublaslt_is_never_given_a_matrix_that_it_would_misread():
    square = torch.zeros(16, 16, dtype=torch.bfloat16)
    unaligned = torch.zeros(257, dtype=torch.bfloat16)[1:].view(16, 16)
    for left in (square.T, square[:8], unaligned):
        with emulated_cublaslt(), pytest.raises(ValueError, match="contiguous, aligned"):
            cublaslt.multiply_add(left, square, square, square, fast=False)


def test_the_emulated_cublaslt_has_nvidias_constants():
    folders = [file.parent for path in sys.path for file in Path(path).glob("nvidia/*/include/cublasLt.h")]
    if not folders:
        pytest.skip("the headers come with torch's CUDA build")
    files = (file for pattern in ("cublas*.h", "library_types.h") for file in folders[0].glob(pattern))
    defined = dict(re.findall(r"^\s*(CU\w+)\s*=\s*(\d+)", "".join(map(Path.read_text, files)), re.MULTILINE))
    assert {name: int(defined[name]) for name in HEADER} == HEADER
