"""The matrix multiplications (GEMMs) of the torch backend, each by the fastest call that its device has."""

from typing import Any

import torch

from cite_megatron.model import fp8
from cite_megatron.model.execution import Execution
from cite_megatron.model.fp8 import Cast, Operand, Quantized
from cite_megatron.model.tuned import cublaslt

# torch's fp32 GEMM goes to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast
# there, but builds a kernel for each shape, which only a large GEMM repays.
_USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_FROM_TERMS = 1 << 25


class Gemms:
    """The three GEMMs of one weight: forward, the input's gradient, and the weight's own gradient."""

    def __init__(self, execution: Execution, in_fp8: bool) -> None:
        self.input_cast: Cast | None = fp8.VALUES if in_fp8 else None
        self.gradient_cast: Cast | None = fp8.GRADIENTS if in_fp8 else None
        # A weight changes once a step, so its FP8 copies can serve all micro-batches, if there is room.
        self.keeps_fp8_weight = True
        self._fp8_weight: Quantized | None = None
        self._weight_peak: torch.Tensor | None = None
        self._cublaslt = execution.cublaslt
        if execution.fused:
            from cite_megatron.model.tuned.cast import quantize

            self._quantize: Any = quantize
        else:
            self._quantize = execution.kernel(fp8.quantize)

    def operand(self, matrix: Operand, cast: Cast | None, peak: torch.Tensor | None = None) -> Operand:
        if cast is None or isinstance(matrix, Quantized):
            return matrix
        return self._quantize(matrix.detach().contiguous(), cast, peak)

    def weight(self, weight: torch.Tensor, transposed: bool = False) -> Operand:
        operand: Operand = weight
        if self.input_cast:
            cast = self.input_cast
            if not self.keeps_fp8_weight:
                cast = cast._replace(plain=not transposed, transposed=transposed)
            quantized = self._fp8_weight
            if quantized is None:
                quantized = self._quantize(weight.detach(), cast, self._weight_peak)
            self._weight_peak = quantized.peak
            self._fp8_weight = quantized if self.keeps_fp8_weight else None
            operand = quantized
        return operand.T if transposed else operand

    def forget_weight(self) -> None:
        """Must follow every change of the weight."""
        self._fp8_weight = self._weight_peak = None

    def multiply(
        self, left: Any, right: Any, residual: torch.Tensor | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`residual + left @ right.T`, outside autograd."""
        if residual is not None:
            if not self._cublaslt:
                return self.multiply(left, right, out=out).add_(residual)
            out = torch.empty_like(residual) if out is None else out
            return cublaslt.multiply_add(left, right, residual, out, _accumulates_fast(left))
        if isinstance(left, Quantized) and self._cublaslt:
            shape = left.plain.shape[0], right.plain.shape[0]
            out = left.plain.new_empty(shape, dtype=torch.bfloat16) if out is None else out
            return cublaslt.multiply_add(left, right, None, out, _accumulates_fast(left))
        if isinstance(left, Quantized):
            options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": _accumulates_fast(left)}
            return torch._scaled_mm(left.plain, right.plain.T, left.scale, right.scale, **options, out=out)
        if _suits_onednn(left, right):
            result = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
            return result if out is None else out.copy_(result)
        return torch.mm(left, right.T, out=out)

    def accumulate(self, weight: Any, left: Any, right: Any) -> None:
        """Adds `left @ right.T` to `main_grad`, the weight's part of megatron's fp32 gradient buffer.

        A stock layer writes this in BF16, and a hook then adds it to the buffer: 12 bytes of traffic for
        every weight in every micro-batch. Here the GEMM adds it wherever its library can.
        """
        total = weight.main_grad
        if isinstance(left, Quantized):
            if self._cublaslt:
                cublaslt.multiply_add(left, right, total, total, fast=False)
            else:
                total.add_(self.multiply(left, right))
        elif left.dtype == total.dtype and not _suits_onednn(left, right):
            total.addmm_(left, right.T)
        elif left.is_cpu:
            total.add_(self.multiply(left, right))
        else:
            torch.addmm(total, left, right.T, out_dtype=total.dtype, out=total)


def already_added(weight: Any) -> torch.Tensor | None:
    """What to hand autograd for such a weight. megatron's hook needs a tensor, and is told not to read it."""
    if not weight.requires_grad:
        return None
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)


def _accumulates_fast(left: Operand) -> bool:
    """Summing in fewer bits suits the forward pass only, whose left operand is never a gradient."""
    return isinstance(left, Quantized) and left.plain.dtype == fp8.VALUES.dtype


def _suits_onednn(left: torch.Tensor, right: torch.Tensor) -> bool:
    is_large = left.numel() * len(right) >= _ONEDNN_FROM_TERMS
    return _USE_ONEDNN and left.is_cpu and left.dtype == torch.float32 and is_large
