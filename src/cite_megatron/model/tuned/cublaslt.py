"""The one GEMM that torch does not offer: `out = addend + left @ right.T`, with FP8 or BF16 operands.

It adds an FP8 weight gradient straight into fp32, and a layer's output to the residual stream, with no pass
of its own. Unlike torch's FP8 GEMM, it asks for an algorithm once for each shape and not at every call. The
library is the copy of cuBLASLt that torch has loaded, and the constants are its header's.
"""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from cite_megatron.model.fp8 import Operand, Quantized

_TYPES = {torch.float32: 0, torch.bfloat16: 14, torch.float8_e4m3fn: 28, torch.float8_e5m2: 29}
_COMPUTE_32F, _OP_T = 68, 1
_TRANSA, _A_SCALE_POINTER, _B_SCALE_POINTER, _FAST_ACCUM = 3, 17, 18, 25
_MAX_WORKSPACE_BYTES, _MIN_ALIGNMENTS = 1, (5, 6, 7, 8)
_HEURISTIC_BYTES = 96  # the result starts with its algorithm

_WORKSPACE_BYTES = 32 << 20  # NVIDIA's advice for Hopper
_ALIGNMENT_BYTES = 16  # megatron packs tensors into one buffer, so the default of 256 does not hold
_ZERO, _ONE = c_float(0), c_float(1)


class _Plan(NamedTuple):
    description: c_void_p
    layouts: tuple[c_void_p, ...]
    algorithm: Any


def multiply_add(
    left: Operand, right: Operand, addend: torch.Tensor | None, out: torch.Tensor, fast: bool
) -> torch.Tensor:
    """All four are contiguous, and `addend` may be `out`. `fast` sums FP8 terms in fewer bits."""
    # cuBLAS counts in columns. It sees our rows as transposes, and so forms out.T = right @ left.T.
    scales: dict[int, torch.Tensor] = {}
    if isinstance(left, Quantized) and isinstance(right, Quantized):
        scales = {_A_SCALE_POINTER: right.scale, _B_SCALE_POINTER: left.scale}
    a, b = (operand.plain if isinstance(operand, Quantized) else operand for operand in (right, left))
    factor, addend = (_ZERO, out) if addend is None else (_ONE, addend)
    (m, k), (n, b_columns) = a.shape, b.shape
    fit = k == b_columns and addend.shape == out.shape == (n, m) and addend.dtype == out.dtype
    if not (fit and all(map(_is_laid_out, (a, b, addend, out)))):
        raise ValueError("cuBLASLt needs contiguous, aligned matrices of matching shapes")
    plan = _plan(out.device, m, n, k, (a.dtype, b.dtype, out.dtype), fast)
    for attribute, scale in scales.items():
        _set("MatmulDesc", plan.description, attribute, _address(scale))
    a_layout, b_layout, out_layout = plan.layouts
    handle, workspace = _context(out.device)
    _call(
        "Matmul",
        *(handle, plan.description),
        *(byref(_ONE), _address(a), a_layout, _address(b), b_layout),
        *(byref(factor), _address(addend), out_layout, _address(out), out_layout),
        *(plan.algorithm, _address(workspace), c_size_t(_WORKSPACE_BYTES), _stream(out.device)),
    )
    return out


@functools.cache
def _plan(device: torch.device, m: int, n: int, k: int, dtypes: tuple[torch.dtype, ...], fast: bool) -> _Plan:
    handle, workspace = _context(device)
    description = _create("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
    _set("MatmulDesc", description, _TRANSA, c_int(_OP_T))
    if dtypes[0].itemsize == 1:
        _set("MatmulDesc", description, _FAST_ACCUM, c_int8(fast))
        # The choice of algorithm may depend on whether there are scales. Each call sets its own.
        for attribute in (_A_SCALE_POINTER, _B_SCALE_POINTER):
            _set("MatmulDesc", description, attribute, _address(workspace))
    a, b, out = (
        _create("MatrixLayout", _TYPES[dtype], c_uint64(rows), c_uint64(columns), c_int64(rows))
        for dtype, (rows, columns) in zip(dtypes, ((k, m), (k, n), (m, n)), strict=True)
    )
    preference = _create("MatmulPreference")
    _set("MatmulPreference", preference, _MAX_WORKSPACE_BYTES, c_uint64(_WORKSPACE_BYTES))
    for attribute in _MIN_ALIGNMENTS:
        _set("MatmulPreference", preference, attribute, c_uint32(_ALIGNMENT_BYTES))
    algorithm, found = (c_uint64 * (_HEURISTIC_BYTES // 8))(), c_int()
    _call(
        "MatmulAlgoGetHeuristic", handle, description, a, b, out, out, preference, 1, algorithm, byref(found)
    )
    _call("MatmulPreferenceDestroy", preference)
    if not found.value:
        raise RuntimeError(f"cuBLASLt has no algorithm for {m} x {n} x {k} in {dtypes}")
    return _Plan(description, (a, b, out), algorithm)


@functools.cache
def _context(device: torch.device) -> tuple[c_void_p, torch.Tensor]:
    """A cuBLAS handle serves cuBLASLt too. One workspace will do, since all GEMMs run on one stream."""
    workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    return c_void_p(torch.cuda.current_blas_handle()), workspace


@functools.cache
def _library() -> ctypes.CDLL:
    """A symbol is also looked for in the libraries that this one needs, and cuBLASLt is among them."""
    return ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cuda.so")


def _is_laid_out(matrix: torch.Tensor) -> bool:
    return matrix.is_contiguous() and not matrix.data_ptr() % _ALIGNMENT_BYTES


def _stream(device: torch.device) -> c_void_p:
    return c_void_p(torch._C._cuda_getCurrentRawStream(device.index))


def _address(tensor: torch.Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def _create(kind: str, *arguments: Any) -> c_void_p:
    made = c_void_p()
    _call(f"{kind}Create", byref(made), *arguments)
    return made


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} failed with status {status}")
